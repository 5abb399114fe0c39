"""Checking that the blocks which a region followed are on its parent's ledger."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.ledger.audit import Audit, ledger_in, verify
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Followed, Head
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE, open_to_read

REGIONS = "regions"  # the folder of a run that holds its regions' folders


def region_ledgers(run: Path) -> list[Path]:
    return sorted(run.glob(f"{REGIONS}/*/{LEDGER_FILE}"))


def followed_in(region: Path) -> set[Followed]:
    with open_to_read(ledger_in(region)) as store:
        return {followed for head in store.heads() if (followed := Head.from_bytes(head).followed)}


def check_followed(
    region: Path, charter: Charter, blocks: Iterable[Followed], parent: Path, audit: Audit
) -> None:
    """Refuse a region unless its `parent` ledger, which has passed its `audit`, has these `blocks`."""
    if not charter.parent_charter:
        raise FedidsError(f"{region} is not a region's, so it has no parent")
    if charter.parent_charter.id != audit.chain.charter.id:
        raise FedidsError(f"the parent of {region} is {charter.parent_charter.id}, and {parent} is another's")
    with open_to_read(ledger_in(parent)) as store:
        for followed in sorted(blocks, key=lambda followed: followed.block):
            if followed.block >= audit.chain.size:
                raise FedidsError(f"{region} follows block {followed.block}, and {parent} ends before it")
            if Checkpoint.of(store.note(followed.block) or "").root.hex() != followed.root:
                raise FedidsError(f"{region} follows another block {followed.block} than {parent} has")


def verify_regions(run: Path, audit: Audit) -> Iterator[tuple[str, Audit]]:
    """Audit the regions of a simulated run, whose own ledger has passed its `audit`."""
    if run.is_dir() and (run / REGIONS).is_dir():
        for name in audit.chain.members.sites:
            region = run / REGIONS / name / LEDGER_FILE
            own = verify(region)
            check_followed(region, own.chain.charter, followed_in(region), run, audit)
            yield name, own
