"""Measuring whether the calls in a ring are regular, and scoring the result.

Beacons, DNS beacons and rotations share this. `measure` finds the period, `current_parts` turns it into the
parts of a score, and `report` marks the event.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined, subroutine
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.peers import signs
from fedids.detection.state import marks, parts, roles
from fedids.detection.state.conversations import EARLY_CALLS, RING_CALLS, STEPS, TICKS
from fedids.detection.state.tables.windows import Windows

# These are a ring's figures. SIZE is what a call sends, if nearly all send the same. TIMER says that the
# period is one that people choose, such as whole minutes, and is kept exactly. The shares are those of the
# calls and of the flows that are on time.
PERIOD, SIZE, TIMER, CALL_SHARE, FLOW_SHARE, SERVERS = range(6)
# These are the rows of the scratch array, which stands in for allocating memory.
_TIMES, _SIZES, _GAPS, _SORTED, _FITS = range(5)
SCRATCH = (5, 256)

# Retries make short gaps and sleep makes long ones, so the period may lie at any of these quantiles.
_GUESSES = (0.25, 0.5, 0.75, 0.9)
_ROUND = (1.0, 2.0, 3.0, 5.0, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0)
# An argument `about` says what is known of a ring's peer. It is an event's signs, and one bit above them.
ORDINARY, _UNUSUAL_PORT = 0, 1 << 32
# Among random gaps, the share that is on time is this many times the allowed jitter.
_BY_CHANCE = 1.2
_SHORTEST_LOOSE = 5.0
_FIT = 4  # each period that fits has this many figures, which are the first of a ring's


def in_words(facts: Facts) -> str:
    on_time, size = max(round(facts.figures[FLOW_SHARE] * facts.judged_flows), 1), facts.figures[SIZE]
    part = f"{on_time:,} of them " if facts.flows > 1.5 * on_time else ""
    text = f"{part}every {wording.span(facts.figures[PERIOD])}"
    return f"{text}, all about {wording.size(size)}" if size else text


def numbers(facts: Facts) -> dict[str, float]:
    size = facts.figures[SIZE]
    return {"period_seconds": round(facts.figures[PERIOD], 1), **({"bytes": round(size)} if size else {})}


@inlined
def is_same_size(thresholds: Record, code: float, usual_code: float) -> bool:
    return bool(thresholds.smaller_size <= (code - usual_code) / STEPS <= thresholds.larger_size)


@inlined
def is_unusual(thresholds: Record, event: Record, seconds: float) -> bool:
    """Tell whether the port is unusual for this host. A file sharer uses any port, but no peer for long."""
    return bool(event.flags & ports.UNUSUAL) and not _is_passing(thresholds, event, seconds)


@inlined
def _is_passing(thresholds: Record, event: Record, seconds: float) -> bool:
    return bool(event.roles & roles.PEER_TO_PEER and seconds < thresholds.persistent_span)


@inlined
def about_peer(thresholds: Record, event: Record, seconds: float) -> int:
    """Return the event's signs that bear on a score, with a bit for an unusual port."""
    about = np.int64(event.signs)
    if about & (signs.VENDOR | signs.WELL_KNOWN):
        about &= signs.NAMED
    elif _is_passing(thresholds, event, seconds):
        about &= ~signs.NEVER_LOOKED_UP
    return int(about | _UNUSUAL_PORT * is_unusual(thresholds, event, seconds))


@inlined
def peer_parts(about: int) -> int:
    """Return the parts of a score that come from the peer alone. Only a doubtful or nameless peer has any."""
    if not about & signs.UNFAMILIAR and about & signs.NAMED:
        return 0
    return int(
        parts.FALSE_NAME * (about & signs.FALSE_NAME != 0)
        | parts.NEVER_LOOKED_UP * (about & signs.NEVER_LOOKED_UP != 0)
        | parts.NO_SERVER_NAME * (about & signs.BARE != 0)
        | parts.SELF_SIGNED * (about & signs.SELF_SIGNED != 0)
        | parts.RARE_CLIENT * (about & signs.RARE_CLIENT != 0)
        | parts.PROGRAM * (about & signs.PROGRAM != 0)
        | parts.CHAIN * (about & signs.CHAINED != 0)
    )


