"""What the sketch defence remembers of a site."""

from dataclasses import dataclass, replace

from fedids.defence.statistics import SketchStatistics
from fedids.defence.thresholds import Screening


@dataclass(frozen=True)
class Reputation:
    trust: float = 1.0
    barred_for: str = ""  # the name of a check
    bars: int = 0
    seen: int = 0  # the last round in which it was screened
    first_cosine: float | None = None  # of its first update, to that round's centre
    outlier: bool = False  # whether that update lay apart from many that nearly coincide
    few_attacks: bool = False  # whether it suggested few attacks, by a bias to benign and a short norm
    attacks_only: bool = False  # whether it suggested almost only attacks, among sites that differ
    # The rest covers the updates accepted since the site's control variate was last zero.
    accepted: int = 0
    norm: float = 0.0  # a running mean; while the site is barred, of the updates that fail
    bias: float = 0.0  # the sum of the updates' `benign`; while the site is barred, their running mean
    drift: float = 0.0  # the same of `total`

    def afresh(self) -> "Reputation":
        return replace(self, accepted=0, norm=0.0, bias=0.0, drift=0.0)

    def failing(self, update: SketchStatistics, limits: Screening) -> "Reputation":
        """A barred site's reputation with one more objection to it."""
        norm = (self.norm + update.norm) / 2 if self.norm else update.norm
        return replace(self.after(update, limits), norm=norm)

    def after(self, update: SketchStatistics, limits: Screening) -> "Reputation":
        """The reputation with this update counted."""
        if self.barred_for:
            bias = _running(self.bias, update.benign, limits.bias_memory)
            return replace(self, bias=bias, drift=_running(self.drift, update.total, limits.bias_memory))
        # One short update says little of the next, so the mean starts high.
        first = max(update.norm, limits.settled_norm)
        norm = _running(self.norm, update.norm, limits.norm_memory) if self.accepted else first
        bias, drift = self.bias + update.benign, self.drift + update.total
        return replace(self, accepted=self.accepted + 1, norm=norm, bias=bias, drift=drift)


def _running(mean: float, value: float, memory: int) -> float:
    return (memory * mean + value) / (memory + 1)
