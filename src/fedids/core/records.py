"""The base classes and helpers for every record that is signed, hashed or stored."""

import hashlib
import struct
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Self

import rfc8785
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic_core import core_schema, to_json

from fedids.core.errors import FedidsError

NAME_PATTERN = r"^\w[\w.-]{0,63}$"
NAME_ADVICE = "Use up to 64 letters, digits, dots, dashes and underscores."
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

# The context in which validators see a record that was stored or sent, and not typed by this user. It has
# its defaults filled in already, and may name plug-ins that are not installed here.
STORED = "stored"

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
            return cls.model_validate_json(content, context=STORED)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Refused(f"malformed {cls.__name__}: {place} {first['msg']}") from None


class Document(Record):
    """A record that is identified by its hash.

    It keeps the bytes that it was read from, so the hash survives a release that adds a field or changes a
    default. Within another record, annotate it as `Quoted`.
    """

    @cached_property
    def content(self) -> bytes:
        return self.model_dump_json().encode()

    @cached_property
    def digest(self) -> str:
        return digest(self.content)

    def to_bytes(self) -> bytes:
        return self.content

    @classmethod
    def from_bytes(cls, content: bytes | str) -> Self:
        document = super().from_bytes(content)
        vars(document)["content"] = content.encode() if isinstance(content, str) else content
        return document

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a changed copy, without this document's cached bytes and hash."""
        return type(self).model_construct(  # type: ignore[return-value]
            **{name: getattr(self, name) for name in type(self).model_fields} | dict(update or {})
        )


class Quoted:
    """Annotates a `Document` that is stored as a string of its own bytes."""

    @staticmethod
    def __get_pydantic_core_schema__(kind: type[Document], _: object) -> core_schema.CoreSchema:
        def read(given: object) -> Document:
            if isinstance(given, kind):
                return given
            try:
                # Format version 1 nested it, and hashed it without spaces.
                return kind.from_bytes(given if isinstance(given, str) else to_json(given))
            except Refused as error:
                raise ValueError(str(error)) from None

        write = core_schema.plain_serializer_function_ser_schema(lambda document: document.content.decode())
        return core_schema.no_info_plain_validator_function(read, serialization=write)


def canonical(record: BaseModel) -> bytes:
    """Serialise a record so that every party that computes it gets the same bytes.

    The form is RFC 8785, without the fields that have their default values.
    """
    return rfc8785.dumps(record.model_dump(mode="json", exclude_defaults=True))


def formerly(key: str) -> Any:
    """Annotate a field that format version 1 stored under another key."""
    return Field(validation_alias=key)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def join(parts: Iterable[bytes]) -> bytes:
    """Pack several byte strings into one, each after its length. `split` undoes this."""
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
