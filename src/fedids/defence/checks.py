"""The checks on one update. Each gives its objection in words, or None. docs/defence.md explains them.

Honest sites differ a great deal: one that alone sees an attack family sends the largest update, round after
round. So no check objects to a site merely for being unlike the others.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low

from pydantic import Field

from fedids.core.records import Record
from fedids.learning.settings import Training
from fedids.secagg.readings import Reading, length

# In strides: the longest honest update, and a length too short to object to.
_REACH, _TRIFLE = 1.75, 0.13
_IMBALANCE = 0.02
_OPPOSED = -0.75
# Fewer sites than this give no idea of how much honest ones differ.
_CROWD = 6
# First updates with this cosine to the centre come from much the same traffic.
_ALIKE = 0.77
# After this many updates the model fits an honest site's benign traffic, and the site's updates are short.
_SETTLING, _SETTLED_SIZE = 16, 0.27


class Screening(Record):
    """The defence's settings, pinned in the first block."""

    norm_ratio: float = Field(default=3.3, gt=1)  # an update's length over the usual one
    lean_limit: float = Field(default=0.4, gt=0)  # in strides
    dissent_ratio: float = Field(default=1.7, gt=1)  # a first update's distance from like sites, over theirs


@dataclass(frozen=True)
class Conduct:
    """What the screening remembers of a site."""

    trust: float = 1.0
    barred_for: str = ""  # the name of a check
    bars: int = 0
    seen: int = 0  # the last round in which it was screened
    likeness: float | None = None  # the cosine of its first update to that round's centre
    stands_out: bool = False  # whether that update lay apart from many that nearly coincide
    peaceful: bool = False  # whether it suggested few attacks, by leaning towards benign and not being long
    attacks_only: bool = False  # whether it suggested almost only attacks, among sites that differ
    # The rest covers the updates accepted since the site's control variate was last zero.
    accepted: int = 0
    size: float = 0.0  # a running mean; while the site is barred, of the updates that fail
    lean: float = 0.0  # the sum of the readings' `benign`; while the site is barred, their running mean
    drift: float = 0.0  # the same of `total`

    def afresh(self) -> "Conduct":
        return replace(self, accepted=0, size=0.0, lean=0.0, drift=0.0)

    def failing(self, reading: Reading) -> "Conduct":
        """The conduct of a barred site with one more objection to it."""
        size = (self.size + reading.size) / 2 if self.size else reading.size
        return replace(self.after(reading), size=size)

    def after(self, reading: Reading) -> "Conduct":
        """The conduct with this update counted."""
        if self.barred_for:
            lean, drift = (3 * self.lean + reading.benign) / 4, (3 * self.drift + reading.total) / 4
            return replace(self, lean=lean, drift=drift)
        # One short update says little of the next, so the mean starts high.
        size = (2 * self.size + reading.size) / 3 if self.accepted else max(reading.size, _SETTLED_SIZE)
        lean, drift = self.lean + reading.benign, self.drift + reading.total
        return replace(self, accepted=self.accepted + 1, size=size, lean=lean, drift=drift)


