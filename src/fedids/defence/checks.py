"""The checks on one update. Each gives its objection in words, or None. docs/defence.md explains them.

Honest sites differ a great deal: one that alone sees an attack family sends the largest update, round after
round. So no check objects to a site merely for being unlike the others.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low

from fedids.defence.reputation import Reputation
from fedids.defence.statistics import SketchStatistics
from fedids.defence.thresholds import Screening
from fedids.learning.settings import Training
from fedids.secagg.sketches import norm_of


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
    """The round's updates from sites in good standing, and every such site's reputation with them counted."""

    limits: Screening
    training: Training
    corrected: bool  # whether the algorithm corrects drift, which keeps honest biases bounded
    round: int
    updates: Mapping[str, SketchStatistics]
    reputations: Mapping[str, Reputation]

    @cached_property
    def spreads(self) -> dict[str, Spread]:
        updates, reputations = self.updates.values(), self.reputations.values()
        this_round = ("norm", "benign", "total", "imbalance", "momentum_cosine")
        return {name: Spread.of([getattr(u, name) for u in updates]) for name in this_round} | {
            name: Spread.of([getattr(r, name) for r in reputations]) for name in ("bias", "drift")
        }

    @property
    def can_spare_one(self) -> bool:
        return len(self.updates) >= self.limits.fewest_to_exclude

    @property
    def accumulate(self) -> bool:
        """Whether honest biases stay bounded, and enough are known to compare."""
        return self.corrected and len(self.reputations) >= self.limits.fewest_to_compare

    @cached_property
    def running_norm(self) -> float:
        return median_low(past.norm for past in self.reputations.values())

    @cached_property
    def benign_is_scarce(self) -> bool:
        """Whether more sites lack benign traffic than can be attackers. The rest must then push its way."""
        lacking = sum(past.attacks_only for past in self.reputations.values())
        return self.limits.attacker_one_in * lacking > len(self.reputations)

    @cached_property
    def centre(self) -> list[float]:
        return [median_low(row) for row in zip(*(u.rows for u in self.updates.values()), strict=True)]

    def distance(self, update: SketchStatistics) -> float:
        return norm_of([value - middle for value, middle in zip(update.rows, self.centre, strict=True)])

    def cosine(self, update: SketchStatistics) -> float:
        product = math.fsum(value * middle for value, middle in zip(update.rows, self.centre, strict=True))
        return 2 * product / len(self.centre) / (norm_of(update.rows) * norm_of(self.centre) or math.inf)

    @cached_property
    def agreement(self) -> tuple[tuple[int, ...], float]:
        """The blocks that most sites hold, and how far from the centre as many lie as are assumed honest."""
        distances = sorted(self.distance(update) for update in self.updates.values())
        honest = (self.limits.attacker_one_in - 1) * len(distances) // self.limits.attacker_one_in
        return median_low(u.blocks for u in self.updates.values()), distances[honest]


def _norm(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    limits, ratio, usual = peers.limits, peers.limits.norm_ratio, peers.spreads["norm"].centre
    if past.barred_for == "norm":
        # A site with a family of its own is never of the usual size, so a sharp drop also counts.
        limit = max(limits.barred_share * ratio * usual, min(past.norm / ratio, limits.largest_norm))
    elif past.accepted and peers.can_spare_one:
        # A site has more to correct for each round that it has missed.
        own = past.norm * max(1, peers.round - past.seen)
        # An update that passes raises `own` for the next, so a site that turns must be caught at its first.
        backwards = update.momentum_cosine < 0
        of_usual, of_own = (limits.reversed_usual_share, limits.reversed_own_share) if backwards else (1, 1)
        limit = max(
            of_usual * ratio * usual, min(of_own * ratio * own, limits.largest_norm), limits.negligible_norm
        )
    else:
        share = limits.reversed_usual_share if peers.cosine(update) < limits.reversed_cosine else 1
        limit = max(share * ratio * usual, limits.largest_norm)
    if usual and update.norm > limit:
        return f"its update is {update.norm / usual:.1f} times the usual size"
    return None


def _free_riding(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    others_learn = peers.spreads["norm"].centre > peers.limits.negligible_norm
    if not update.norm and past.first_cosine is None and others_learn:
        return "its update is empty"
    if past.barred_for == "free-riding" and update.momentum_cosine > -peers.limits.opposed_cosine:
        return "its update is a copy of the model's last steps"
    return None


def _balance(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    """Probabilities add up to one, so plain gradient steps never change the sum of the output layer."""
    limits, plain = peers.limits, peers.training.optimiser == "sgd" and peers.training.epsilon is None
    others_keep_it = peers.spreads["imbalance"].centre < limits.imbalance_limit / limits.balance_margin
    measurable = update.norm > limits.negligible_norm / limits.balance_margin
    if plain and others_keep_it and measurable and update.imbalance > limits.imbalance_limit:
        return "its update is not one that training gives: it changes the sum of the output layer"
    return None


def _momentum(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    opposed = peers.limits.opposed_cosine
    alone = peers.can_spare_one and peers.spreads["momentum_cosine"].centre > opposed / 2
    # Without control variates, a site that differs from the rest undoes their steps in earnest.
    matters = peers.corrected and (update.norm > peers.limits.negligible_norm or past.barred_for)
    if update.momentum_cosine < opposed and alone and matters:
        return "its update undoes the model's last steps"
    return None


def with_first_update(peers: Peers, update: SketchStatistics, past: Reputation) -> Reputation:
    """Notes how a site's first update lies among the others. Later ones say little about its traffic."""
    limits, cosine, (blocks, near), whole = (
        peers.limits,
        peers.cosine(update),
        peers.agreement,
        norm_of(peers.centre),
    )
    others_agree = len(peers.updates) >= limits.fewest_to_compare and near < limits.agreement_radius * whole
    same_traffic = update.blocks == blocks and cosine > limits.alike_cosine
    apart = peers.distance(update) > max(limits.outlier_ratio * near, limits.outlier_radius * whole)
    short = update.norm < limits.few_attacks_norm_ratio * peers.spreads["norm"].centre
    biased = update.benign > peers.spreads["benign"].centre + limits.few_attacks_bias
    return replace(
        past,
        first_cosine=cosine,
        outlier=others_agree and same_traffic and apart,
        few_attacks=peers.accumulate and short and biased,
        attacks_only=peers.accumulate and not others_agree and update.benign < limits.attacks_only_bias,
    )


