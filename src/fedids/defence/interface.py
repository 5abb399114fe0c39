"""The interface of a defence against poisoning."""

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

# A defence keeps this between the rounds of a training. It is on the ledger, and starts empty.
Reputations = dict[str, JsonValue]


class Verdict(Record):
    accepted: bool
    reason: str = ""
    trust: float = Field(default=1.0, ge=0, le=1)


@dataclass(frozen=True)
class SketchedRound:
    """What a defence sees of a round. `sketches` are sorted by site, and are within `ring.SKETCH_LIMIT`.

    `bases` has the state that each site trained from, and `weights` its usual weight in the mean. For each
    site's last summed update, `summed` has the round of the state that it went into, and the share of the
    usual weight that it got.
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
    verdicts: Mapping[str, Verdict]
    """A site without a verdict is accepted."""
    reputations: Reputations = field(default_factory=dict)
    barred: frozenset[str] = frozenset()
    """These members are barred, whether or not they took part in the round."""


class Defence:
    """The base class, which accepts every update.

    Keepers and auditors repeat `probes` and `screen`, and must get the same bits. So those may use integers,
    + - * /, sqrt and math.fsum, but no BLAS, exp or log.
    """

    options: Mapping[str, float] = MappingProxyType({})
    """These are the defence's own thresholds and their defaults. The ledger records the values."""
    adversarial_training = False
    """If true, sites also train against the triggers of backdoors."""
    blind = False
    """If true, keepers see only that an update is within a bound, and `screen` is not used."""
    always_investigates = False
    """If true, every training is investigated, and not only when a site objects and the keepers approve."""
    robust_rule: RobustRule | None = None
    """If set, this replaces the mean. It reads the updates, so the rounds must be plain."""

    def check(self, plan: Plan) -> None:
        """Raise FedidsError if the defence cannot screen this training."""

    def probes(self, plan: Plan, state: State, seed: int) -> Probes:
        """Return rows to multiply each update by, besides the random ones.

        Each reveals one more number of the update.

        `seed` is the training's seed. It is on the ledger, and is not sent to sites.
        """
        return np.zeros((0, plan.layout.size), np.int8)

    def screen(self, round: SketchedRound) -> Screened:
        return Screened({})
