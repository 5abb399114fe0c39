"""Whether calls come by the clock, and how much that says."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection import limits, wording
from fedids.detection.contacts import MINUTE

_LATEST = 400
_ROUND = np.array([1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90])


@dataclass(frozen=True)
class Rhythm:
    period: float
    calls: int
    """Retries and parallel connections count as one call."""
    timer: bool
    """The period is one that people choose, such as a whole number of minutes, and it is kept exactly."""
    size: float | None
    """The bytes that a call sends, if nearly all send the same."""

    @classmethod
    def of(cls, flows: pl.DataFrame, unusual_port: bool) -> Self | None:
        """The most telling rhythm of flows that are in order, if they come too evenly to be chance."""
        starts = flows["start"].to_numpy()
        # Flows that begin within a second are one burst.
        bursts = np.flatnonzero(np.diff(starts, prepend=-np.inf) >= 1)
        gaps = np.sort(np.diff(starts[bursts[-_LATEST:]]))
        if len(bursts) < limits.BEACON_CALLS:
            return None
        found = []
        # Retries make short gaps and sleep makes long ones, so the period may lie at any of these quantiles.
        for guess in gaps[(np.array([0.25, 0.5, 0.75, 0.9]) * len(gaps)).astype(int)]:
            low, high = gaps.searchsorted([guess / 1.9, guess * 1.9])
            centre = float(gaps[low:high].mean() + gaps[(low + high) // 2]) / 2
            retries, low, high = gaps.searchsorted(
                centre * np.array([1 / 3, 1 - limits.JITTER, 1 + limits.JITTER])
            )
            if _beyond_chance(high - low, len(gaps) - retries):
                period, calls = (
                    float(gaps[(low + high) // 2]),
                    int(high - low + 1) * len(bursts) // (len(gaps) + 1),
                )
                if calls * period >= limits.BEACON_SPAN:
                    lasting = float(np.median(flows["end"].to_numpy() - starts))
                    timer = _is_timer(gaps[low:high], period, lasting)
                    found.append(cls(period, calls, timer, _same_size(flows, period)))
        # Retries by the clock are part of a slower rhythm, where there is one.
        longest = max((rhythm.span for rhythm in found), default=0)
        found = [rhythm for rhythm in found if 10 * rhythm.span >= longest]
        return max(found, key=lambda rhythm: (rhythm.strength(unusual_port), rhythm.span), default=None)

    @property
    def span(self) -> float:
        return self.calls * self.period

    def strength(self, unusual_port: bool) -> float:
        """Most software that calls by the clock is harmless, so several signs must come together."""
        persistent = self.calls >= limits.PERSISTENT_CALLS or self.span >= limits.PERSISTENT_SPAN
        many, same = self.calls >= limits.MANY_CALLS, self.size is not None
        signs = (
            (0.25, True),
            (0.25, same),
            (0.75 if persistent else 0.25, unusual_port),
            (0.5, persistent and same and not self.timer),
            (0.25, many),
            (0.25, many and same and self.period <= limits.FAST_PERIOD),
        )
        return sum(weight for weight, seen in signs if seen)

    def in_words(self, flows: int) -> str:
        part = f"{self.calls:,} of them " if flows > 1.5 * self.calls else ""
        size = f", all about {wording.size(self.size)}" if self.size else ""
        return f"{part}every {wording.span(self.period)}{size}"

    @property
    def numbers(self) -> dict[str, float]:
        return {"period_seconds": round(self.period, 1), **({"bytes": self.size} if self.size else {})}


def _beyond_chance(on_time: int, gaps: int) -> bool:
    chance = limits.ON_TIME_BY_CHANCE
    least = chance + limits.STANDARD_ERRORS * (chance * (1 - chance) / gaps) ** 0.5
    return bool(on_time >= limits.BEACON_CALLS - 1 and on_time / gaps >= max(least, limits.LEAST_ON_TIME))


def _is_timer(gaps: NDArray[np.float64], period: float, lasting: float) -> bool:
    """A timer may start again when the call begins, or when it ends."""
    slack = max(0.02 * period, min(1.5, 0.08 * period))
    waits = (period, period - lasting) if lasting < period / 4 else (period,)
    chosen = np.append(_ROUND, [MINUTE * max(round(wait / MINUTE), 1) for wait in waits])
    nearest = min(np.abs(chosen - wait).min() for wait in waits)
    return bool(nearest <= slack and np.mean(np.abs(gaps - period) <= slack) >= 0.5)


def _same_size(flows: pl.DataFrame, period: float) -> float | None:
    """By call, so that a call of two connections has one size."""
    starts, sent = flows["start"].to_numpy(), flows["sent"].fill_null(0).to_numpy()
    sizes = np.add.reduceat(sent, np.flatnonzero(np.diff(starts, prepend=-np.inf) >= period / 3))
    for values in (sent, sizes):
        middle = float(np.sort(values)[len(values) // 2])
        if middle and np.mean(np.abs(values - middle) <= limits.SAME_SIZE * middle) >= 0.7:
            return middle
    return None