def _outlier(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    """A backdoor is learned within a few rounds, and from then on its site looks like any other."""
    limits = peers.limits
    if past.barred_for == "outlier":
        apart = peers.distance(update) > limits.barred_outlier_ratio * peers.agreement[1]
        return "its update is still unlike those of sites with the same traffic" if apart else None
    # A site that merely lacks a family stands out too, but its control variate makes up for that at once.
    second = peers.accumulate and past.outlier and past.accepted == 1
    if second and past.after(update, limits).bias - peers.spreads["bias"].centre > limits.outlier_bias:
        return "its traffic is like the other sites', but it calls more of it benign"
    return None


def _benign_bias(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    limits, after = peers.limits, past.after(update, peers.limits)
    if past.barred_for in ("benign-bias", "outlier"):
        biased = peers.spreads["benign"].above(after.bias, limits.barred_spreads)
    elif past.barred_for or not peers.accumulate:
        biased = False
    else:
        spread = peers.spreads["bias"]
        share = (after.bias - spread.centre) / limits.bias_limit
        blatant = (
            past.accepted >= limits.bias_updates
            and share > 1
            and spread.above(after.bias, limits.bias_spreads)
        )
        # Nobody disputes an honest site's benign traffic, so one that has little else settles when the others
        # do. In a slow training none has settled yet, and a long update says nothing.
        late = (
            after.accepted > limits.settling_updates
            and after.norm > limits.lasting_norm_ratio * peers.running_norm
        )
        lasting = past.few_attacks and late and share > limits.lasting_bias_share
        excused = (
            peers.benign_is_scarce and after.norm < limits.scarce_norm_ratio * peers.spreads["norm"].centre
        )
        biased = (blatant or lasting) and after.norm > limits.settled_norm and not excused
    return "round after round it pushes the model towards benign, against the other sites" if biased else None


def _drift(peers: Peers, update: SketchStatistics, past: Reputation) -> str | None:
    """Shifting all weights one way silences or saturates units, and does the most harm for its norm."""
    limits, spread = peers.limits, peers.spreads["total" if past.barred_for else "drift"]
    apart = abs(past.after(update, limits).drift - spread.centre)
    if past.barred_for:
        drifts = past.barred_for == "drift" and apart > limits.barred_spreads * spread.width
    else:
        limit = max(limits.drift_ratio * limits.bias_limit, limits.drift_spreads * spread.width)
        drifts = peers.accumulate and apart > limit
    return "round after round it shifts all weights the same way" if drifts else None


@dataclass(frozen=True)
class Check:
    objection: Callable[[Peers, SketchStatistics, Reputation], str | None]
    severe: bool = True


CHECKS: dict[str, Check] = {
    "norm": Check(_norm, severe=False),
    "free-riding": Check(_free_riding),
    "balance": Check(_balance),
    "momentum": Check(_momentum, severe=False),
    "outlier": Check(_outlier),
    "benign-bias": Check(_benign_bias),
    "drift": Check(_drift),
}
