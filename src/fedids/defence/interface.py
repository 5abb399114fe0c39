"""What the protocol asks of a defence against poisoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
from pydantic import Field, JsonValue

from fedids.core.records import Record
from fedids.defence.robust import RobustRule
from fedids.defence.thresholds import Screening
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.secagg.layout import Probes
from fedids.secagg.sketches import Sketch

# What a defence remembers between the rounds of a training. It is on the ledger, and starts empty.
Reputations = dict[str, JsonValue]


class Verdict(Record):
    accepted: bool
    reason: str = ""
    trust: float = Field(default=1.0, ge=0, le=1)


@dataclass(frozen=True)
class SketchedRound:
    """`sketches` are sorted by site, and within ring.SKETCH_LIMIT. `bases` are the states trained from.

    `weights` are the sites' usual ones in the mean. `summed` has, for a site's last summed update, the
    `round` of the state that it went into, and the share of the usual weight that it got.
    """

    plan: Plan
    state: State
    sketches: Mapping[str, Sketch]
    bases: Mapping[str, State]
    probes: Probes
    weights: Mapping[str, int]
    summed: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    reputations: Reputations = field(default_factory=dict)
    thresholds: Screening = field(default_factory=Screening)
    options: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Screened:
    verdicts: Mapping[str, Verdict]  # a site without one is accepted
    reputations: Reputations = field(default_factory=dict)
    barred: frozenset[str] = frozenset()  # members not in good standing, whether or not they took part


class Defence:
    """As it stands this is no defence. Keepers and auditors repeat `probes` and `screen`, and must get the
    same bits: those may use integers, + - * /, sqrt and math.fsum, but no BLAS, exp or log."""

    options: Mapping[str, float] = MappingProxyType({})  # its own thresholds, which the ledger records
    adversarial_training = False  # whether sites also train against the triggers of backdoors
    blind = False  # whether keepers see only that an update is within a bound, so that `screen` is not used
    always_investigates = False  # in place of only when a site objects and the keepers approve
    robust_rule: RobustRule | None = None  # in place of the mean. It reads the updates, so rounds are plain.

    def check(self, plan: Plan) -> None:
        """Raise FedidsError for a training that it cannot screen."""

    def probes(self, plan: Plan, state: State, seed: int) -> Probes:
        """Rows to multiply each update by, besides the random ones. Each reveals one more number of it.

        `seed` is the training's. It is on the ledger, and is not sent to sites.
        """
        return np.zeros((0, plan.layout.size), np.int8)

    def screen(self, round: SketchedRound) -> Screened:
        return Screened({})
