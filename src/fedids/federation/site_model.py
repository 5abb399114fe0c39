"""Choosing the model that a site runs, from a closed training's result."""

from fedids.features.inputs import Floats
from fedids.federation.shared_model import with_candidates
from fedids.learning.learner import Judgement
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.personalisation.personalise import Choice, personalise, with_trees
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger.entries import Head


def site_model(
    learner: LocalLearner,
    plan: Plan,
    state: State,
    head: Head,
    judgement: Judgement,
    local: Floats | None = None,
) -> Choice:
    """Personalise the shared model, or the union of the candidates that the site admits.

    `local` is as for `personalise`. Only trees can personalise a union of candidates.
    """
    if not state.candidates:
        return personalise(learner, plan, state, local)
    trained = learner.data.name in plan.rows
    candidates = learner.candidates(plan, state, adapted=trained and plan.training.personalisation == "adapt")
    union = with_candidates(learner.model(plan, state.weights), candidates, head, judgement)
    if trained and len(learner.data.validation) and plan.training.personalisation == "trees":
        return with_trees(learner, plan, union)
    return Choice(union, "shared", "It uses the candidates that it admitted as they are.")
