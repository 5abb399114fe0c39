"""What the roles say to one another after a restore."""

from collections.abc import Iterable

from fedids.core.records import Digest, Name, Record
from fedids.federation.messages import KeeperRequest, SiteRequest
from fedids.ledger.charter import Charter
from fedids.secagg.signed import Signed

FETCH_BLOCKS = 12

Budget = tuple[float, float]  # epsilon and delta


class Restored(Record):
    """A restored party sends this in place of any answer. It has seen `size` blocks."""

    nonce: Digest
    size: int


class Confirm(KeeperRequest):
    """Asks a keeper to confirm its ledger to restored parties. It answers with `Confirmed`.

    The nonces are either all from keepers or all from sites.
    """

    nonces: dict[Name, Digest]


class Confirmed(Record):
    """Says where a keeper's ledger ends.

    `budgets` are those of the private trainings that each site was in.
    """

    nonces: dict[Name, Digest]
    root: Digest
    promised: str
    """This is the head of any further block that the keeper has stored, and may have signed."""
    budgets: dict[Name, tuple[Budget, ...]]


class ResumeKeeper(KeeperRequest):
    """Gives a restored keeper the other keepers' confirmations. It answers with `Done`."""

    confirmations: tuple[Signed, ...]


class ResumeSite(SiteRequest):
    """Gives a restored site the keepers' confirmations. It answers with `Done`."""

    confirmations: tuple[Signed, ...]


class Fetch(KeeperRequest):
    """Asks a keeper for what a restored coordinator with `since` blocks lacks. It answers with `Fetched`."""

    since: int


class Fetched(Record):
    """This many agreed `blocks` are attached.

    If there are none, any promised block is attached instead, and then the open round's uploads.
    """

    blocks: int
    promised: bool


def confirming(
    given: Iterable[Signed], charter: Charter, party: str, nonce: str, root: bytes
) -> list[Confirmed]:
    """Return one statement from each other keeper that has seen this nonce and whose ledger has this root."""
    found = {}
    for signed in given:
        if signed.sender != party and signed.sender in charter.keepers_by_name:
            signed.verify(charter.keepers_by_name[signed.sender], charter.id)
            said = signed.read(Confirmed)
            if (said.nonces.get(party), said.root) == (nonce, root.hex()):
                found[signed.sender] = said
    return list(found.values())
