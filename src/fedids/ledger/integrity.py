"""Whether a ledger's stored blocks are the ones that were signed. Unlike an audit, it reruns no contract."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, digest, require
from fedids.ledger.bulk import is_bulk
from fedids.ledger.charter import Charter, digest_of
from fedids.ledger.entries import Block, Founding, Handover, Head
from fedids.ledger.merkle import Tree
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import BlockStore

_verified: set[str] = set()


@dataclass(frozen=True)
class Damage:
    block: int
    reason: str


@dataclass(frozen=True)
class Integrity:
    """The blocks before any `damage` are as they were signed. `charter` is None if there are none."""

    size: int
    charter: Charter | None
    damage: Damage | None
    handovers: tuple[tuple[int, Charter], ...] = ()  # each one's block, and the charter after it

    def charter_at(self, block: int) -> Charter | None:
        """With the keepers that cosign this block."""
        return next((after for number, after in reversed(self.handovers) if number < block), self.charter)

    def of_federation(self, id: str | None) -> "Integrity":
        """A ledger that is sound under other keys than those of the federation `id` is damaged throughout."""
        if self.charter and id not in (None, self.charter.id):
            return replace(self, damage=Damage(0, f"it founds the federation {self.charter.id}, not {id}"))
        return self

    @property
    def sound(self) -> int:
        return self.damage.block if self.damage else self.size


def check(store: BlockStore) -> Integrity:
    """Check every stored part of every block against its head, and every checkpoint's signatures."""
    # The last stored block may still be waiting for its checkpoint.
    known, stored, agreed = store.known_size(), store.stored(), store.agreed()
    found, tree, number = Integrity(max(agreed, stored - 1), None, None), Tree(), 0
    pruned = None  # the first pruned block since the last opening
    try:
        for number in range(found.size):
            block, note = whole_block(store, number), store.note(number)
            charter = found.charter_at(number) or Founding.from_bytes(block.entry).charter
            if note is None:
                raise Refused("its checkpoint is missing")
            tree.append(block.head)
            claimed = Checkpoint.of(note)
            require(
                (claimed.size, claimed.root) == (len(tree), tree.root()),
                "it is not the block that was signed",
            )
            _verify_once(charter, note)
            require(not block.pruned or is_bulk(block), "its data is missing")
            kind = _head(block.head).kind
            pruned = None if kind == "Opening" else pruned or (number if block.pruned else None)
            if not number:
                found = replace(found, charter=charter)
            elif kind == "Handover":
                after = Handover.from_bytes(block.entry).applied_to(charter)
                found = replace(found, handovers=(*found.handovers, (number, after)))
        number = pruned or found.size
        require(not pruned, "its data is missing, and the latest training is never pruned")
        require(known <= found.size, "it is missing from this copy")
        require(not store.has_strays(), "there are records outside the numbered blocks")
    except FedidsError as error:
        return replace(found, damage=Damage(number, str(error)))
    return found


def require_sound(ledger: Path, federation: str | None = None) -> Integrity:
    """Check a ledger's file, and raise an error that names the first damaged block if it has one."""
    with closing(BlockStore(ledger, writable=False)) as store:
        found = check(store).of_federation(federation)
    if found.damage:
        raise FedidsError(
            f"the ledger {ledger} is damaged at block {found.damage.block}: {found.damage.reason}"
        )
    return found


def _verify_once(charter: Charter, note: str) -> None:
    """Signatures take most of a check's time, and a growing ledger is checked again and again."""
    if (key := digest(f"{charter.id} {digest_of(charter.keepers)} {note}".encode())) not in _verified:
        charter.verify(note)
        _verified.add(key)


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
