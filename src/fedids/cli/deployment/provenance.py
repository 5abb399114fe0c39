"""What `fedids ledger verify` says about a ledger's regions and parent, and about a site, which has no
ledger.
"""

from collections.abc import Iterable
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.ledger import audit, tiers
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Followed


def of_ledger(run: Path, passed: audit.Audit, parent: Path | None) -> None:
    charter = passed.chain.charter
    for name, region in tiers.verify_regions(run, passed):
        print(f"{name} is sound, and follows it: {counted(region.chain.size, 'block')}.", *region.caveats)
    if parent:
        _check_parent(run, charter, tiers.followed_in(run), parent)
    elif charter.parent_charter:
        print(f"It is a region of {charter.parent_charter.id}, whose keepers signed its weights.")


def of_site(folder: Path, parent: Path | None, federation: str | None, others: Iterable[object]) -> None:
    from fedids.deployment.models.provenance import check_provenance

    if any(others):
        raise FedidsError(f"{folder} is a site's folder, so only --parent and --federation apply")
    found = check_provenance(folder)
    if federation not in (None, found.charter.id):
        raise FedidsError(f"{folder} is in the federation {found.charter.id}, not {federation}")
    print(*found.lines, sep="\n")
    if parent:
        _check_parent(folder, found.charter, filter(None, [found.head.followed]), parent)


def _check_parent(run: Path, charter: Charter, blocks: Iterable[Followed], parent: Path) -> None:
    above = audit.verify(parent)
    tiers.check_followed(run, charter, blocks, parent, above)
    size = counted(above.chain.size, "block")
    print(
        f"The parent's ledger is sound, with {size}, and has every block that was followed.", *above.caveats
    )
