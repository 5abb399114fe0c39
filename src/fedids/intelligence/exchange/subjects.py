"""The subjects that tokens stand for, and their canonical text.

Sites compare tokens that are made from this text, so its form must never change.
"""

import hmac
import re
from dataclasses import dataclass
from typing import Literal, Self, cast

from fedids.core.addresses import parse_address
from fedids.detection.limits import NAME_BYTES
from fedids.detection.peers.name_patterns import NamePattern

SubjectKind = Literal["address", "name", "client"]

_JA3_OR_JA4 = re.compile(r"[0-9a-f]{32}|[tqd][0-9A-Za-z]{9}_[0-9a-f]{12}_[0-9a-f]{12}")
# A vouch has another token than a sighting, so nobody can tell that one site trusts what another accuses.
_ORDINARY = "ordinary "
_TOKEN_BYTES = 16


def token_of(key: bytes, subject: str) -> str:
    """Return the token of a subject, which is given as `Subject.canonical` writes it."""
    return hmac.digest(key, subject.encode(), "sha256")[:_TOKEN_BYTES].hex()


@dataclass(frozen=True)
class Subject:
    """An address, an exact name or a TLS client's fingerprint. A vouch for an address has a `port`."""

    kind: SubjectKind
    text: str
    port: int | None = None

    @classmethod
    def of(cls, kind: SubjectKind, text: str | None, port: int | None = None) -> Self | None:
        """Return the normalised subject, or None if the text is not of that kind."""
        if kind == "address":
            return cls(kind, str(address), port) if (address := parse_address(text)) else None
        if kind == "client":
            return cls(kind, text) if text and _JA3_OR_JA4.fullmatch(text) else None
        name = NamePattern.parse(text or "")
        return cls(kind, name.name) if name and not name.subdomains and len(name.name) <= NAME_BYTES else None

    @classmethod
    def read(cls, canonical_text: str, *, vouched: bool = False) -> Self | None:
        """Parse the result of `canonical`. Another site wrote the text, so any other form gives None."""
        first, _, rest = canonical_text.removeprefix(_ORDINARY).partition(" ")
        if first in ("name", "client"):
            subject = cls.of(cast(SubjectKind, first), rest)
        else:
            subject = cls.of("address", first, int(rest) if re.fullmatch(r"[0-9]{1,5}", rest) else None)
        is_whole = subject and (subject.port is not None) == (vouched and subject.kind == "address")
        return (
            subject if subject and is_whole and subject.canonical(vouched=vouched) == canonical_text else None
        )

    def canonical(self, *, vouched: bool = False) -> str:
        if self.kind == "address":
            return self.text if self.port is None else f"{self.text} {self.port}"
        return f"{_ORDINARY if vouched else ''}{self.kind} {self.text}"
