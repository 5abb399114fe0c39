"""The files that operators pass to one another, and the charter that each keeps. None holds a secret."""

import json
from pathlib import Path
from typing import Literal, Self, TypeVar

from fedids.core.errors import FedidsError
from fedids.core.records import FORMAT_VERSION, Record, Refused, join
from fedids.core.storage import check_format_version, write_file
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Membership
from fedids.secagg.identity import Card, Identity
from fedids.secagg.signed import Signed

FOUNDATION_FILE = "charter.json"


class Paper(Record):
    version: int = FORMAT_VERSION

    def write(self, path: Path) -> Path:
        write_file(path, self.model_dump_json(indent=1).encode())
        return path


class Request(Paper):
    """A party asks to join, or for a new certificate. Its signature ties its TLS key to its card."""

    role: Literal["keeper", "site"]
    card: Card
    certificate_request: str
    signature: bytes

    @classmethod
    def make(
        cls, identity: Identity, role: Literal["keeper", "site"], tls_request: bytes, root: bytes
    ) -> Self:
        unsigned = cls(role=role, card=identity.card, certificate_request=tls_request.decode(), signature=b"")
        return unsigned.model_copy(update={"signature": identity.sign(unsigned._text(root))})

    def verify(self, root: bytes) -> None:
        """`root` is the federation's root certificate."""
        try:
            self.card.verify(self.signature, self._text(root))
        except Refused:
            raise FedidsError(
                f"the request of {self.card.name} was changed on its way, or made for another federation"
            ) from None

    def _text(self, root: bytes) -> bytes:
        parts = (self.role.encode(), self.card.to_bytes(), self.certificate_request.encode(), root)
        return b"fedids request\n" + join(parts)


class Foundation(Paper):
    charter: Charter
    founders: tuple[Card, ...]


class Welcome(Paper):
    foundation: Foundation
    certificate: str


class Consent(Paper):
    """A keeper's operator's approval of an enrolment or a revocation."""

    approval: Signed


class Change(Paper):
    """An approved change of members that is not on the ledger yet."""

    entry: Membership


Kind = TypeVar("Kind", bound=Paper)


def read_paper(path: Path, kind: type[Kind]) -> Kind:
    content = path.read_bytes()
    try:
        check_format_version(path, json.loads(content)["version"], FORMAT_VERSION)
        return kind.from_bytes(content)
    except (ValueError, KeyError, TypeError, Refused):
        raise FedidsError(f"{path} is damaged, or is not a fedids {kind.__name__.lower()}") from None


def foundation_of(folder: Path) -> Foundation:
    if not (folder / FOUNDATION_FILE).exists():
        raise FedidsError(
            f"{folder} is in no federation yet. Each keeper and site runs `fedids federation join`, the "
            "coordinator `fedids federation enrol` on their requests, and each then joins with its welcome."
        )
    return read_paper(folder / FOUNDATION_FILE, Foundation)
