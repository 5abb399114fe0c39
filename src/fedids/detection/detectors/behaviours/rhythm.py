"""Whether calls come by the clock, and how much that says."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection import limits, wording
from fedids.detection.contacts import MINUTE

_LATEST = 400
_ROUND = (1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90)
# As shares of the period: below the first a gap is a retry, and between the others it is on time.
_EDGES = np.array([1 / 3, 1 - limits.JITTER, 1 + limits.JITTER])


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
        periods = {}
        # Retries make short gaps and sleep makes long ones, so the period may lie at any of these quantiles.
        for guess in gaps[(np.array([0.25, 0.5, 0.75, 0.9]) * len(gaps)).astype(int)]:
            low, high = gaps.searchsorted([guess / 1.9, guess * 1.9])
            centre = float(gaps[low:high].sum() / (high - low) + gaps[(low + high) // 2]) / 2
            retries, low, high = gaps.searchsorted(centre * _EDGES).tolist()
            if _beyond_chance(high - low, len(gaps) - retries):
                periods[low, high] = float(gaps[(low + high) // 2])
        lasting = np.sort(flows["end"].to_numpy() - starts)[len(starts) // 2]
        sent, found = np.nan_to_num(flows["sent"].to_numpy()), []
        for (low, high), period in periods.items():
            calls = (high - low + 1) * len(bursts) // (len(gaps) + 1)
            if calls * period >= limits.BEACON_SPAN:
                timer = _is_timer(gaps[low:high], period, lasting)
                found.append(cls(period, calls, timer, _same_size(starts, sent, period)))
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
        persistent &= self.span >= limits.A_WHILE
        many, same = self.calls >= limits.MANY_CALLS, self.size is not None
        signs = (
            (0.25, True),
            (0.25, same),
            (0.75 if persistent else 0.25, unusual_port),
            (0.5, persistent and same and not self.timer),
            (0.25, many),
            (0.25, persistent and many and same and self.period <= limits.FAST_PERIOD),
        )
        return sum(weight for weight, seen in signs if seen)

    def in_words(self, flows: int) -> str:
        part = f"{self.calls:,} of them " if flows > 1.5 * self.calls else ""
        size = f", all about {wording.size(self.size)}" if self.size else ""
        return f"{part}every {wording.span(self.period)}{size}"

    @property
    def numbers(self) -> dict[str, float]:
        return {"period_seconds": round(self.period, 1), **({"bytes": self.size} if self.size else {})}


def may_have_rhythm(calls: pl.DataFrame, key: str) -> pl.DataFrame:
    """The calls, which are in order, less the groups that no period fits. All groups are tried at once."""
    gap = pl.col("start").diff().over(key)
    gaps = calls.select(key, "start").filter((gap >= 1).fill_null(True)).select(key, gap=gap).drop_nulls()
    gaps = gaps.filter(pl.int_range(pl.len(), 0, -1).over(key) < _LATEST).sort(key, "gap")
    # Groups lie far apart on one axis of logarithms, so one search serves them all.
    group, seconds = gaps[key].rle_id().to_numpy() * 64.0, gaps["gap"].to_numpy()
    axis, band = group + np.log(seconds), (1 + limits.JITTER) / (1 - limits.JITTER)
    on_time = axis.searchsorted(axis + np.log(band)) - np.arange(len(axis))
    counted = axis.searchsorted(group + 32) - axis.searchsorted(axis - np.log(3 * (1 - limits.JITTER)))
    fits = _beyond_chance(on_time, counted)
    return calls.join(gaps.filter(fits).select(key).unique(), key, "semi", maintain_order="left")


def _beyond_chance(on_time: Any, gaps: Any) -> Any:
    """For numbers or arrays of them."""
    chance = limits.ON_TIME_BY_CHANCE
    least = np.maximum(
        chance + limits.STANDARD_ERRORS * (chance * (1 - chance) / gaps) ** 0.5, limits.LEAST_ON_TIME
    )
    return (on_time >= limits.BEACON_CALLS - 1) & (on_time >= least * gaps)


def _is_timer(gaps: NDArray[np.float64], period: float, lasting: float) -> bool:
    """A timer may start again when the call begins, or when it ends."""
    slack = max(0.02 * period, min(1.5, 0.08 * period))
    waits = (period, period - lasting) if lasting < period / 4 else (period,)
    chosen = [*_ROUND, *(MINUTE * max(round(wait / MINUTE), 1) for wait in waits)]
    nearest = min(abs(one - wait) for one in chosen for wait in waits)
    return bool(nearest <= slack and 2 * np.count_nonzero(np.abs(gaps - period) <= slack) >= len(gaps))


def _same_size(starts: NDArray[np.float64], sent: NDArray[np.float32], period: float) -> float | None:
    """By flow, or else by call, so that a call of two connections has one size."""
    calls = np.flatnonzero(np.diff(starts, prepend=-np.inf) >= period / 3)
    for sizes in (sent, np.add.reduceat(sent, calls)):
        middle = float(np.sort(sizes)[len(sizes) // 2])
        if middle and np.count_nonzero(
            np.abs(sizes - middle) <= limits.SAME_SIZE * middle
        ) >= limits.SAME_SHARE * len(sizes):
            return middle
    return None
