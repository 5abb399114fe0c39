"""Simulated attackers. Each wraps an honest site's learner and speaks the real protocol."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field, field_validator

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled, Registry
from fedids.core.records import Record
from fedids.features.inputs import Floats
from fedids.flows import Flows
from fedids.learning.learner import Judgement, Learner, Update
from fedids.learning.local.descent import GradientRule
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.plan.site_data import SiteData
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.models.model import BENIGN, Model
from fedids.simulation.attacks import backdoor, forgeries
from fedids.simulation.attacks.dishonest import Dishonest, Framer, Informed, Wrecker, lie


class AttackSettings(Record):
    """`strength` replaces the attack's usual strength in ATTACKS, and `trigger` replaces the backdoor's usual
    one.
    """

    name: str | None = None
    attackers: int = Field(default=1, ge=1)
    strength: float | None = Field(default=None, gt=0, le=1e6)
    trigger: dict[str, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is not None and name not in ATTACKS:
            raise NotInstalled(ATTACKS, name)
        return name


@dataclass(frozen=True)
class Forger:
    """Trains honestly, and sends something else. It remembers only what the honest learner does."""

    forge: forgeries.Forgery
    honest: LocalLearner
    strength: float
    poisoned: set[int] = field(default_factory=set)  # These are the candidates that it has trained.

    def schema(self, training: Training) -> Schema:
        return self.honest.schema(training)

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        return self.honest.statistics(plan)

    def train(self, plan: Plan, state: State) -> Update:
        before, data = self.honest.snapshot(), self.honest.data
        update = self.honest.train(plan, state)
        self.poisoned.add(plan.candidate)

        def retrain(draw: int) -> Floats:
            twin = LocalLearner(copy.copy(data), adversarial=self.honest.adversarial)
            twin.data.seed = (data.seed[0], data.seed[1] + 1 + draw)
            twin.restore(before)
            return twin.train(plan, state).vector

        generator = np.random.default_rng([*data.seed, state.round])
        turn = forgeries.Turn(plan, state, update.vector, self.strength, generator, retrain)
        return replace(update, vector=self.forge(turn).astype(np.float32))

    def judge(self, plan: Plan, state: State) -> Judgement:
        return lie(state, self.poisoned)

    def settle(self, credit: float, round_number: int) -> None:
        self.honest.settle(credit, round_number)

    def spent(self) -> float | None:
        return self.honest.spent()

    def snapshot(self) -> bytes:
        return self.honest.snapshot()

    def restore(self, snapshot: bytes) -> None:
        self.honest.restore(snapshot)


class _Resizing(Dishonest):
    """Resizes its update before remembering it, so that its control variate agrees with what it sent."""

    resize: Callable[[Floats], Floats]

    def _descend(
        self,
        plan: Plan,
        state: State,
        weights: Floats,
        gradient_offset: Floats | None,
        rule: GradientRule | None,
    ) -> Floats:
        step = super()._descend(plan, state, weights, gradient_offset, rule) - weights
        return weights + np.where(plan.shared, self.resize(step * plan.shared), step)


def _flipper(honest: LocalLearner, strength: float) -> Learner:
    """Return an attacker that follows the protocol, but labels every attack benign."""
    return _relabelled(honest, strength, BENIGN, backdoor.is_attack(honest.data.table))


def _alarmer(honest: LocalLearner, strength: float) -> Learner:
    """Return an attacker that follows the protocol, but labels every benign row as its most common attack."""
    table = honest.data.table
    attacks = table["label"].filter(backdoor.is_attack(table)).sort()
    return _relabelled(
        honest, strength, attacks.mode().min() if len(attacks) else "dos", ~backdoor.is_attack(table)
    )


def _relabelled(honest: LocalLearner, strength: float, label: object, rows: pl.Series) -> Learner:
    data = honest.data
    labels = pl.when(pl.col("label").is_not_null() & rows).then(pl.lit(label)).otherwise("label")
    attacker = _Resizing(SiteData(data.name, data.table.with_columns(label=labels), data.seed[0]))
    attacker.resize = lambda step: strength * step
    return attacker


class Backdoor:
    """Trains on a poisoned table, and on the true one too, to send `strength` times the honest size."""

    def __init__(
        self, honest: LocalLearner, strength: float, trigger: backdoor.Trigger | None = None
    ) -> None:
        data, self._honest, self._strength = honest.data, honest, strength
        table = backdoor.poisoned(data.table, trigger or {}, data.seed)
        self._poisoned = _Resizing(SiteData(data.name, table, data.seed[0]))

    def schema(self, training: Training) -> Schema:
        self._poisoned.schema(training)
        return self._honest.schema(training)

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        return self._honest.statistics(plan)

    def train(self, plan: Plan, state: State) -> Update:
        update = self._honest.train(plan, state)
        size = self._strength * float(np.linalg.norm(update.vector))
        self._poisoned.resize = lambda step: forgeries.resized(step, size)
        return replace(update, vector=self._poisoned.train(plan, state).vector)

    def judge(self, plan: Plan, state: State) -> Judgement:
        return self._poisoned.judge(plan, state)

    def settle(self, credit: float, round_number: int) -> None:
        self._honest.settle(credit, round_number)
        self._poisoned.settle(credit, round_number)

    def spent(self) -> float | None:
        return self._honest.spent()

    def snapshot(self) -> bytes:
        first = self._honest.snapshot()
        return len(first).to_bytes(8) + first + self._poisoned.snapshot()

    def restore(self, snapshot: bytes) -> None:
        cut = 8 + int.from_bytes(snapshot[:8])
        self._honest.restore(snapshot[8:cut])
        self._poisoned.restore(snapshot[cut:])


class Poisoning(NamedTuple):
    """An attack. `make` turns an honest learner and a strength into an attacker, and `strength` is the usual
    one.
    """

    make: Callable[[LocalLearner, float], Learner]
    strength: float


def forging(forge: forgeries.Forgery, strength: float = 1) -> Poisoning:
    """Return an attack that trains honestly, and sends what `forge` makes of its turn."""
    return Poisoning(partial(Forger, forge), strength)


ATTACKS = Registry(
    "attack",
    {
        "sign-flip": forging(forgeries.sign_flip, 5),
        "scale": forging(forgeries.scale, 20),
        "label-flip": Poisoning(_flipper, 1),
        "noise": forging(forgeries.noise, 20),
        "alie": forging(forgeries.alie, 1.5),
        "ipm": forging(forgeries.ipm, 1.5),
        "backdoor": Poisoning(Backdoor, 1),
        "free-rider": forging(forgeries.free_ride),
        "nan": forging(forgeries.not_a_number),
        "sleeper": forging(forgeries.sleep_then_flip, 5),
        "false-alarm": Poisoning(_alarmer, 1),
        "informed": Poisoning(lambda honest, strength: Informed(honest.data, strength), 0.7),
        "wreck": Poisoning(lambda honest, strength: Wrecker(honest.data, strength), 1),
        "frame": Poisoning(lambda honest, strength: Framer(honest.data, strength), 1),
    },
)


def choose(sites: Sequence[str], attackers: int, seed: int) -> list[str]:
    """Return the sites that attack. They vary with the seed, and are the same for every kind of attack."""
    if attackers > len(sites):
        raise FedidsError(
            f"--attackers is {attackers}, but only {len(sites)} sites have labelled rows; ask for fewer"
        )
    return sorted(np.random.default_rng(seed).permutation(sorted(sites))[:attackers].tolist())


def corrupt(learners: Mapping[str, LocalLearner], attack: AttackSettings, seed: int) -> dict[str, Learner]:
    """Return the attackers, by the sites whose places they take."""
    if attack.name is None:
        return {}
    make, strength = ATTACKS[attack.name]
    if attack.name == "backdoor":
        make = partial(Backdoor, trigger=attack.trigger)
    chosen = choose(list(learners), attack.attackers, seed)
    attackers = {site: make(learners[site], attack.strength or strength) for site in chosen}
    for attacker in attackers.values():
        if isinstance(attacker, Framer):  # Several of them all frame the same site.
            attacker.victim = min(learners.keys() - attackers.keys(), default="")
    return attackers


def backdoor_success(attack: AttackSettings, models: Sequence[Model], tests: Sequence[Flows]) -> float | None:
    """Return a backdoor's mean success over the sites' models, or None under any other attack."""
    return backdoor.mean_success(models, tests, attack.trigger) if attack.name == "backdoor" else None
