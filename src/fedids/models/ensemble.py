"""Joins an investigation's candidates into one model: a flow is an attack if any admitted candidate
says so.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats

TIE_BREAK, LEAST_VOTE = np.float32(0.01), np.float32(1e-30)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Each array has a row for each candidate. `votes` is the weight of its vote on an attack's family."""

    weights: Floats
    admitted: NDArray[np.bool_]
    votes: Floats

    def fits(self, size: int) -> bool:
        count = len(self.weights)
        shapes = (self.weights.shape, self.admitted.shape, self.votes.shape)
        return bool(
            shapes == ((count, size), (count,), (count,))
            and self.admitted.dtype == bool
            and self.admitted.any()
            and np.isfinite(self.weights).all()
            and (self.votes > 0).all()
        )

    def union(self, answers: Sequence[Floats]) -> Floats:
        """Return the ensemble's probabilities [flows, classes], given those of each candidate.

        The family is chosen by a vote of all the candidates that flag the flow. A candidate that never saw a
        family would name another with confidence, so confidence only breaks ties.
        """
        benign = np.min([one[:, 0] for one, used in zip(answers, self.admitted, strict=True) if used], axis=0)
        families = np.full_like(answers[0][:, 1:], LEAST_VOTE)
        for one, used, vote in zip(answers, self.admitted, self.votes, strict=True):
            flagged = np.flatnonzero((one[:, 0] < 0.5) & (benign < 0.5))
            families += used * vote * TIE_BREAK * one[:, 1:]
            families[flagged, one[flagged, 1:].argmax(axis=1)] += vote
        families *= ((1 - benign) / sum(families.T))[:, np.newaxis]
        return np.column_stack([benign, families])
