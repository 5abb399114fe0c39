"""Checking that a ledger's stored blocks are the ones that were signed.

This check runs no contract, so it is quick enough for the console. The audit builds on it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, digest, require
from fedids.core.storage import check_format_version
from fedids.ledger.charter import VERSION, Charter, digest_of
from fedids.ledger.entries import Block, Founding, Handover, Head
from fedids.ledger.merkle import Tree
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE, BlockStore, open_to_read

# When each checkpoint that this process has verified was cosigned, by a hash of it and of its signers' keys.
_verified: dict[str, int] = {}


class Damage(Refused):
    """A ledger is not as it was signed, from this block on."""

    def __init__(self, block: int, reason: str) -> None:
        super().__init__(reason)
        self.block, self.reason = block, reason


@dataclass(frozen=True)
class SignedBlock:
    """A stored block whose hashes and signatures are right."""

    number: int
    block: Block
    head: Head
    note: str
    signed_at: int
    """The last keeper cosigned at this Unix time."""
    charter: Charter
    """The charter names the keepers that cosign the next block."""


@dataclass(frozen=True)
class Integrity:
    """The result of checking a ledger. All blocks before any `damage` are as they were signed."""

    size: int
    charter: Charter | None
    """This is the founding charter, or None if not even the first block is sound."""
    damage: Damage | None
    handovers: tuple[tuple[int, Charter], ...] = ()
    """Each handover is given as its block's number and the charter after it."""

    def charter_at(self, block: int) -> Charter | None:
        """Return the charter with the keepers that cosign this block."""
        return next((after for number, after in reversed(self.handovers) if number < block), self.charter)

    def of_federation(self, id: str | None) -> "Integrity":
        """Count the whole ledger as damaged if it belongs to another federation than `id`."""
        if self.charter and id not in (None, self.charter.id):
            return replace(self, damage=Damage(0, f"it founds the federation {self.charter.id}, not {id}"))
        return self

    @property
    def sound(self) -> int:
        """The number of blocks that are as they were signed."""
        return self.damage.block if self.damage else self.size


def signed_blocks(store: BlockStore) -> Iterator[SignedBlock]:
    """Yield each agreed block once it has been checked, and raise `Damage` at the first that fails."""
    with suppress(Refused):  # a newer release's ledger is refused as such, and not as damaged
        if claimed_charter := store.charter():
            check_format_version(store.path, claimed_charter.version, VERSION)
    known, size, tree, number = store.known_size(), _size_of(store), Tree(), 0
    charter, first_pruned = None, None  # the first pruned block is counted from the latest opening
    try:
        for number in range(size):
            block, note = whole_block(store, number), store.note(number)
            charter = charter or Founding.from_bytes(block.entry).charter
            if note is None:
                raise Refused("its checkpoint is missing")
            tree.append(block.head)
            claimed = Checkpoint.of(note)
            is_signed = (claimed.size, claimed.root) == (len(tree), tree.root())
            require(is_signed, "it is not the block that was signed")
            signed_at = _verify_once(charter, note)
            head = Head.from_bytes(block.head)
            if head.kind == "Handover":
                charter = Handover.from_bytes(block.entry).applied_to(charter)
            if head.kind == "Opening":
                first_pruned = None
            elif block.pruned:
                first_pruned = first_pruned or number
            yield SignedBlock(number, block, head, note, signed_at, charter)
        number = first_pruned or size
        require(
            not first_pruned,
            "its data is missing, and the latest training is never pruned. If this copy is still catching "
            "up, check it afterwards",
        )
        require(not store.has_strays(), "there are records outside the numbered blocks")
        require(
            known <= size,
            f"it is missing: the ledger had {known} blocks, and this file was copied while a reader kept "
            f"the last ones in {LEDGER_FILE}-wal. Take the copy with `fedids backup`",
        )
    except Refused as error:
        raise Damage(number, str(error)) from None


def check(store: BlockStore) -> Integrity:
    """Check every stored block, and report any damage instead of raising it."""
    found, number = Integrity(_size_of(store), None, None), -1
    try:
        for signed in signed_blocks(store):
            number = signed.number
            if not number:
                found = replace(found, charter=signed.charter)
            elif signed.head.kind == "Handover":
                found = replace(found, handovers=(*found.handovers, (number, signed.charter)))
    except Damage as damage:
        return replace(found, damage=damage)
    except FedidsError as error:  # SQLite cannot read the next block
        return replace(found, damage=Damage(number + 1, str(error)))
    return found


def require_sound(ledger: Path, federation: str | None = None) -> Integrity:
    """Check a ledger's file, and raise an error that names the first damaged block if it has one."""
    with open_to_read(ledger) as store:
        found = check(store).of_federation(federation)
    if found.damage:
        raise FedidsError(
            f"the ledger {ledger} is damaged at block {found.damage.block}: {found.damage.reason}"
        )
    return found


def whole_block(store: BlockStore, number: int) -> Block:
    """Read a block, and refuse it unless its entry, data and outcome are those that its head names."""
    if (block := store.block(number)) is None:
        raise Refused("it is missing")
    block.checked_head()
    return block


def _size_of(store: BlockStore) -> int:
    """Count the blocks that must be agreed. The last stored one may still be waiting for its checkpoint."""
    stored = store.stored()
    return max(store.agreed(), stored - 1)


def _verify_once(charter: Charter, note: str) -> int:
    """Verify a checkpoint's signatures unless that was done before, and return when it was cosigned.

    Signatures take most of a check's time, and a growing ledger is checked again and again.
    """
    key = digest(f"{charter.id} {digest_of(charter.keepers)} {note}".encode())
    if key not in _verified:
        _, _verified[key] = charter.verify(note)
    return _verified[key]
