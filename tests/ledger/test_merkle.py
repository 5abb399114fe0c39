import base64
import hashlib
import json

import pytest

from fedids.core.records import Refused
from fedids.ledger import merkle

LEAVES = [str(number).encode() for number in range(33)]


def root_by_the_book(leaves):
    """RFC 6962, section 2.1."""
    if len(leaves) < 2:
        return hashlib.sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    left = max(2**power for power in range(8) if 2**power < len(leaves))
    return hashlib.sha256(b"\1" + root_by_the_book(leaves[:left]) + root_by_the_book(leaves[left:])).digest()


def test_every_root_and_proof_of_small_trees():
    tree, roots = merkle.Tree(), [root_by_the_book(LEAVES[:size]) for size in range(len(LEAVES) + 1)]
    assert tree.root() == roots[0]
    for size, leaf in enumerate(LEAVES, 1):
        assert tree.root_with(leaf) == roots[size]
        tree.append(leaf)
        assert tree.root() == roots[size]
        for at in range(size):
            merkle.verify_inclusion(merkle.leaf_hash(LEAVES[at]), at, size, tree.inclusion(at), roots[size])
            merkle.verify_consistency(at + 1, size, tree.consistency(at + 1), roots[at + 1], roots[size])
            with pytest.raises(Refused):
                merkle.verify_inclusion(merkle.leaf_hash(b"other"), at, size, tree.inclusion(at), roots[size])
            with pytest.raises(Refused):
                merkle.verify_consistency(at + 1, size, tree.consistency(at + 1), roots[at], roots[size])


@pytest.mark.parametrize(
    ("kind", "check", "fields"),
    [
        ("inclusion", merkle.verify_inclusion, ("leafHash", "leafIdx", "treeSize", "proof", "root")),
        ("consistency", merkle.verify_consistency, ("size1", "size2", "proof", "root1", "root2")),
    ],
)
def test_the_vectors_of_transparency_dev(shared, kind, check, fields):
    def decoded(name, value):
        if name == "proof":
            return [base64.b64decode(node or "") for node in value or ()]
        return value if isinstance(value, int) else base64.b64decode(value or "")

    def fails(case):
        try:
            check(*(decoded(name, case[name]) for name in fields))
        except Refused:
            return True
        return False

    cases = json.loads((shared / f"formats/schemas/merkle-{kind}.json").read_text())
    assert len(cases) == 98
    assert [name for name, case in cases.items() if fails(case) != case["wantErr"]] == []
