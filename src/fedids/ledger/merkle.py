"""The Merkle tree of RFC 6962, with its inclusion and consistency proofs."""

import hashlib
from collections.abc import Iterable, Sequence

from fedids.core.records import require

_HASH_BYTES = 32


def leaf_hash(leaf: bytes) -> bytes:
    return hashlib.sha256(b"\0" + leaf).digest()


def _parent(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left + right).digest()


def _left_size(size: int) -> int:
    """Return the largest power of two below `size`."""
    return 1 << (size - 1).bit_length() - 1


class Tree:
    """Keeps every complete subtree's hash, so that appending and proving take logarithmic time."""

    def __init__(self, leaves: Iterable[bytes] = ()) -> None:
        self._levels: list[list[bytes]] = [[] for _ in range(64)]
        for leaf in leaves:
            self.append(leaf)

    def __len__(self) -> int:
        return len(self._levels[0])

    def append(self, leaf: bytes) -> None:
        node = leaf_hash(leaf)
        for level in self._levels:
            level.append(node)
            if len(level) % 2:
                return
            node = _parent(*level[-2:])

    def root(self, size: int | None = None) -> bytes:
        size = len(self) if size is None else size
        return self._subtree(0, size) if size else hashlib.sha256().digest()

    def root_with(self, leaf: bytes) -> bytes:
        """Return the root that appending `leaf` would give."""
        node = leaf_hash(leaf)
        for level in self._levels:
            if len(level) % 2:
                node = _parent(level[-1], node)
        return node

    def inclusion(self, index: int, size: int | None = None) -> list[bytes]:
        start, size = 0, len(self) if size is None else size
        proof = []
        while size > 1:
            start, size, sibling = self._descend(start, size, index)
            proof.append(sibling)
        return proof[::-1]

    def consistency(self, old: int, size: int | None = None) -> list[bytes]:
        start, size = 0, len(self) if size is None else size
        proof = []
        while start + size > old:
            start, size, sibling = self._descend(start, size, old - 1)
            proof.append(sibling)
        if start:
            proof.append(self._subtree(start, size))
        return proof[::-1]

    def _descend(self, start: int, size: int, index: int) -> tuple[int, int, bytes]:
        """Return the start and size of the subtree's half that holds `index`, and the other half's hash."""
        left = _left_size(size)
        if index < start + left:
            return start, left, self._subtree(start + left, size - left)
        return start + left, size - left, self._subtree(start, left)

    def _subtree(self, start: int, size: int) -> bytes:
        if size.bit_count() == 1:
            return self._levels[size.bit_length() - 1][start // size]
        left = _left_size(size)
        return _parent(self._subtree(start, left), self._subtree(start + left, size - left))


def _turns(index: int, size: int, *, to_leaf: bool) -> list[bool]:
    """List, from the bottom up, whether the path to `index` takes the right half at each level.

    If `to_leaf` is false, the path ends at the first subtree whose last leaf is `index`.
    """
    turns = []
    while size > 1 and (to_leaf or index < size - 1):
        left = _left_size(size)
        turns.append(index >= left)
        index, size = (index - left, size - left) if index >= left else (index, left)
    return turns[::-1]


def verify_inclusion(hashed_leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> None:
    failure = "the proof of inclusion fails"
    require(0 <= index < size and all(len(node) == _HASH_BYTES for node in (hashed_leaf, *proof)), failure)
    turns = _turns(index, size, to_leaf=True)
    require(len(proof) == len(turns), failure)
    node = hashed_leaf
    for right, sibling in zip(turns, proof, strict=True):
        node = _parent(sibling, node) if right else _parent(node, sibling)
    require(node == root, failure)


def verify_consistency(old: int, size: int, proof: Sequence[bytes], old_root: bytes, root: bytes) -> None:
    failure = "the ledger does not extend the one seen before"
    require(0 < old <= size and all(len(node) == _HASH_BYTES for node in proof), failure)
    turns = _turns(old - 1, size, to_leaf=False)
    nodes = list(proof) if any(turns) else [old_root, *proof]
    require(len(nodes) == len(turns) + 1, failure)
    before = after = nodes[0]
    for right, sibling in zip(turns, nodes[1:], strict=True):
        if right:
            before, after = _parent(sibling, before), _parent(sibling, after)
        else:
            after = _parent(after, sibling)
    require(before == old_root and after == root, failure)
