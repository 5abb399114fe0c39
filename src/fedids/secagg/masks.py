"""Masks an upload. There is a seed for each keeper, which is sealed to all the other keepers.

No keeper holds its own seed, so none can unmask alone. Every seed has at least two holders, so a holder that
gives a false answer is contradicted.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fedids.core.records import digest, require
from fedids.secagg import ring
from fedids.secagg.identity import Identity, PublicKeys

_SEED_BYTES = 32


@dataclass(frozen=True)
class Masked:
    vector: bytes
    seed_hashes: tuple[str, ...]
    sealed: tuple[bytes, ...]
    """For each keeper, this has the seeds of all the others."""


def keystream(key: bytes, length: int) -> NDArray[np.uint8]:
    """Return bytes from AES-256 in counter mode.

    Each key is used for one purpose, so the counter starts at zero.
    """
    stream = np.empty(length, np.uint8)
    Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update_into(bytes(length), stream.data)
    return stream


def expand(seed: bytes, context: bytes, length: int) -> ring.Words:
    return keystream(hashlib.sha256(seed + context).digest(), 8 * length).view("<u8")


def context_of(federation: str, round: int, model: str, site: str) -> bytes:
    """Return the context that seeds are sealed under, so that they open for no other site, round or model."""
    return f"fedids mask\n{federation}\n{round}\n{model}\n{site}".encode()


def mask(words: ring.Words, keepers: Sequence[PublicKeys], context: bytes) -> Masked:
    """Subtract the masks, so that unmasking only adds.

    A plain round passes no keepers, and so has no masks.
    """
    seeds = [secrets.token_bytes(_SEED_BYTES) for _ in keepers]
    for seed in seeds:
        words = words - expand(seed, context, len(words))
    sealed = (
        party.seal(b"".join(seeds[:own] + seeds[own + 1 :]), context) for own, party in enumerate(keepers)
    )
    return Masked(ring.pack(words), tuple(map(digest, seeds)), tuple(sealed))


def open_seeds(
    keeper: Identity, own: int, sealed: bytes, seed_hashes: Sequence[str], context: bytes
) -> dict[int, bytes]:
    """Return the seeds that keeper number `own` holds, checked against the hashes that the site signed."""
    joined = keeper.unseal(sealed, context)
    held = [number for number in range(len(seed_hashes)) if number != own]
    seeds = {number: joined[at * _SEED_BYTES : (at + 1) * _SEED_BYTES] for at, number in enumerate(held)}
    require(
        all(digest(seed) == seed_hashes[number] for number, seed in seeds.items()),
        f"the seeds sealed for {keeper.name} do not match their hashes",
    )
    return seeds
