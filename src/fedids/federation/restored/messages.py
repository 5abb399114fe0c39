"""What the roles say to one another after a restore."""

from collections.abc import Iterable

from fedids.core.records import Digest, Name, Record
from fedids.federation.messages import KeeperRequest, SiteRequest
from fedids.ledger.charter import Charter
from fedids.secagg.signed import Signed

FETCH_BLOCKS = 12

Budget = tuple[float, float]  # epsilon and delta


class Restored(Record):
    """In place of any answer. The party has seen `size` blocks."""

    nonce: Digest
    size: int


class Confirm(KeeperRequest):
    """Answered by Confirmed. The nonces are those of restored keepers, or else of restored sites."""

    nonces: dict[Name, Digest]


class Confirmed(Record):
    """Where a keeper's ledger ends. `budgets` are those of the private trainings that each site was in."""

    nonces: dict[Name, Digest]
    root: Digest
    promised: str  # the head of a further block that it has stored, and may have signed
    budgets: dict[Name, tuple[Budget, ...]]


class ResumeKeeper(KeeperRequest):
    """Answered by Done."""

    confirmations: tuple[Signed, ...]


class ResumeSite(SiteRequest):
    """Answered by Done."""

    confirmations: tuple[Signed, ...]


class Fetch(KeeperRequest):
    """From a restored coordinator, which has `since` blocks. Answered by Fetched."""

    since: int


class Fetched(Record):
    """With that many agreed blocks. If there are none: any promised block, then the round's uploads."""

    blocks: int
    promised: bool


def confirming(
    given: Iterable[Signed], charter: Charter, party: str, nonce: str, root: bytes
) -> list[Confirmed]:
    """One statement from each other keeper that has seen this nonce, and whose ledger has this root."""
    found = {}
    for signed in given:
        if signed.sender != party and signed.sender in charter.keepers_by_name:
            signed.verify(charter.keepers_by_name[signed.sender], charter.id)
            said = signed.read(Confirmed)
            if (said.nonces.get(party), said.root) == (nonce, root.hex()):
                found[signed.sender] = said
    return list(found.values())