@dataclass(frozen=True)
class Spread:
    centre: float
    width: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        centre = median_low(values)
        return cls(centre, sorted(abs(value - centre) for value in values)[len(values) // 2])

    def above(self, value: float, widths: float) -> bool:
        return value - self.centre > widths * self.width


@dataclass(frozen=True)
class Peers:
    """The round's readings from sites in good standing, and every such site's conduct with them counted."""

    settings: Screening
    training: Training
    round: int
    readings: Mapping[str, Reading]
    conduct: Mapping[str, Conduct]

    @cached_property
    def spreads(self) -> dict[str, Spread]:
        readings, conduct = self.readings.values(), self.conduct.values()
        this_round = ("size", "benign", "total", "imbalance", "heading")
        return {name: Spread.of([getattr(r, name) for r in readings]) for name in this_round} | {
            name: Spread.of([getattr(c, name) for c in conduct]) for name in ("lean", "drift")
        }

    @property
    def can_spare_one(self) -> bool:
        """Among three sites an exclusion voids the round, and the site then sends the same update again."""
        return len(self.readings) > 3

    @property
    def accumulate(self) -> bool:
        """Whether honest leans stay bounded, and enough are known to compare."""
        return self.training.rule.control_variates and len(self.conduct) >= _CROWD

    @cached_property
    def benign_is_scarce(self) -> bool:
        """Whether more sites lack benign traffic than can be attackers. The rest must then lean its way."""
        return 3 * sum(conduct.attacks_only for conduct in self.conduct.values()) > len(self.conduct)

    @cached_property
    def centre(self) -> list[float]:
        return [median_low(row) for row in zip(*(r.rows for r in self.readings.values()), strict=True)]

    def distance(self, reading: Reading) -> float:
        return length([value - middle for value, middle in zip(reading.rows, self.centre, strict=True)])

    def cosine(self, reading: Reading) -> float:
        product = math.fsum(value * middle for value, middle in zip(reading.rows, self.centre, strict=True))
        return 2 * product / len(self.centre) / (length(reading.rows) * length(self.centre) or math.inf)

    @cached_property
    def agreement(self) -> tuple[tuple[int, ...], float]:
        """The blocks that most sites hold, and how far from the centre two thirds of the sites lie."""
        distances = sorted(self.distance(reading) for reading in self.readings.values())
        return median_low(r.blocks for r in self.readings.values()), distances[2 * len(distances) // 3]


def _oversized(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    ratio, usual = peers.settings.norm_ratio, peers.spreads["size"].centre
    if conduct.barred_for == "size":
        # A site with a family of its own is never of the usual size, so a sharp drop also counts.
        limit = max(0.7 * ratio * usual, min(conduct.size / ratio, _REACH))
    elif conduct.accepted and peers.can_spare_one:
        # A site has more to correct for each round that it has missed.
        own = conduct.size * max(1, peers.round - conduct.seen)
        # An update that passes raises `own` for the next, so a site that turns must be caught at its first.
        of_usual, of_own = (0.5, 0.75) if reading.heading < 0 else (1, 1)
        limit = max(of_usual * ratio * usual, min(of_own * ratio * own, _REACH), _TRIFLE)
    else:
        limit = max(ratio * usual / (2 if peers.cosine(reading) < -0.2 else 1), _REACH)
    if usual and reading.size > limit:
        return f"its update is {reading.size / usual:.1f} times the usual size"
    return None


def _idle(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    if not reading.size and conduct.likeness is None and peers.spreads["size"].centre > _TRIFLE:
        return "its update is empty"
    if conduct.barred_for == "idle" and reading.heading > -_OPPOSED:
        return "its update is a copy of the model's last steps"
    return None


def _unbalanced(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    """Probabilities add up to one, so plain gradient steps never change the sum of the output layer."""
    plain = peers.training.optimiser == "sgd" and peers.training.epsilon is None
    others_keep_it = peers.spreads["imbalance"].centre < _IMBALANCE / 10
    if plain and others_keep_it and reading.imbalance > _IMBALANCE and reading.size > _TRIFLE / 10:
        return "its update is not one that training gives: it changes the sum of the output layer"
    return None


def _opposed(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    alone = peers.can_spare_one and peers.spreads["heading"].centre > _OPPOSED / 2
    # Without control variates, a site that differs from the rest undoes their steps in earnest.
    matters = peers.training.rule.control_variates and (reading.size > _TRIFLE or conduct.barred_for)
    if reading.heading < _OPPOSED and alone and matters:
        return "its update undoes the model's last steps"
    return None


def first_impression(peers: Peers, reading: Reading, conduct: Conduct) -> Conduct:
    """Notes how a site's first update lies among the others. Later ones say little about its traffic."""
    likeness, (blocks, near), whole = peers.cosine(reading), peers.agreement, length(peers.centre)
    others_agree = len(peers.readings) >= _CROWD and near < 0.26 * whole
    same_traffic = reading.blocks == blocks and likeness > _ALIKE
    apart = peers.distance(reading) > max(peers.settings.dissent_ratio * near, 0.34 * whole)
    short = reading.size < 1.1 * peers.spreads["size"].centre
    peaceful = peers.accumulate and short and reading.benign > peers.spreads["benign"].centre + 0.02
    attacks_only = peers.accumulate and not others_agree and reading.benign < -0.01
    stands_out = others_agree and same_traffic and apart
    return replace(
        conduct, likeness=likeness, stands_out=stands_out, peaceful=peaceful, attacks_only=attacks_only
    )


def _dissenting(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    """A backdoor is learned within a few rounds, and from then on its site looks like any other."""
    if conduct.barred_for == "dissent":
        apart = peers.distance(reading) > 1.15 * peers.agreement[1]
        return "its update is still unlike those of sites with the same traffic" if apart else None
    # A site that merely lacks a family stands out too, but its control variate makes up for that at once.
    second = peers.accumulate and conduct.stands_out and conduct.accepted == 1
    if second and conduct.after(reading).lean - peers.spreads["lean"].centre > 0.075:
        return "its traffic is like the other sites', but it calls more of it benign"
    return None


def _leaning(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    after = conduct.after(reading)
    if conduct.barred_for in ("lean", "dissent"):
        leans = peers.spreads["benign"].above(after.lean, 2)
    elif conduct.barred_for or not peers.accumulate:
        leans = False
    else:
        spread = peers.spreads["lean"]
        share = (after.lean - spread.centre) / peers.settings.lean_limit
        blatant = conduct.accepted >= 3 and share > 1 and spread.above(after.lean, 5.5)
        # Nobody disputes an honest site's benign traffic, so one that has little else is soon content.
        lasting = conduct.peaceful and after.accepted > _SETTLING and share > 0.35
        excused = peers.benign_is_scarce and after.size < 2.5 * peers.spreads["size"].centre
        leans = (blatant or lasting) and after.size > _SETTLED_SIZE and not excused
    return "round after round it pushes the model towards benign, against the other sites" if leans else None


def _drifting(peers: Peers, reading: Reading, conduct: Conduct) -> str | None:
    """Shifting all weights one way silences or saturates units, and does the most harm for its length."""
    spread = peers.spreads["total" if conduct.barred_for else "drift"]
    apart = abs(conduct.after(reading).drift - spread.centre)
    if conduct.barred_for:
        drifts = conduct.barred_for == "drift" and apart > 2 * spread.width
    else:
        drifts = peers.accumulate and apart > max(1.5 * peers.settings.lean_limit, 4 * spread.width)
    return "round after round it shifts all weights the same way" if drifts else None


@dataclass(frozen=True)
class Check:
    """`keeps` is the share of its trust that a site keeps on failing the check."""

    objection: Callable[[Peers, Reading, Conduct], str | None]
    keeps: float


CHECKS: dict[str, Check] = {
    "size": Check(_oversized, 0.5),
    "idle": Check(_idle, 0.1),
    "balance": Check(_unbalanced, 0.1),
    "heading": Check(_opposed, 0.5),
    "dissent": Check(_dissenting, 0.1),
    "lean": Check(_leaning, 0.1),
    "drift": Check(_drifting, 0.1),
}
