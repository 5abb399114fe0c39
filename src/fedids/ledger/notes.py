"""Checkpoints as C2SP signed notes (tlog-checkpoint), with keepers' cosignatures (tlog-cosignature, v1)."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from fedids.core.records import Refused
from fedids.secagg.identity import Identity, PublicKeys

_LOG_KEY, _COSIGNER_KEY = b"\x01", b"\x04"
_DASH = "\N{EM DASH}"


@dataclass(frozen=True)
class Checkpoint:
    """The size and root of a ledger."""

    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{base64.b64encode(self.root).decode()}\n"

    @classmethod
    def of(cls, note: str) -> Self:
        """Read the checkpoint that a note claims, without checking any signature."""
        try:
            origin, size, root = note.split("\n")[:3]
            checkpoint = cls(origin, int(size), base64.b64decode(root, validate=True))
        except ValueError:
            raise Refused("the checkpoint is malformed") from None
        if not note.startswith(checkpoint.text + "\n"):
            raise Refused("the checkpoint is malformed")
        return checkpoint

    def note(self, lines: Iterable[str]) -> str:
        return f"{self.text}\n{''.join(lines)}"

    def sign(self, log: Identity) -> str:
        """Return the coordinator's signature line. The format names its key after the ledger's origin."""
        return _line(self.origin, _LOG_KEY, log.public, log.sign(self.text.encode()))

    def cosign(self, keeper: Identity, time: int) -> str:
        return _line(
            keeper.name, _COSIGNER_KEY, keeper.public, time.to_bytes(8) + keeper.sign(self._at(time))
        )

    def check_signature(self, note: str, log: PublicKeys) -> None:
        signature = _find(note, self.origin, _LOG_KEY, log)
        if signature is None:
            raise Refused(f"{log.name} has not signed the checkpoint")
        log.verify(signature, self.text.encode())

    def cosigned_at(self, note: str, keeper: PublicKeys) -> int | None:
        """Return when this keeper cosigned, or None if it has not. A false cosignature is refused."""
        found = _find(note, keeper.name, _COSIGNER_KEY, keeper)
        if found is None:
            return None
        time = int.from_bytes(found[:8])
        keeper.verify(found[8:], self._at(time))
        return time

    def _at(self, time: int) -> bytes:
        return f"cosignature/v1\ntime {time}\n{self.text}".encode()


def _key_id(name: str, key_type: bytes, party: PublicKeys) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + key_type + party.signing).digest()[:4]


def _line(name: str, key_type: bytes, party: PublicKeys, signature: bytes) -> str:
    return f"{_DASH} {name} {base64.b64encode(_key_id(name, key_type, party) + signature).decode()}\n"


def _find(note: str, name: str, key_type: bytes, party: PublicKeys) -> bytes | None:
    prefix, key_id = f"{_DASH} {name} ", _key_id(name, key_type, party)
    for line in note.split("\n"):
        if line.startswith(prefix):
            try:
                decoded = base64.b64decode(line.removeprefix(prefix), validate=True)
            except ValueError:
                raise Refused(f"the signature line of {name} is malformed") from None
            if decoded.startswith(key_id):
                return decoded[len(key_id) :]
    return None
