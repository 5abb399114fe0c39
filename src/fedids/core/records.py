"""The vocabulary of everything that is signed, hashed or stored."""

import hashlib
import struct
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from fedids.core.errors import FedidsError

# Records are hashed as this code writes them. Any change to their fields, even a new one with a default,
# renames every federation and fails its audit, so it needs a new version.
FORMAT_VERSION = 1

NAME_PATTERN = r"^\w[\w.-]{0,63}$"
NAME_ADVICE = "Use up to 64 letters, digits, dots, dashes and underscores."
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

_LENGTH = struct.Struct(">I")


class Refused(FedidsError):
    """A message, block or proof failed a check."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, content: bytes | str) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Refused(f"malformed {cls.__name__}: {place} {first['msg']}") from None


def formerly(key: str) -> Any:
    """Annotates a field that format version 1 stored under another key."""
    return Field(validation_alias=key)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def join(parts: Iterable[bytes]) -> bytes:
    """Several byte strings as one, each after its length."""
    return b"".join(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))


def split(joined: bytes, most: int | None = None) -> list[bytes]:
    parts: list[bytes] = []
    at = 0
    while at < len(joined) and len(parts) != most:
        start = at + _LENGTH.size
        at = start + int.from_bytes(joined[at:start])
        require(at <= len(joined), "the bytes are cut short")
        parts.append(joined[start:at])
    return parts
