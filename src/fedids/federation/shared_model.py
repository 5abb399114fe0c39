"""Making a model of a closed training's result, with the candidates that most sites or one site admitted."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.learner import Judgement
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger.entries import Head
from fedids.models.ensemble import Ensemble
from fedids.models.model import Model

_AFTER_AN_OBJECTION = 0.3
"""Each objection multiplies a candidate's vote on families by this."""
_MOST_OBJECTIONS = 20
"""Further objections do not count, so that no vote rounds to zero."""


def shared_model(plan: Plan, state: State, head: Head) -> Model:
    return with_candidates(plan.model(state.weights), state.candidates, head)


def with_candidates(
    model: Model, candidates: Mapping[int, Floats], head: Head, judgement: Judgement | None = None
) -> Model:
    """Return the model as the union of an investigation's candidates, if there are any.

    A site admits the candidates that it did not refuse. If it could not tell, it takes those that most sites
    admit.
    """
    if not candidates:
        return model
    numbers, refused = sorted(candidates), judgement.refused if judgement else None
    admitted = np.array(
        [head.candidates[n].admitted if refused is None else n not in refused for n in numbers]
    )
    objections = np.array([head.candidates[number].objections for number in numbers])
    votes = (_AFTER_AN_OBJECTION ** np.minimum(objections - objections.min(), _MOST_OBJECTIONS)).astype(
        np.float32
    )
    ensemble = Ensemble(np.stack([candidates[number] for number in numbers]), admitted, votes)
    return replace(model, weights=ensemble.weights[np.argmax(votes * admitted)], ensemble=ensemble)
