"""Proofs that a site checks in logarithmic time, whatever the number of sites and blocks."""

from typing import Self

from fedids.core.records import Record, require
from fedids.ledger import merkle
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Head
from fedids.ledger.notes import Checkpoint


class Inclusion(Record):
    index: int
    size: int
    path: tuple[bytes, ...]

    @classmethod
    def of(cls, tree: merkle.Tree, index: int) -> Self:
        return cls(index=index, size=len(tree), path=tuple(tree.inclusion(index)))

    def verify(self, leaf: bytes, root: str | None) -> None:
        require(root, "the block has no such list")
        merkle.verify_inclusion(
            merkle.leaf_hash(leaf), self.index, self.size, self.path, bytes.fromhex(root or "")
        )


class HeadProof(Record):
    """That `head` is the last block of a cosigned ledger, which extends the one of size `since`."""

    note: str
    head: str
    inclusion: tuple[bytes, ...]
    since: int
    consistency: tuple[bytes, ...]

    def verify(self, charter: Charter) -> tuple[Head, Checkpoint, int]:
        """The head, its checkpoint, and when the keepers signed it. This does not check consistency."""
        checkpoint, time = charter.verify(self.note)
        leaf = merkle.leaf_hash(self.head.encode())
        merkle.verify_inclusion(leaf, checkpoint.size - 1, checkpoint.size, self.inclusion, checkpoint.root)
        return Head.from_bytes(self.head), checkpoint, time
