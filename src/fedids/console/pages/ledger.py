"""The ledger: its blocks, who signed them, and an audit of the whole."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Path, Response

from fedids.console.checked_ledger import checked_ledger
from fedids.console.paging import Paging
from fedids.console.party import Party
from fedids.console.view import Viewing
from fedids.core.errors import FedidsError
from fedids.core.times import utc
from fedids.ledger import audit, tiers
from fedids.ledger.describe import describe
from fedids.ledger.entries import Head, Outcome
from fedids.ledger.integrity import Integrity, whole_block
from fedids.ledger.store import BlockStore, open_to_read

router = APIRouter(prefix="/ledger")


@dataclass(frozen=True)
class ShownBlock:
    """A block as a page shows it. One with a `fault` shows nothing else. `signed` has each keeper's time."""

    number: int
    fault: str | None = None
    follows_damage: bool = False
    description: str = ""
    note: str = ""
    signed: dict[str, datetime | None] = field(default_factory=dict)
    head: Head | None = None
    outcome: Outcome | None = None

    @property
    def time(self) -> datetime | None:
        return max(filter(None, self.signed.values()), default=None)


@router.get("")
def blocks(view: Viewing, page: int = 1) -> Response:
    ledger = checked_ledger(view.party)
    integrity = ledger.overview.integrity
    paging = Paging(integrity.size, page)
    shown = _shown(view.party, integrity, paging.of(range(integrity.size)[::-1]))
    return view.page("ledger.html", blocks=shown, paging=paging, integrity=integrity, ledger=ledger)


@router.get("/verification")
def verification(view: Viewing) -> Response:
    folder = view.party.folder
    try:
        passed = audit.verify(folder, federation=view.party.federation)
        regions = dict(tiers.verify_regions(folder, passed))
        return view.page("verification.html", audit=passed, regions=regions)
    except FedidsError as error:
        block = (
            error.block if isinstance(error, audit.AuditFailed) and error.ledger.parent == folder else None
        )
        # A parser's own words help nobody.
        failure = re.sub(r"malformed \w+:.*", "it cannot be read", str(error), flags=re.DOTALL)
        return view.page("verification.html", audit=None, failure=failure, bad_block=block)


@router.get("/{number}")
def block(view: Viewing, number: Annotated[int, Path(ge=0)]) -> Response:
    ledger = checked_ledger(view.party)
    integrity = ledger.overview.integrity
    if number >= integrity.size and not ledger.is_current:
        return view.page("checking.html")
    if number >= integrity.size:
        return view.page("no_block.html", 404, number=number, integrity=integrity)
    (shown,) = _shown(view.party, integrity, [number])
    return view.page("block.html", shown=shown, integrity=integrity, ledger=ledger)


def _shown(party: Party, integrity: Integrity, numbers: Sequence[int]) -> list[ShownBlock]:
    if not numbers:
        return []
    with open_to_read(party.ledger) as store:
        return [_show(store, integrity, number) for number in numbers]


def _show(store: BlockStore, integrity: Integrity, number: int) -> ShownBlock:
    damage, charter = integrity.damage, integrity.charter_at(number)
    if damage and number >= damage.block:
        after = number > damage.block
        return ShownBlock(
            number, f"it follows the damaged block {damage.block}" if after else damage.reason, after
        )
    assert charter
    try:
        block, note = whole_block(store, number), store.note(number) or ""
        checkpoint = charter.verify(note)[0]
        times = {party.name: checkpoint.cosigned_at(note, party) for party in charter.keepers}
        signed = {name: None if at is None else utc(at) for name, at in times.items()}
        head, outcome = Head.from_bytes(block.head), Outcome.from_bytes(block.outcome)
        return ShownBlock(number, None, False, describe(block), note, signed, head, outcome)
    except FedidsError as error:
        return ShownBlock(number, str(error))
