"""A verifiable oblivious PRF: the protocol of RFC 9497, in libsodium's prime-order group of Edwards25519.

A site blinds a subject, a keeper multiplies the point by its key, and the site removes the blinding. The
keeper learns nothing of the subject, and the site nothing of the output for any other. Anyone can check by
the proof that the keeper used the key that it announced. libsodium refuses points outside the group.
"""

import hashlib
import secrets
from collections.abc import Sequence
from functools import reduce

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from fedids.core.records import Refused, join, require

_times = sodium.crypto_scalarmult_ed25519_noclamp
_add = sodium.crypto_core_ed25519_add


def new_key() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


def public_key(key: bytes) -> bytes:
    return sodium.crypto_scalarmult_ed25519_base_noclamp(key)


def blind(secret: bytes, subject: str) -> bytes:
    """The same secret gives the same point, so that a keeper can count a repeated question once."""
    uniform = _hash(b"point", subject.encode())
    # One map reaches only half of the group. The sum of two is uniform (RFC 9380).
    point = _add(*(sodium.crypto_core_ed25519_from_uniform(half) for half in (uniform[:32], uniform[32:])))
    return _times(_scalar(b"blind", secret, subject.encode()), point)


def finalize(secret: bytes, subject: str, evaluated: bytes) -> bytes:
    inverse = sodium.crypto_core_ed25519_scalar_invert(_scalar(b"blind", secret, subject.encode()))
    try:
        return _hash(b"output", subject.encode(), _times(inverse, evaluated))[:32]
    except CryptoError:
        raise Refused("an evaluation is outside the group") from None


def evaluate(key: bytes, points: Sequence[bytes]) -> tuple[tuple[bytes, ...], bytes]:
    """The results for one or more points, and one proof for them all."""
    try:
        results, public, nonce = tuple(_times(key, point) for point in points), public_key(key), new_key()
    except CryptoError:
        raise Refused("a point is outside the group") from None
    asked = _weighted_sum(_weights(public, points, results), points)
    parts = (public, asked, _times(key, asked), public_key(nonce), _times(nonce, asked))
    challenge = _scalar(b"challenge", *parts)
    product = sodium.crypto_core_ed25519_scalar_mul(challenge, key)
    return results, challenge + sodium.crypto_core_ed25519_scalar_sub(nonce, product)


def verify(public: bytes, points: Sequence[bytes], results: Sequence[bytes], proof: bytes) -> None:
    require(0 < len(points) == len(results), "there is not one result for each point")
    weights, challenge, response = _weights(public, points, results), proof[:32], proof[32:]
    try:
        asked, answered = _weighted_sum(weights, points), _weighted_sum(weights, results)
        first = _add(public_key(response), _times(challenge, public))
        second = _add(_times(response, asked), _times(challenge, answered))
    except CryptoError:
        raise Refused("an evaluation is outside the group") from None
    require(
        challenge == _scalar(b"challenge", public, asked, answered, first, second),
        "the evaluation is not under the announced key",
    )


def _weights(public: bytes, points: Sequence[bytes], results: Sequence[bytes]) -> list[bytes]:
    seed = _hash(b"batch", public, *points, *results)
    return [_scalar(b"weight", seed, number.to_bytes(4)) for number in range(len(points))]


def _weighted_sum(weights: Sequence[bytes], points: Sequence[bytes]) -> bytes:
    return reduce(_add, map(_times, weights, points))


def _scalar(*parts: bytes) -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(_hash(*parts))


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha512(join((b"fedids oprf 1", *parts))).digest()
