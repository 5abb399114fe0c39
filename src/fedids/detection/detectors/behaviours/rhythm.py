"""Whether calls come by the clock, and how much that says. All pairs are judged at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedids.detection import limits, wording
from fedids.detection.groups import Array, Groups
from fedids.detection.ingest.contacts import MINUTE

_LATEST = 400
# Retries make short gaps and sleep makes long ones, so the period may lie at any of these quantiles.
_GUESSES = (0.25, 0.5, 0.75, 0.9)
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


def rhythms_of(groups: Groups, starts: Array, ends: Array, sent: Array) -> dict[int, list[Rhythm]]:
    """For each group of flows, in order of time, that come too evenly to be chance: the rhythms that fit."""
    # Flows that begin within a second are one burst.
    begins = _after_a_pause(groups, starts, 1.0)
    bursts, times = Groups(groups.count(begins)), starts[begins]
    often = np.flatnonzero(bursts.sizes >= limits.BEACON_CALLS)
    latest = np.minimum(bursts.sizes[often], _LATEST) - 1
    rows, gapped = Groups.ranges(bursts.ends[often] - latest, latest)
    gaps = gapped.sorted(times.take(rows) - times.take(rows - 1))
    which, low, high = _on_time(gapped, gaps)
    group, period = often[which], gaps[(low + high) // 2]
    calls = (high - low + 1) * bursts.sizes[group] // (latest[which] + 1)
    lasts = calls * period >= limits.BEACON_SPAN
    group, period, calls, low, high = (figure[lasts] for figure in (group, period, calls, low, high))

    rows, own = groups.take(group)
    starts, (on_time, timed) = starts.take(rows), Groups.ranges(low, high - low)
    timer = _is_timer(timed, gaps.take(on_time), period, own.middle(ends.take(rows) - starts))
    size = _same_size(own, starts, np.nan_to_num(sent.take(rows)), period)
    found = defaultdict(list)
    for number, *figures in zip(*(a.tolist() for a in (group, period, calls, timer, size)), strict=True):
        found[number].append(Rhythm(figures[0], figures[1], figures[2], figures[3] or None))
    return dict(found)


def most_telling(rhythms: Sequence[Rhythm], unusual_port: bool) -> Rhythm:
    # Retries by the clock are part of a slower rhythm, where there is one.
    longest = max(rhythm.span for rhythm in rhythms)
    slow = (rhythm for rhythm in rhythms if 10 * rhythm.span >= longest)
    return max(slow, key=lambda rhythm: (rhythm.strength(unusual_port), rhythm.span))


def _after_a_pause(groups: Groups, starts: Array, seconds: float | Array) -> Array:
    begins = np.diff(starts, prepend=-np.inf) >= seconds
    begins[groups.starts] = True
    return begins


def _on_time(groups: Groups, gaps: Array) -> Array:
    """For each period that fits a group's sorted gaps: the group, and the bounds of its gaps on time."""
    padded, found = np.append(gaps, 0), list[Array]()
    for quantile in _GUESSES:
        guess = gaps.take(groups.starts + (quantile * groups.sizes).astype(int))
        low, high = near = groups.search(gaps, np.stack([guess / 1.9, guess * 1.9]))
        mean = np.add.reduceat(padded, near.T.ravel())[::2] / (high - low)
        centre = (mean + gaps.take((low + high) // 2)) / 2
        retries, low, high = groups.search(gaps, _EDGES[:, np.newaxis] * centre)
        fits = _beyond_chance(high - low, groups.ends - retries)
        for _, lower, higher, fitted in found:
            fits &= (fitted == 0) | (lower != low) | (higher != high)
        found.append(np.stack([np.arange(len(groups)), low, high, fits]))
    every = np.hstack(found)
    return every[:3, every[3] > 0]


def _beyond_chance(on_time: Array, gaps: Array) -> Array:
    chance = limits.ON_TIME_BY_CHANCE
    least = np.maximum(
        chance + limits.STANDARD_ERRORS * (chance * (1 - chance) / gaps) ** 0.5, limits.LEAST_ON_TIME
    )
    return np.asarray((on_time >= limits.BEACON_CALLS - 1) & (on_time >= least * gaps))


def _is_timer(groups: Groups, gaps: Array, period: Array, lasting: Array) -> Array:
    """A timer may start again when the call begins, or when it ends."""
    slack = np.maximum(0.02 * period, np.minimum(1.5, 0.08 * period))
    waits = np.stack([period, np.where(lasting < period / 4, period - lasting, period)])
    chosen = [*_ROUND, *(MINUTE * np.maximum(np.round(waits / MINUTE), 1))]
    nearest = np.min([np.abs(one - waits) for one in chosen], axis=(0, 1))
    kept = groups.count(np.abs(gaps - groups.spread(period)) <= groups.spread(slack))
    return np.asarray((nearest <= slack) & (2 * kept >= groups.sizes))


def _same_size(groups: Groups, starts: Array, sent: Array, period: Array) -> Array:
    """By flow, or else by call, so that a call of two connections has one size. Zero is none."""
    begins = _after_a_pause(groups, starts, groups.spread(period / 3))
    by_call = _shared_size(Groups(groups.count(begins)), np.add.reduceat(sent, np.flatnonzero(begins)))
    by_flow = _shared_size(groups, sent)
    return np.where(by_flow > 0, by_flow, by_call)


def _shared_size(groups: Groups, sizes: Array) -> Array:
    middle = groups.middle(sizes)
    return np.where(of_one_size(groups, sizes, middle), middle, 0)


def of_one_size(groups: Groups, sizes: Array, middle: Array) -> Array:
    """For each group, whether nearly all its sizes lie near its `middle` one."""
    near = np.abs(sizes - groups.spread(middle)) <= groups.spread(limits.SAME_SIZE * middle)
    return np.asarray(groups.count(near) >= limits.SAME_SHARE * groups.sizes)