@inlined
def _parts_of(thresholds: Record, period: float, size: float, timer: float, calls: float, about: int) -> int:
    """Return the parts of a rhythm's score. Most regular traffic is harmless, so each part weighs little."""
    span, least = calls * period, EARLY_CALLS if about & signs.NEVER_LOOKED_UP else thresholds.beacon_calls
    if calls < least - 0.5 or span < thresholds.beacon_span:
        return 0
    lasting = calls >= thresholds.persistent_calls or span >= thresholds.persistent_span
    persistent, same = lasting and span >= thresholds.a_while, size > 0
    many = min(calls, limits.CALLS_LAST / period) >= thresholds.many_calls
    fast = period <= thresholds.fast_period
    found = peer_parts(about)
    if about & signs.UNKNOWN and (found or calls >= thresholds.unknown_name_calls):
        found |= parts.UNKNOWN_NAME
    if found & (parts.UNKNOWN_NAME | parts.FALSE_NAME | parts.NEVER_LOOKED_UP):
        found |= parts.PERSISTENT * persistent
    elif persistent:  # where nothing is known against the peer, the timing has to stand in for that
        found |= parts.NO_TIMER * (same and not timer) | parts.FAST * (
            many and same and fast and not (timer and about & signs.NAMED)
        )
        if (
            many
            and fast
            and not (same or timer or about & signs.NAMED)
            and span >= thresholds.relentless_span
        ):
            found |= parts.RELENTLESS
    if about & _UNUSUAL_PORT:
        found |= parts.UNUSUAL_PORT | parts.PERSISTENT_PORT * persistent
    return int(found | parts.REGULAR | parts.SAME_SIZE * same | parts.MANY_CALLS * many)


@inlined
def current_parts(thresholds: Record, ring: Record, about: int) -> int:
    """Return the parts of the ring's score, by the rhythm that was last measured and the calls so far."""
    figures = ring.figures
    calls = np.floor(figures[CALL_SHARE] * (ring.calls - ring.calls_before) + 0.01)
    return _parts_of(thresholds, figures[PERIOD], figures[SIZE], figures[TIMER], calls, about)


@subroutine
def burst_parts(thresholds: Record, ring: Record, about: int, scratch: Any) -> int:
    """Return the parts of a burst's score, or zero if the ring shows none.

    A burst comes from an operator at the keyboard, or from a beacon that does not sleep yet.
    """
    calls = int(thresholds.burst_calls)
    span = (
        ring.entries[(ring.calls - 1) % RING_CALLS, 0] - ring.entries[(ring.calls - calls) % RING_CALLS, 0]
    ) / TICKS
    if ring.calls < calls or not 0 < span <= thresholds.burst_span:
        return 0
    # A person who browses makes calls as quickly, but of all sizes and at any time.
    size = _same_size(thresholds, _copy_calls(ring, scratch), 0.0, scratch)
    regular = ring.figures[CALL_SHARE] > 0
    regular &= ring.figures[PERIOD] >= 2  # quicker flows are cut into calls by the clock
    if not (size or regular):
        return 0
    if not regular:
        ring.figures[PERIOD], ring.figures[SIZE], ring.figures[FLOW_SHARE] = span / (calls - 1), size, 1
        ring.since = ring.since or ring.base + scratch[_TIMES, 0]
    found = peer_parts(about) | parts.UNKNOWN_NAME * (about & signs.UNKNOWN != 0)
    found |= parts.UNUSUAL_PORT * (about & _UNUSUAL_PORT != 0)
    return int(found | parts.BURST | parts.SAME_SIZE * (size > 0) | parts.REGULAR * regular)


@inlined
def note_duration(ring: Record, event: Record) -> None:
    """Follow the median of the calls' durations, in small steps."""
    seconds = event.end - event.start
    if ring.lasting == 0:
        ring.lasting = seconds
    else:
        ring.lasting = min(max(seconds, ring.lasting * 0.8), ring.lasting * 1.25 + 0.1)


@inlined
def report(windows: Windows, kind: marks.Kind, ring: Record, event: Record, found: int) -> bool:
    """Mark the event if the parts that were `found` make a finding, or the ring had one within a day."""
    strength = parts.score(windows.thresholds, found)
    going_on = ring.until >= event.end and ring.strength > 0
    if ring.covered and ring.resumed == 0:
        ring.resumed = event.start
    if strength >= limits.LEAST_STRENGTH:
        ring.strength, ring.parts, ring.until = strength, found, max(ring.until, event.end + DAY)
    elif not going_on:
        ring.claimed += marks.is_claimed(event, kind.family)
        return False
    elif event.flags & events.NEW_CALL:  # this call is not on time
        ring.figures[FLOW_SHARE] *= 1 - 1 / max(ring.flows - ring.flows_before, 2)
    mark = marks.mark(windows, kind, ring.finding or ring.key, event, ring.strength, ring.figures)
    mark.parts = ring.parts
    if not going_on:
        mark.flows = max(ring.flows - max(ring.flows_before, ring.covered), 1)
        mark.first = min(max(ring.since, ring.resumed), event.start)
        mark.fresh += max(mark.flows - 1 - ring.claimed, 0)
    mark.since, ring.covered, ring.claimed, ring.resumed = ring.since, ring.flows, 0, 0.0
    return True


