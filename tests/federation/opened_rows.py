"""A reader of the ledger that knows one site's true updates, and looks for them in the opened sums."""

import numpy as np

from fedids.learning.local.site_learner import LocalLearner
from fedids.ledger import entries, merkle
from fedids.ledger.audit import walk
from fedids.secagg import ring, sketches


class Watched(LocalLearner):
    """It keeps its updates, in order."""

    def __init__(self, data):
        super().__init__(data, adversarial=True)
        self.updates = []

    def train(self, plan, state):
        update = super().train(plan, state)
        self.updates.append(update.vector)
        return update


def most_like(ledger, site, updates):
    """By site, the mean correlation of its opened rows with those of these updates, in the first training."""
    tree, updates, likeness = merkle.Tree(), iter(updates), {}
    for step in walk(ledger):
        head, chain = entries.Head.from_bytes(step.block.head), step.chain
        if head.kind == "Commitments" and head.round and head.training == 1:
            committed = chain
        elif (
            head.kind == "Verdicts"
            and head.round
            and head.training == 1
            and site in committed.progress.uploads
        ):
            layout, sites = committed.run.layout, list(committed.progress.uploads)
            key = sketches.joint_key(tree.root(), entries.Verdicts.from_bytes(step.block.entry).reveals)
            words = layout.encode_update(site, next(updates), np.zeros(3), 1.0)
            words[layout.blocks[0].indices.size :] = 0  # the counts, and any cover or noise
            sought = ring.signed(layout.sketch([(site, words)], key, committed.probes))[0, : sketches.ROWS]
            opened = ring.signed(ring.unpack(step.block.data))[
                : len(sites) * layout.sketch_length(committed.probes)
            ]
            for name, rows in zip(sites, opened.reshape(len(sites), -1), strict=True):
                likeness.setdefault(name, []).append(np.corrcoef(rows[: sketches.ROWS], sought)[0, 1])
        tree.append(step.block.head)
    return {name: np.mean(values) for name, values in likeness.items()}
