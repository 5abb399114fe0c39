"""Tuning the shared model at a site, and keeping it only if it is no worse than staying at home."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning import alone
from fedids.learning.examples import Examples
from fedids.learning.local import LocalLearner
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.models.model import Model, decide

_GENTLE_RATE = 0.001
_HARD_ATTEMPTS = 3
# The shared model may be wrong on a row, so its belief in other sites' families never outweighs the label.
_MOST_FOREIGN_BELIEF = 0.3
# Two-sided sign-test levels: a hint that tuning has further to go, and proof that the local model is better.
_HINT = 0.2
_PROOF = 0.01


@dataclass(frozen=True)
class Choice:
    """The model that the site keeps, and why."""

    model: Model
    kept: Literal["personalised", "local", "shared"]
    reason: str


@dataclass(frozen=True)
class _Candidate:
    weights: Floats
    mistakes: NDArray[np.bool_]  # [2, validation rows]: about benign or attack, and about the family

    @property
    def cost(self) -> int:
        return int(self.mistakes.sum())

    def beats(self, other: "_Candidate", level: float) -> bool:
        """Whether it is better by either kind of mistake, beyond sampling error, and not worse in all."""
        wins, losses = (other.mistakes & ~self.mistakes).sum(1), (self.mistakes & ~other.mistakes).sum(1)
        chance = min(sign_test(int(won), int(lost)) for won, lost in zip(wins, losses, strict=True))
        return self.cost < other.cost and chance < level


def sign_test(wins: int, losses: int) -> float:
    """McNemar's exact two-sided p-value, or 1 where the wins are not the majority."""
    if wins <= losses:
        return 1.0
    ways, total = 1, 0
    for count in range(losses + 1):
        total += ways
        ways = ways * (wins + losses - count) // (count + 1)
    return float(total / 2 ** (wins + losses - 1))


def personalise(learner: LocalLearner, plan: Plan, state: State, local: Floats | None = None) -> Choice:
    """`local` is the site's local-only model, which is trained here if it is not given."""
    data, weights = learner.data, learner.weights(plan, state)
    if data.name not in plan.rows:
        return Choice(learner.model(plan, weights), "shared", "It trained on no labelled rows.")
    if plan.training.personalisation == "off":
        return Choice(learner.model(plan, weights), "shared", "Personalisation is off.")
    if not len(data.validation):
        return Choice(
            learner.model(plan, weights), "shared", "It has too few rows to validate a tuned model."
        )

    examples = data.examples(plan)
    rehearsing = _rehearsing(plan, examples, weights)

    def tested(weights: Floats) -> _Candidate:
        predicted = decide(examples.probabilities(plan.architecture, weights, examples.validation))[1]
        truth = examples.classes[examples.validation]
        return _Candidate(weights, np.stack([(predicted > 0) != (truth > 0), predicted != truth]))

    def tuned(before: _Candidate, share: float, rate: float, attempt: int) -> _Candidate:
        steps, seed = math.ceil(share * alone.budget(plan, data.name)), (*data.seed, attempt)
        return tested(alone.train_alone(plan, [rehearsing], before.weights, steps, seed, rate))

    at_home = tested(alone.train_local(plan, data) if local is None else local)
    best = shared = tested(weights)
    if plan.training.personalisation == "tune":
        gentle = tuned(shared, 0.25, _GENTLE_RATE, 1)
        # Halfway to the tuned weights lies most of the gain, and little of the forgetting.
        best = min(shared, tested((weights + gentle.weights) / 2), key=lambda candidate: candidate.cost)
        # Going further fits the site better and keeps less of the others, so it needs a reason.
        if at_home.beats(best, _HINT) or gentle.beats(best, _PROOF):
            best = min(best, gentle, key=lambda candidate: candidate.cost)
        latest = shared
        for attempt in range(1, 1 + _HARD_ATTEMPTS):
            if at_home.beats(best, _HINT):
                latest = tuned(latest, 1.0, alone.RATE, attempt)
                best = min(best, latest, key=lambda candidate: candidate.cost)

    rows, own = len(examples.validation), [plan.classes[n] for n in np.flatnonzero(examples.seen_classes())]
    wrong, wrong_alone = best.mistakes[1].sum(), at_home.mistakes[1].sum()
    tally = f"{wrong:,} of {rows:,} validation rows wrong, against {wrong_alone:,} alone"
    if at_home.beats(best, _PROOF):
        model = local_model(learner, plan, at_home.weights)
        return Choice(model, "local", f"The federation's model got {tally}: beyond sampling error.")
    if best.beats(at_home, _PROOF):
        verdict = "better beyond sampling error"
    elif learned := [name for name in plan.known_classes if name not in own]:
        verdict = f"within sampling error, and it also knows {', '.join(learned[:8])}"
    else:
        verdict = "within sampling error, and it has learned from more rows"
    untouched = best is shared and plan.training.personalisation == "tune"
    return Choice(
        learner.model(plan, best.weights),
        "shared" if untouched else "personalised",
        f"{'Tuning gained nothing. ' if untouched else ''}It got {tally}: {verdict}.",
    )


def local_model(learner: LocalLearner, plan: Plan, weights: Floats) -> Model:
    """A model that knows only the site's own sensor and families."""
    seen = np.flatnonzero(learner.data.examples(plan).seen_classes())
    model = replace(learner.model(plan, weights), sensors=(plan.sensors[plan.sensor_of[learner.data.name]],))
    return model.with_notes(known_classes=[plan.classes[number] for number in seen])


def _rehearsing(plan: Plan, examples: Examples, shared: Floats) -> Examples:
    """The examples, with targets that keep the shared model's belief in the families that the site lacks.

    Hard labels would say of every row that it is none of them, and the model would unlearn them.
    """
    rows = examples.training
    foreign = examples.probabilities(plan.architecture, shared, rows) * ~examples.seen_classes()
    foreign *= _MOST_FOREIGN_BELIEF / np.maximum(foreign.sum(1, keepdims=True), _MOST_FOREIGN_BELIEF)
    targets = np.zeros((len(examples.inputs), examples.class_count), np.float32)
    targets[rows] = foreign
    targets[rows, examples.classes[rows]] = 1 - foreign.sum(1)
    return replace(examples, soft_targets=targets)
