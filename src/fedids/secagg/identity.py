"""A party's keys. It signs with Ed25519, and receives sealed secrets by HPKE over X25519 with ML-KEM-768."""

import hmac
import re
import secrets
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import ed25519, mlkem, x25519
from pydantic import Field

from fedids.core.errors import FedidsError
from fedids.core.records import NAME_ADVICE, NAME_PATTERN, Digest, Name, Record, Refused, digest, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_versioned

KEY_FILE = "identity.key"

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_BYTES = 1184


# This is cached because a cosignature is checked again in its checkpoint, and an upload in its block.
@lru_cache(maxsize=128)
def _is_signed(key: bytes, signature: bytes, content: bytes) -> bool:
    try:
        ed25519.Ed25519PublicKey.from_public_bytes(key).verify(signature, content)
    except InvalidSignature:
        return False
    return True


@lru_cache(maxsize=16)
def _sealing_key(content: bytes) -> hpke.MLKEM768X25519PublicKey:
    return hpke.MLKEM768X25519PublicKey(
        mlkem.MLKEM768PublicKey.from_public_bytes(content[:_MLKEM_BYTES]),
        x25519.X25519PublicKey.from_public_bytes(content[_MLKEM_BYTES:]),
    )


class PublicKeys(Record):
    """The public half of an identity. Operators pin the hash of its JSON, so that never changes."""

    name: Name
    signing: Annotated[bytes, Field(min_length=32, max_length=32)]
    sealing: Annotated[bytes, Field(min_length=_MLKEM_BYTES + 32, max_length=_MLKEM_BYTES + 32)]
    # This fixes a keeper's part of the federation's seed before it can see the others'.
    commitment: Digest = Field(alias="pledge")

    @property
    def fingerprint(self) -> str:
        return digest(self.to_bytes())

    def verify(self, signature: bytes, content: bytes) -> None:
        require(_is_signed(self.signing, signature, content), f"the signature is not {self.name}'s")

    def seal(self, secret: bytes, context: bytes) -> bytes:
        """Encrypt so that only this party can read, and only under the same context."""
        try:
            return _SUITE.encrypt(secret, _sealing_key(self.sealing), info=context)
        except ValueError:
            raise Refused(f"the sealing key of {self.name} is malformed") from None


class _KeyFile(Versioned):
    name: Name
    secret: Annotated[bytes, Field(min_length=32, max_length=32)]


class Identity:
    """A party's private keys, which are all derived from one secret that the operating system drew."""

    def __init__(self, name: str, secret: bytes) -> None:
        self.name = name
        self._secret = secret
        self._signing = ed25519.Ed25519PrivateKey.from_private_bytes(self._derive("signing"))
        self._mlkem = mlkem.MLKEM768PrivateKey.from_seed_bytes(self._derive("ml-kem", "sha512"))
        self._x25519 = x25519.X25519PrivateKey.from_private_bytes(self._derive("x25519"))

    @classmethod
    def create(cls, folder: Path, name: str) -> Self:
        """Make keys in `folder`, readable by their owner alone. Keys that are there already are kept."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise FedidsError(f"{name!r} cannot be a name. {NAME_ADVICE}")
        if not (folder / KEY_FILE).exists():
            keys = _KeyFile(name=name, secret=secrets.token_bytes(32))
            write_file(folder / KEY_FILE, keys.to_bytes(), private=True)
        identity = cls.load(folder)
        if identity.name != name:
            raise FedidsError(f"{folder} holds the keys of {identity.name}. Give {name} its own folder.")
        return identity

    @classmethod
    def load(cls, folder: Path) -> Self:
        keys = read_versioned(folder / KEY_FILE, _KeyFile, "Restore it from a backup, or enrol new keys.")
        return cls(keys.name, keys.secret)

    @cached_property
    def public(self) -> PublicKeys:
        return PublicKeys(
            name=self.name,
            signing=self._signing.public_key().public_bytes_raw(),
            sealing=b"".join(key.public_key().public_bytes_raw() for key in (self._mlkem, self._x25519)),
            commitment=digest(self.reveal(0)),
        )

    def sign(self, content: bytes) -> bytes:
        return self._signing.sign(content)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        key = hpke.MLKEM768X25519PrivateKey(self._mlkem, self._x25519)
        try:
            return _SUITE.decrypt(sealed, key, info=context)
        except (InvalidTag, ValueError):
            raise Refused(f"{self.name} cannot open what was sealed for it") from None

    def reveal(self, block: int) -> bytes:
        """Return this party's secret part of the joint randomness of one block.

        It cannot choose another later.
        """
        return self._derive(f"draw {block}")

    @property
    def seed(self) -> int:
        """The seed of a site's batches and validation rows, which nobody else may be able to repeat."""
        return int.from_bytes(self._derive("batches")[:8]) >> 1

    def _derive(self, purpose: str, algorithm: str = "sha256") -> bytes:
        return hmac.digest(self._secret, f"fedids {purpose}".encode(), algorithm)
