"""Dropping old rounds' sums and sketches from one copy of a ledger. Heads, signatures and verdicts stay."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.text import counted, printable
from fedids.ledger.audit import PRUNED, walk
from fedids.ledger.charter import VERSION
from fedids.ledger.entries import Head
from fedids.ledger.store import BlockStore


@dataclass(frozen=True)
class Pruning:
    """What a pruning did. `before` and `after` are bytes on disk, and `kept` counts the trainings
    left whole.
    """

    ledger: Path
    blocks: int
    kept: int
    before: int
    after: int

    def __str__(self) -> str:
        kept = f"the latest {counted(self.kept, 'training')}" if self.kept > 1 else "the latest training"
        if not self.blocks:
            return printable(f"{self.ledger}: nothing is left to prune before {kept}, which is kept whole.")
        return printable(
            f"{self.ledger}: pruned {counted(self.blocks, 'block')} before {kept}, "
            f"from {self.before / 1e6:.2f} MB to {self.after / 1e6:.2f} MB."
        )


def prune(ledger: Path, keep: int = 1) -> Pruning:
    """Prune all but the last `keep` trainings, if the whole ledger passes its audit.

    The last one always stays: a party that starts or catches up replays it.
    """
    if keep < 1:
        raise FedidsError("the latest training is always kept, so keep at least 1")
    prunable, latest, begun = [], 0, False
    for audited in walk(ledger):
        head = Head.from_bytes(audited.block.head)
        latest = head.training
        begun = begun or audited.block.pruned
        if audited.block.data and audited.block.is_prunable:
            prunable.append((head, audited.not_rerun))
    old = [(head, reason) for head, reason in prunable if head.training <= latest - keep]
    for head, reason in old:
        if reason not in (None, PRUNED) and head.version == VERSION:
            raise FedidsError(
                f"{ledger}: block {head.number} must be audited before it is pruned, but {reason}"
            )
    before = _size(ledger)
    if old or begun:  # an earlier pruning may have been stopped before it gave the room back
        with closing(BlockStore(ledger, writable=True)) as store:
            store.prune(head.number for head, _ in old)
    return Pruning(ledger, len(old), keep, before, _size(ledger))


def _size(ledger: Path) -> int:
    return sum(path.stat().st_size for path in (ledger, Path(f"{ledger}-wal")) if path.exists())
