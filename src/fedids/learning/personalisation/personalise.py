"""Fits the shared model to a site, with trees or by tuning, as far as that is a gain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.algorithm import algorithm_of
from fedids.learning.local.baselines import RATE, budget, train_local, train_pooled
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.personalisation.site_trees import fit_trees
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan
from fedids.learning.significance import FAMILIAR_ROWS, HINT, PROOF, sign_test
from fedids.learning.state import State
from fedids.models.model import Model, decide

_HARD_ATTEMPTS = 3


@dataclass(frozen=True)
class Choice:
    """The model that a site keeps, and the reason for it."""

    model: Model
    kept: Literal["personalised", "local", "shared"]
    reason: str


@dataclass(frozen=True)
class _Effort:
    share: float
    """Tuning takes this share of the site's training steps."""
    rate: float
    # The shared model may give at most this share of a row's target to other sites' families. It can be
    # wrong, and where it fits the site badly, much of that would tip ambiguous rows.
    belief: float


_GENTLE = _Effort(0.25, 0.001, 0.3)
_GUARDED = _Effort(1.0, 0.001, 0.3)
_HARD = _Effort(1.0, RATE, 0.03)


@dataclass(frozen=True)
class _Candidate:
    weights: Floats
    mistakes: NDArray[np.bool_]
    """The first row marks the validation rows that are wrong about attack or benign, and the second about the
    family.
    """

    @property
    def cost(self) -> int:
        return int(self.mistakes.sum())

    def beats(self, other: "_Candidate", level: float) -> bool:
        """Return whether this one is better in either kind of mistake, beyond sampling error, and better in
        total.
        """
        wins, losses = (other.mistakes & ~self.mistakes).sum(1), (self.mistakes & ~other.mistakes).sum(1)
        chance = min(sign_test(int(won), int(lost)) for won, lost in zip(wins, losses, strict=True))
        return self.cost < other.cost and chance < level


def personalise(learner: LocalLearner, plan: Plan, state: State, local: Floats | None = None) -> Choice:
    """Choose the site's model.

    `local` are the weights that it trained alone; if None, they are trained when needed.
    """
    data, weights = learner.data, learner.weights(plan, state)
    if data.name not in plan.rows:
        return Choice(learner.model(plan, weights), "shared", "It trained on no labelled rows.")
    if plan.training.personalisation == "off":
        return Choice(learner.model(plan, weights), "shared", "Personalisation is off.")
    if plan.training.personalisation == "adapt":
        adapted = algorithm_of(plan).adapt(plan, data.examples(plan), weights, data.seed)
        reason = f"It took the adaptation step that {plan.training.strategy} trained the model for."
        return Choice(learner.model(plan, adapted), "personalised", reason)
    if not len(data.validation):
        return Choice(
            learner.model(plan, weights), "shared", "It has too few rows to validate a tuned model."
        )
    if plan.training.personalisation == "trees":
        return with_trees(learner, plan, learner.model(plan, weights))

    examples = data.examples(plan)
    softened = lru_cache(maxsize=1)(partial(_with_soft_targets, plan, examples, weights))

    def tested(weights: Floats) -> _Candidate:
        predicted = decide(examples.probabilities(plan.architecture, weights, examples.validation))[1]
        truth = examples.classes[examples.validation]
        return _Candidate(weights, np.stack([(predicted > 0) != (truth > 0), predicted != truth]))

    def tuned(before: _Candidate, effort: _Effort, attempt: int) -> _Candidate:
        steps, seed = math.ceil(effort.share * budget(plan, data.name)), (*data.seed, attempt)
        return tested(train_pooled(plan, [softened(effort.belief)], before.weights, steps, seed, effort.rate))

    at_home = tested(train_local(plan, data) if local is None else local)
    best = shared = tested(weights)
    if plan.training.personalisation == "tune":
        familiar = np.bincount(examples.classes[examples.training]) >= FAMILIAR_ROWS
        little_to_forget = 2 * int(familiar[1:].sum()) >= examples.families_learned(
            plan.architecture, weights
        )
        best = _tune(shared, at_home, tested, tuned, little_to_forget)

    rows = len(examples.validation)
    wrong, wrong_alone = best.mistakes[1].sum(), at_home.mistakes[1].sum()
    comparison = (
        f"differs from the labels on {wrong:,} of {rows:,} validation rows, against {wrong_alone:,} alone"
    )
    if at_home.beats(best, PROOF):
        model = local_model(learner, plan, at_home.weights)
        return Choice(model, "local", f"The federation's model {comparison}: beyond sampling error.")
    verdict = "within sampling error, and it has learned from more rows"
    if best.beats(at_home, PROOF):
        verdict = "better beyond sampling error"
    untouched = best is shared and plan.training.personalisation == "tune"
    return Choice(
        learner.model(plan, best.weights),
        "shared" if untouched else "personalised",
        f"{'Tuning gained nothing. ' if untouched else ''}It {comparison}: {verdict}.",
    )


