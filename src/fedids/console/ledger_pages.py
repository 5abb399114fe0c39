"""The ledger: its blocks, who signed them, and an audit of the whole."""

from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response

from fedids.console.overview import charter_of
from fedids.console.paging import Paging
from fedids.console.view import Viewing
from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.ledger import audit
from fedids.ledger.charter import Charter
from fedids.ledger.contracts import read_entry
from fedids.ledger.entries import Entry, Head, Outcome
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import BlockStore

router = APIRouter(prefix="/ledger")


@dataclass(frozen=True)
class ShownBlock:
    """`signed` has each keeper's time, or None. `fault` is what is wrong with the block or its checkpoint."""

    number: int
    note: str
    signed: dict[str, datetime | None]
    fault: str | None = None
    head: Head | None = None
    entry: Entry | None = None
    outcome: Outcome | None = None

    @property
    def time(self) -> datetime | None:
        return max(filter(None, self.signed.values()), default=None)


@router.get("")
def blocks(view: Viewing, page: int = 1) -> Response:
    shown, paging, charter = [], Paging(0, page), None
    if view.party.ledger.is_file():
        with closing(BlockStore(view.party.ledger, writable=False)) as store:
            paging = Paging(store.agreed(), page)
            if numbers := paging.of(range(paging.total)[::-1]):
                charter = charter_of(store)
                shown = [_show(store, charter, number) for number in numbers]
    return view.page("ledger.html", blocks=shown, paging=paging, charter=charter)


@router.get("/verification")
def verification(view: Viewing) -> Response:
    try:
        return view.page("verification.html", audit=audit.verify(view.party.folder))
    except FedidsError as error:
        block = error.block if isinstance(error, audit.AuditFailed) else None
        return view.page("verification.html", audit=None, failure=str(error), bad_block=block)


@router.get("/{number}")
def block(view: Viewing, number: Annotated[int, Path(ge=0)]) -> Response:
    with closing(BlockStore(view.party.ledger, writable=False)) as store:
        if number >= (total := store.agreed()):
            raise HTTPException(404, f"There is no block {number}: the ledger has {total}, counted from 0")
        charter = charter_of(store)
        return view.page("block.html", shown=_show(store, charter, number), charter=charter, total=total)


def _show(store: BlockStore, charter: Charter, number: int) -> ShownBlock:
    block, note = store.block(number), store.note(number) or ""
    try:
        if block is None:
            raise Refused("it is missing")
        charter.verify(note)
        times = {party.name: Checkpoint.of(note).cosigned_at(note, party) for party in charter.keepers}
        signed = {name: None if at is None else datetime.fromtimestamp(at, UTC) for name, at in times.items()}
        head = Head.from_bytes(block.head)
        entry, outcome = read_entry(head.kind, block.entry), Outcome.from_bytes(block.outcome)
        return ShownBlock(number, note, signed, None, head, entry, outcome)
    except Refused as error:
        return ShownBlock(number, note, {}, str(error))