@subroutine
def _copy_calls(ring: Record, scratch: Any) -> int:
    """Put the ring's calls into the scratch array in order of time, and return their number."""
    times, sizes, count = scratch[_TIMES], scratch[_SIZES], min(ring.calls, RING_CALLS)
    for copied in range(count):
        call = (ring.calls - count + copied) % RING_CALLS
        time, place = ring.entries[call, 0] / TICKS, copied
        while place > 0 and times[place - 1] > time:
            times[place], sizes[place] = times[place - 1], sizes[place - 1]
            place -= 1
        times[place], sizes[place] = time, ring.entries[call, 1] >> 16
    return int(count)


@subroutine
def measure(thresholds: Record, ring: Record, about: int, loosely: bool, scratch: Any) -> bool:
    """Look for a rhythm in the ring, and return whether there is one.

    This sets the ring's figures, and when it is next `due`. With `loosely`, steady gaps count without a
    period.
    """
    count = _copy_calls(ring, scratch)
    continues = ring.fitted > 0 and ring.calls - ring.fitted <= RING_CALLS
    errors = thresholds.standard_errors + thresholds.errors_a_call * max(
        ring.calls - thresholds.beacon_calls - 2, 0
    )
    errors = min(errors, thresholds.most_standard_errors)
    if continues and ring.figures[CALL_SHARE] > 0:
        errors = min(errors, ring.errors)
    ring.errors = errors
    fits, missing = _find_periods(thresholds, count, ring.lasting, errors, scratch)
    if loosely and not fits:
        fits = _find_loose_rhythm(thresholds, count, about, scratch)
    if not fits:
        # One more call adds at most one that is on time, and raises the number needed by half of one.
        ring.due = ring.calls + max(int(2 * missing) - 1, 1 + _skipped(ring, RING_CALLS // 2))
        ring.figures[CALL_SHARE] = 0
        return False
    if not continues:
        ring.calls_before, ring.since = ring.calls - count, ring.base + scratch[_TIMES, 0]
        ring.flows_before = np.int64(ring.flows) * ring.calls_before // ring.calls
    calls = ring.calls - ring.calls_before
    best = _best_fit(thresholds, fits, calls, about, scratch)
    for figure in range(_FIT):
        ring.figures[figure] = scratch[_FITS, best + figure]
    ring.figures[FLOW_SHARE] = ring.figures[CALL_SHARE] * calls / max(ring.flows - ring.flows_before, 1)
    ring.fitted, ring.due = ring.calls, ring.calls + 1 + _skipped(ring, RING_CALLS // 4)
    return True


@inlined
def _skipped(ring: Record, most: int) -> int:
    """Return how many calls may pass unmeasured. One more call says little about a long conversation."""
    return int(min(ring.calls // RING_CALLS * 4, most))


@subroutine
def _best_fit(thresholds: Record, fits: int, calls: int, about: int, scratch: Any) -> int:
    """Return where the best fit's figures begin in the scratch array.

    Regular retries are taken for a part of a slower rhythm, if there is one.
    """
    found, longest = scratch[_FITS], 0.0
    for at in range(0, fits * _FIT, _FIT):
        longest = max(longest, found[at + CALL_SHARE] * found[at + PERIOD])
    best, best_strength, best_span = 0, -1.0, 0.0
    for at in range(0, fits * _FIT, _FIT):
        on_time = np.floor(found[at + CALL_SHARE] * calls + 0.01)
        span = found[at + CALL_SHARE] * found[at + PERIOD]
        strength = parts.score(
            thresholds,
            _parts_of(thresholds, found[at + PERIOD], found[at + SIZE], found[at + TIMER], on_time, about),
        )
        if 10 * span >= longest and (
            strength > best_strength or (strength == best_strength and span > best_span)
        ):
            best, best_strength, best_span = at, strength, span
    return best


@subroutine
def _find_periods(
    thresholds: Record, count: int, lasting: float, errors: float, scratch: Any
) -> tuple[int, float]:
    """Write the periods that fit the scratch array's calls into it.

    Return their number, and how many more gaps on time the nearest candidate would need.
    """
    times, gaps, total = scratch[_TIMES], scratch[_GAPS], 0
    for call in range(1, count):
        if times[call] - times[call - 1] >= 0.9:
            _insert(gaps, total, times[call] - times[call - 1])
            total += 1
    fits, missing, before = 0, float(RING_CALLS), (-1, -1)
    if total < thresholds.beacon_calls - 1:
        return 0, (thresholds.beacon_calls - total) / 2
    for quantile in _GUESSES:
        guess = gaps[int(quantile * total)]
        low, high = _below(gaps, total, guess / 1.9), _below(gaps, total, guess * 1.9)
        mean = 0.0
        for gap in range(low, high):
            mean += gaps[gap] / (high - low)
        centre = (mean + gaps[(low + high) // 2]) / 2
        low = _below(gaps, total, (1 - thresholds.jitter) * centre)
        high = _below(gaps, total, (1 + thresholds.jitter) * centre)
        tried = total - _below(gaps, total, centre / 3)  # shorter gaps are retries
        period, chance = gaps[min((low + high) // 2, total - 1)], _BY_CHANCE * thresholds.jitter
        # Gaps that are on time by chance spread over the whole allowance, and do not crowd around the period.
        close = _below(gaps, total, (1 + thresholds.jitter / 2) * period) - _below(
            gaps, total, (1 - thresholds.jitter / 2) * period
        )
        least = thresholds.standard_errors if close >= thresholds.crowded * (high - low) else errors
        needed = chance * tried + least * (chance * (1 - chance) * tried) ** 0.5
        needed = max(needed, thresholds.least_on_time * tried, thresholds.beacon_calls - 1)
        missing = min(missing, needed - (high - low))
        if high - low >= needed and (low, high) != before:
            before, found = (low, high), scratch[_FITS, fits * _FIT :]
            found[PERIOD], found[CALL_SHARE] = period, (high - low + 1) / count
            found[TIMER] = _is_timer(gaps[low:high], period, lasting)
            found[SIZE] = _same_size(thresholds, count, 0.0, scratch) or _same_size(
                thresholds, count, period / 3, scratch
            )
            fits += 1
    return fits, missing


@subroutine
def _find_loose_rhythm(thresholds: Record, count: int, about: int, scratch: Any) -> int:
    """Write one fit and return 1 if each gap is much like the one before, and otherwise return 0.

    That holds under wide jitter, and across changes of the sleep time. The measure is Shinomoto's local
    variation. A few calls to a peer that was never looked up count too, if their gaps are almost equal.
    """
    times, gaps, variation, shortest, longest = scratch[_TIMES], scratch[_GAPS], 0.0, np.inf, 0.0
    for call in range(1, count):
        gap = times[call] - times[call - 1]
        _insert(gaps, call - 1, gap)
        shortest, longest = min(shortest, gap), max(longest, gap)
        if call > 1:
            before = times[call - 1] - times[call - 2]
            variation += 3 * ((gap - before) / (gap + before)) ** 2 / (count - 2)
    period = gaps[(count - 1) // 2]
    exact = max(longest - period, period - shortest) <= thresholds.exact_jitter * period
    # Flows within a second are one call, which makes quick ones at random look steadier than they are.
    steady = (
        count >= thresholds.steady_calls
        and variation <= thresholds.steady_variation
        and period >= _SHORTEST_LOOSE
    )
    if not (steady or (exact and about & signs.NEVER_LOOKED_UP)):
        return 0
    found = scratch[_FITS]
    found[PERIOD], found[CALL_SHARE], found[TIMER] = period, 1, _is_timer(gaps[: count - 1], period, 0.0)
    found[SIZE] = _same_size(thresholds, count, 0.0, scratch)
    return 1


@inlined
def _insert(ordered: Any, count: int, value: float) -> None:
    while count > 0 and ordered[count - 1] > value:
        ordered[count] = ordered[count - 1]
        count -= 1
    ordered[count] = value


@inlined
def _below(ordered: Any, count: int, value: float) -> int:
    below = 0
    for place in range(count):
        below += ordered[place] < value
    return below


@subroutine
def _is_timer(gaps: Any, period: float, lasting: float) -> bool:
    """Tell whether the gaps keep a round period exactly, counted from either a call's start or its end."""
    slack, kept = max(0.02 * period, min(1.5, 0.08 * period)), 0
    for gap in gaps:
        kept += abs(gap - period) <= slack
    if 2 * kept < len(gaps):
        return False
    for wait in (period, period - lasting if lasting < period / 4 else period):
        if abs(MINUTE * max(np.rint(wait / MINUTE), 1) - wait) <= slack:
            return True
        for chosen in _ROUND:
            if abs(chosen - wait) <= slack:
                return True
    return False


@subroutine
def _same_size(thresholds: Record, count: int, pause: float, scratch: Any) -> float:
    """Return the size that nearly all calls have, or zero. Calls less than `pause` apart count as one."""
    times, sizes, ordered = scratch[_TIMES], scratch[_SIZES], scratch[_SORTED]
    total, size = 0, 0.0
    for call in range(count):
        size = max(size, sizes[call])
        if call == count - 1 or times[call + 1] - times[call] >= pause:
            _insert(ordered, total, size)
            total, size = total + 1, 0.0
    middle, near = ordered[total // 2], 0
    for place in range(total):
        near += is_same_size(thresholds, ordered[place], middle)
    return float(2 ** (middle / STEPS)) if middle and near >= thresholds.same_share * total else 0.0
