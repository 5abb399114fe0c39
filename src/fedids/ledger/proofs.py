"""Proofs that a site checks in logarithmic time, whatever the number of sites and blocks."""

from typing import Self

from fedids.core.records import Record, Refused, require
from fedids.ledger import merkle
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Handover, Head
from fedids.ledger.notes import Checkpoint


class Inclusion(Record):
    """Proves that a leaf is in a Merkle tree."""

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
    """Proves that `head` is the last block of a cosigned ledger, which extends the one of size `since`."""

    note: str
    head: str
    inclusion: tuple[bytes, ...]
    since: int
    consistency: tuple[bytes, ...]
    handovers: tuple[Handover, ...] = ()
    """These are all handovers since the founding, from which a site learns the keepers."""
    parent: "HeadProof | None" = None
    """In a region, this proves the parent's block whose weights `head` has."""

    def verify(self, charter: Charter) -> tuple[Head, Checkpoint, int]:
        """Return the head, its checkpoint, and when the keepers signed it.

        This does not check consistency.
        """
        head, charters = Head.from_bytes(self.head), [charter.as_founded]
        for handover in self.handovers:
            charters.append(handover.applied_to(charters[-1]))
        latest = self.handovers[-1].digest if self.handovers else None
        require(head.keepers == latest, "the proof has other keepers than its block")
        checkpoint, time = charters[-2 if latest and head.kind == "Handover" else -1].verify(self.note)
        leaf = merkle.leaf_hash(self.head.encode())
        merkle.verify_inclusion(leaf, checkpoint.size - 1, checkpoint.size, self.inclusion, checkpoint.root)
        return head, checkpoint, time

    def verify_parent(self, charter: Charter) -> tuple[Head, Checkpoint, int] | None:
        """Do as `verify` does for the parent's block that a region follows. Return None outside a region."""
        if not charter.parent_charter:
            return None
        if not self.parent:
            raise Refused("the proof does not reach the region's parent")
        own, above = Head.from_bytes(self.head), self.parent.verify(charter.parent_charter)
        require(
            own.followed and (own.followed.root, own.usable) == (above[1].root.hex(), above[0].usable),
            "the proof is of another block than the region follows",
        )
        return above
