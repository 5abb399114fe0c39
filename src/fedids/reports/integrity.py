"""Whether a ledger's stored blocks are the ones that were signed. It reruns no contract, so it is quick."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, digest, require
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Block, Founding, Handover, Head
from fedids.ledger.merkle import Tree
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import BlockStore


@dataclass(frozen=True)
class Damage:
    block: int
    reason: str


@dataclass(frozen=True)
class Integrity:
    """The blocks before any `damage` have their signed heads and outcomes. `charter` is None without one."""

    size: int
    charter: Charter | None
    damage: Damage | None
    handovers: tuple[tuple[int, Charter], ...] = ()  # each one's block, and the charter after it

    def charter_at(self, block: int) -> Charter | None:
        """With the keepers that cosign this block."""
        return next((after for number, after in reversed(self.handovers) if number < block), self.charter)

    @property
    def sound(self) -> int:
        return self.damage.block if self.damage else self.size


def version_of(ledger: Path) -> tuple[tuple[int, ...], ...]:
    """It changes with any write, so nothing read from a ledger outlives a forgery or its repair."""
    stats = []
    for path in (ledger, ledger.with_name(f"{ledger.name}-wal")):
        try:
            stat = path.stat()
        except FileNotFoundError:
            continue
        if stat.st_size:  # a reader makes an empty log
            stats.append((stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return tuple(stats)


def check(store: BlockStore) -> Integrity:
    # The last stored block may still be waiting for its checkpoint.
    stored, agreed = store.stored(), store.agreed()
    size, charter, notes, damage = max(agreed, stored - 1), None, list[str](), None
    handovers: list[tuple[int, Charter]] = []
    try:
        if size:
            charter, tree = Founding.from_bytes(whole_block(store, 0).entry).charter, Tree()
            for content, outcome, _ in store.outcomes():
                if len(notes) == size:  # a running party has gone on
                    break
                head, note = _head(_bytes(content)), store.note(len(notes)) or ""
                require(head.number == len(notes), "it or its checkpoint is missing")
                require(digest(_bytes(outcome)) == head.outcome, "its outcome has been changed")
                tree.append(_bytes(content))
                require(Checkpoint.of(note).root == tree.root(), "it is not the block that was signed")
                if head.kind == "Handover":
                    handover = Handover.from_bytes(whole_block(store, head.number).entry)
                    handovers.append(
                        (head.number, handover.applied_to(handovers[-1][1] if handovers else charter))
                    )
                notes.append(note)
            require(len(notes) == size, "it or its checkpoint is missing")
    except FedidsError as error:
        damage = Damage(len(notes), str(error))
    found = Integrity(size, charter, damage, tuple(handovers))
    # One signed checkpoint vouches for every block before it.
    for number in reversed(range(len(notes))):
        try:
            cosigning = found.charter_at(number)
            assert cosigning
            cosigning.verify(notes[number])
            break
        except Refused as error:
            damage = Damage(number, str(error))
    return replace(found, damage=damage)


def whole_block(store: BlockStore, number: int) -> Block:
    """A block whose entry, data and outcome are those that its head names."""
    if (block := store.block(number)) is None:
        raise Refused("it is missing")
    head = _head(block.head)
    for part in block.parts:
        require(digest(getattr(block, part)) == getattr(head, part), f"its {part} has been changed")
    return block


def _head(content: bytes) -> Head:
    try:
        return Head.from_bytes(content)
    except Refused:
        raise Refused("its head cannot be read") from None


def _bytes(cell: object) -> bytes:
    return cell if isinstance(cell, bytes) else str(cell).encode()