def with_trees(learner: LocalLearner, plan: Plan, model: Model) -> Choice:
    trees, before, after = fit_trees(plan, learner.data, model)
    was, now = ((decide(rows.probabilities)[1] != rows.classes).sum() for rows in (before, after))
    comparison = f"differs from the labels on {now:,} of {len(after.classes):,} validation rows"
    if not trees:
        return Choice(model, "shared", f"Trees were no gain. It {comparison}.")
    reason = f"With trees it {comparison}, and without them on {was:,}."
    return Choice(replace(model, trees=trees), "personalised", reason)


def _tune(
    shared: _Candidate,
    at_home: _Candidate,
    tested: Callable[[Floats], _Candidate],
    tuned: Callable[[_Candidate, _Effort, int], _Candidate],
    little_to_forget: bool,
) -> _Candidate:
    """Tune in ever stronger stages.

    Each fits the site better and forgets more of the others, so each needs evidence.
    """
    gentle = tuned(shared, _GENTLE, 1)
    # Halfway to the tuned weights lies most of the gain, and little of the forgetting.
    best = min(shared, tested((shared.weights + gentle.weights) / 2), key=attrgetter("cost"))
    unlike_the_others = at_home.beats(shared, PROOF) or gentle.beats(shared, PROOF)

    def falls_short() -> bool:
        if unlike_the_others and little_to_forget:
            return bool((best.mistakes.sum(1) >= at_home.mistakes.sum(1)).any() and best.cost)
        return at_home.beats(best, HINT if little_to_forget else PROOF)

    if falls_short() or gentle.beats(best, PROOF):
        best = min(best, gentle, key=attrgetter("cost"))
    latest, effort = shared, _HARD if little_to_forget else _GUARDED
    for attempt in range(1, 1 + _HARD_ATTEMPTS):
        if falls_short():
            latest = tuned(latest, effort, attempt)
            best = min(best, latest, key=attrgetter("cost"))
    return best


def local_model(learner: LocalLearner, plan: Plan, weights: Floats) -> Model:
    """Return a model that knows only the site's own sensor and families."""
    seen = np.flatnonzero(learner.data.examples(plan).seen_classes())
    model = replace(learner.model(plan, weights), sensors=(plan.sensors[plan.sensor_of[learner.data.name]],))
    return model.with_notes(trained_on=[plan.classes[number] for number in seen])


def _with_soft_targets(plan: Plan, examples: Examples, shared: Floats, most: float) -> Examples:
    """Return the examples with targets that keep the shared model's belief in the families that the site
    lacks.

    Hard labels would say that no row is of those families, and the model would unlearn them.
    """
    rows = examples.training
    foreign = examples.probabilities(plan.architecture, shared, rows) * ~examples.seen_classes()
    foreign *= most / np.maximum(foreign.sum(1, keepdims=True), most)
    targets = np.zeros((len(examples.inputs), examples.class_count), np.float32)
    targets[rows] = foreign
    targets[rows, examples.classes[rows]] = 1 - foreign.sum(1)
    return replace(examples, soft_targets=targets)
