"""A keeper's part: coming back from a backup, and helping other parties back.

A restored keeper may have signed blocks that it has forgotten. Of n keepers with a quorum of q, any n - q + 2
others include an honest member of every quorum that it was part of. Hence:

1. It answers nothing until so many have confirmed its ledger. That bounds where it can have signed.
2. In those places it signs only a block that so many have stored, where no other can ever reach a quorum.

Masks are released only for agreed blocks, so without a fork no round is unmasked in two ways.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from fedids.core.records import Record, require
from fedids.federation.messages import CatchUp, Done, Propose
from fedids.federation.restored.mark import Restoration
from fedids.federation.restored.messages import (
    FETCH_BLOCKS,
    Budget,
    Confirm,
    Confirmed,
    Fetch,
    Fetched,
    Restored,
    ResumeKeeper,
    confirming,
)
from fedids.ledger.entries import Head, Opening
from fedids.ledger.ledger import Ledger


class KeeperRestoration(Restoration):
    def __init__(self, folder: Path, name: str, ledger: Ledger) -> None:
        super().__init__(folder)
        self._name, self._ledger = name, ledger

    def withholds(self, request: Record) -> tuple[Restored] | None:
        """Return `Restored` if the keeper must not send its answer to this request yet.

        The caller must have worked the answer out already.
        """
        mark, ledger = self.mark, self._ledger
        if mark is None or isinstance(request, CatchUp | ResumeKeeper | Fetch):
            return None
        # Keepers that were restored together would otherwise wait for one another.
        if (
            isinstance(request, Confirm)
            and request.nonces.keys() <= ledger.chain.charter.keepers_by_name.keys()
        ):
            return None
        doubtful = mark.reached is None
        if isinstance(request, Propose):
            may_have_signed = mark.reached is None or len(ledger) <= mark.reached
            doubtful = may_have_signed and mark.endorsed != _promised(ledger)
        return (Restored(nonce=self.nonce, size=len(ledger)),) if doubtful else None

    def resume(self, request: ResumeKeeper) -> Done:
        if self.mark is None:
            return Done()
        ledger, charter = self._ledger, self._ledger.chain.charter
        needed = len(charter.keepers) - charter.quorum + 2
        said = confirming(request.confirmations, charter, self._name, self.nonce, ledger.root)
        require(
            len(said) >= needed,
            f"it was restored from a backup, and only {len(said)} of the {needed} other keepers that it "
            "needs have confirmed its ledger",
        )
        heads, reached = [one.promised for one in said], [self.mark.reached]
        if heads.count("") >= needed:
            reached.append(len(ledger))
        # A promised block may be agreed unknown to them. After a handover, others could have gone on alone.
        if sum(not head or Head.from_bytes(head).kind != "Handover" for head in heads) >= needed:
            reached.append(len(ledger) + 1)
        own = _promised(ledger)
        self.record(
            reached=min((size for size in reached if size is not None), default=None),
            endorsed=own if own and heads.count(own) >= needed else self.mark.endorsed,
        )
        return Done()


def confirm(ledger: Ledger, request: Confirm) -> Confirmed:
    sites = request.nonces.keys() - ledger.chain.charter.keepers_by_name.keys()
    return Confirmed(
        nonces=request.nonces,
        root=ledger.root.hex(),
        promised=_promised(ledger),
        budgets=_budgets(ledger, sites) if sites else {},
    )


def fetch(ledger: Ledger, request: Fetch, uploads: Iterable[Path]) -> tuple[Fetched, *tuple[bytes, ...]]:
    require(request.since >= 0, "there is no such block")
    agreed = range(request.since, min(len(ledger), request.since + FETCH_BLOCKS))
    attachments, at_end = [ledger.packed(number) for number in agreed], request.since == len(ledger)
    if at_end:
        attachments += [ledger.packed(len(ledger))] if ledger.promised else []
        attachments += [path.read_bytes() for path in uploads]
    return Fetched(blocks=len(agreed), promised=at_end and bool(ledger.promised)), *attachments


def _promised(ledger: Ledger) -> str:
    return ledger.promised.block.head.decode() if ledger.promised else ""


def _budgets(ledger: Ledger, sites: Iterable[str]) -> dict[str, tuple[Budget, ...]]:
    budgets: Mapping[str, list[Budget]] = {site: [] for site in sites}
    for head in map(Head.from_bytes, ledger.store.heads()):
        if head.kind == "Opening":
            opening = Opening.from_bytes(ledger.agreed_block(head.number).entry)
            for offer in opening.offers:
                if opening.settings.epsilon is not None and offer.sender in budgets:
                    budgets[offer.sender].append((opening.settings.epsilon, opening.settings.delta))
    return {site: tuple(found) for site, found in budgets.items()}
