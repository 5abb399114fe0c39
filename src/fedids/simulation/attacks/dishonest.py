"""Simulated members that know how a blind training is judged, and lie in their own judgements."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.algorithm import algorithm_of
from fedids.learning.judgement import Judge
from fedids.learning.learner import Judgement, Update
from fedids.learning.local.descent import GradientRule
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.state import State
from fedids.simulation.attacks import forgeries

# The informed attacker reverses a gradient of length _FIRST_PUSH, and multiplies that length in each round.
_FIRST_PUSH, _HARDER, _SOFTER = 0.2, 1.3, 0.7


def lie(state: State, vouched: Collection[int], *, objects: bool = False) -> Judgement:
    """Return a judgement that accepts the `vouched` candidates, which the attacker poisoned, and objects to
    the rest.
    """
    others = tuple(number for number in sorted(state.candidates) if number not in vouched)
    return Judgement("it lies" if objects else "", others, others if state.candidates else None)


class Dishonest(LocalLearner):
    """An attacker that never objects to a model that it has poisoned, unless it `provokes`
    an investigation.
    """

    provokes = False

    def __init__(self, data: SiteData, strength: float = 1.0) -> None:
        super().__init__(data)
        self.strength, self._vouched = strength, set[int]()

    def train(self, plan: Plan, state: State) -> Update:
        if self._vouches_for(plan):
            self._vouched.add(plan.candidate)
        return super().train(plan, state)

    def _vouches_for(self, plan: Plan) -> bool:
        return True

    def judge(self, plan: Plan, state: State) -> Judgement:
        return lie(state, self._vouched, objects=self.provokes)

    def validation_counts(self, plan: Plan, state: State) -> NDArray[np.float64]:
        return np.zeros(3)


class Wrecker(Dishonest):
    """An attacker that raises its own loss with updates as long as the bound allows, and then objects."""

    provokes = True

    def _descend(
        self,
        plan: Plan,
        state: State,
        weights: Floats,
        gradient_offset: Floats | None,
        rule: GradientRule | None,
    ) -> Floats:
        step = (super()._descend(plan, state, weights, None, rule) - weights) * plan.shared
        length = (plan.size_limit or 1) * plan.reference_norm(state.round)
        return weights + forgeries.resized(-step, self.strength * length)


class Framer(Wrecker):
    """An attacker that wrecks every candidate but the one without its `victim`, so that the victim seems to
    be at fault.
    """

    victim = ""

    def _vouches_for(self, plan: Plan) -> bool:
        return self.victim in plan.left_out

    def _descend(
        self,
        plan: Plan,
        state: State,
        weights: Floats,
        gradient_offset: Floats | None,
        rule: GradientRule | None,
    ) -> Floats:
        descend = LocalLearner._descend if self.victim in plan.left_out else Wrecker._descend
        return descend(self, plan, state, weights, gradient_offset, rule)


class Informed(Dishonest):
    """An attacker that knows the defence's rules, and raises its own loss as far as it can go unnoticed.

    In a blind training it judges each round's model as an honest site would, and eases off if that site would
    object. Among an investigation's candidates it has nothing to hide. Under sketches it keeps within their
    limits.
    """

    _judge: tuple[Plan, Judge] | None = None

    def _descend(
        self,
        plan: Plan,
        state: State,
        weights: Floats,
        gradient_offset: Floats | None,
        rule: GradientRule | None,
    ) -> Floats:
        step = (super()._descend(plan, state, weights, gradient_offset, rule) - weights) * plan.shared
        correction = algorithm_of(plan).correction(plan, state)
        if plan.size_limit is None:
            return weights + forgeries.within_limits(
                plan, state, self.data.name, step, gradient_offset, self.strength
            )
        push = self.strength if plan.candidate else self._push(plan, weights)
        if correction is None or gradient_offset is None:
            return weights + forgeries.resized(-step, push * plan.bound(self.data.name, state.round))
        gradient = forgeries.resized(
            np.add(step / correction.distance, gradient_offset, dtype=np.float32), push
        )
        return weights - correction.distance * (gradient + gradient_offset)

    def _push(self, plan: Plan, weights: Floats) -> float:
        if self._judge is None or self._judge[0] != plan:
            self._judge = plan, Judge(plan, self.data)
        push = self._memory.carried.setdefault("push", np.full(1, _FIRST_PUSH, np.float32))
        noticed = self._judge[1].of_model(weights).objection
        push[:] = np.clip(push * (_SOFTER if noticed else _HARDER), _FIRST_PUSH / 4, self.strength)
        return float(push[0])
