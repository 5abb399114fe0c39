"""The files that operators pass to one another, and the charter that each keeps. None holds a secret."""

from functools import reduce
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field

from fedids.core.errors import FedidsError
from fedids.core.records import Name, Quoted, Refused, digest, formerly, join
from fedids.core.versioned import Versioned, read_versioned
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Amendment, Handover, Investigation, Proposal
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

GENESIS_FILE = "charter.json"


class Request(Versioned):
    """A party asks to join, or for a new certificate. Its signature ties its TLS key to its public keys."""

    role: Literal["keeper", "site"]
    party: PublicKeys = Field(alias="card")
    certificate_request: str
    signature: bytes

    @classmethod
    def make(
        cls, identity: Identity, role: Literal["keeper", "site"], tls_request: bytes, root: bytes
    ) -> Self:
        unsigned = cls(
            role=role, party=identity.public, certificate_request=tls_request.decode(), signature=b""
        )
        return unsigned.model_copy(update={"signature": identity.sign(unsigned._text(root))})

    def verify(self, root: bytes) -> None:
        """Check the request's signature. `root` is the federation's root certificate."""
        try:
            self.party.verify(self.signature, self._text(root))
        except Refused:
            raise Refused(
                f"the request of {self.party.name} was changed on its way, or made for another federation"
            ) from None

    def _text(self, root: bytes) -> bytes:
        parts = (self.role.encode(), self.party.to_bytes(), self.certificate_request.encode(), root)
        return b"fedids request\n" + join(parts)


class Genesis(Versioned):
    """The charter and the first sites, which the first block pins. Every party keeps a copy."""

    version: int = 2
    charter: Annotated[Charter, Quoted]
    founders: tuple[PublicKeys, ...]


class Welcome(Versioned):
    """The coordinator's answer to a request: the charter, a TLS certificate, and any changes of keepers."""

    genesis: Annotated[Genesis, formerly("foundation")]
    certificate: str
    handovers: tuple[Handover, ...] = ()

    @property
    def charter(self) -> Charter:
        """The charter with the latest keepers."""
        return reduce(
            lambda charter, handover: handover.applied_to(charter), self.handovers, self.genesis.charter
        )


class Application(Versioned):
    """An organisation's requests, which it hands in with its invitation."""

    requests: tuple[Request, ...] = Field(min_length=1, max_length=2)

    @property
    def fingerprint(self) -> str:
        return digest("\n".join(f"{r.role} {r.party.fingerprint}" for r in self.requests).encode())


class Reply(Versioned):
    """The answer to an application. It says what is still awaited, or has a welcome for each request."""

    waiting: str | None = Field(default=None, max_length=1 << 20)
    welcomes: tuple[Welcome, ...] = ()


class Applicant(Application):
    organisation: Name
    replacing: Name | None = None

    def __str__(self) -> str:
        parties = " and ".join(f"{request.role} {request.party.name}" for request in self.requests)
        replacing = f" in place of {self.replacing}" if self.replacing else ""
        return f"{self.organisation}, with {parties}{replacing}"


class Applicants(Versioned):
    applicants: tuple[Applicant, ...]


class Approvals(Versioned):
    """One keeper's approval of each of an applicant's requests."""

    organisation: Name
    approvals: tuple[Signed, ...]


class SignedApproval(Versioned):
    """A keeper's operator's approval of an amendment."""

    approval: Signed


class PendingAmendment(Versioned):
    """An approved amendment that is not on the ledger yet."""

    entry: Amendment


class SettingsProposal(Versioned):
    """The coordinator's operator asks for new settings. The approvals are added to the coordinator's copy."""

    proposal: Proposal


class InvestigationRequest(Versioned):
    """An approved investigation that has not opened yet."""

    investigation: Investigation


Kind = TypeVar("Kind", bound=Versioned)


def read_file(path: Path, kind: type[Kind]) -> Kind:
    return read_versioned(
        path, kind, f"Name a {kind.__name__.removeprefix('Signed').lower()} that fedids wrote."
    )


def has_joined(folder: Path) -> bool:
    """Tell whether a party has its federation's charter. The coordinator has it from the founding on."""
    return (folder / GENESIS_FILE).exists()


def federation_of(folder: Path) -> str | None:
    """Give the id of the federation that a party has joined, if it has."""
    return genesis_of(folder).charter.id if has_joined(folder) else None


def genesis_of(folder: Path) -> Genesis:
    if not has_joined(folder):
        raise FedidsError(
            f"{folder} is in no federation yet. Finish `fedids federation join`, with an invitation or with "
            "the welcome from the coordinator's `fedids federation enrol`."
        )
    return read_file(folder / GENESIS_FILE, Genesis)
