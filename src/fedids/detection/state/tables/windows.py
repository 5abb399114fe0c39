"""Sliding windows of time, which hold a total or a count of distinct values for each key.

A window is eight buckets, so it reaches back between seven eighths of its length and all of it. Events count
by their start.
"""

from typing import Any, NamedTuple

from fedids.core.compiled import inlined
from fedids.detection.ingest.events import Record
from fedids.detection.state.tables.hash_table import (
    HEADROOM,
    Table,
    entry,
    find,
    is_full,
    mix,
    period_of,
    record,
    renewed,
)

BUCKETS, FIGURES = 8, 8
WINDOW = (("bucket", "i8"), ("values", "f4", BUCKETS))
SUMMARY = record(
    *WINDOW,
    ("flows", "f4", BUCKETS),  # the flows that no finding has covered yet
    ("first", "f8"),  # the start of its first flow, or of the finding's once there is one
    ("until", "f8"),  # up to when its flows are a part of a finding
    ("strength", "f4"),
    ("claimed", "f4"),  # how many of `flows` another finding has counted
    ("figures", "f4", FIGURES),  # each behaviour gives these numbers its own meaning
)
MEMBER = record(("bucket", "i8"))


class Windows(NamedTuple):
    """The tables that most behaviours need, and the array that they write their marks into."""

    summaries: Table
    members: Table
    """A row for each distinct value that a summary has counted.

    Behaviours keep other small notes here too.
    """
    marks: Any
    marked: Any
    """Its first element is the number of marks. Mark 0 stays blank."""
    thresholds: Record


@inlined
def are_full(windows: Windows) -> bool:
    return (
        is_full(windows.summaries)
        or is_full(windows.members)
        or windows.marked[0] + HEADROOM > len(windows.marks)
    )


@inlined
def bucket_of(time: float, seconds: float) -> int:
    return period_of(time, seconds / BUCKETS)


@inlined
def sum_of(buckets: Any) -> float:
    total = 0.0
    for place in range(BUCKETS):
        total += buckets[place]
    return total


@inlined
def slide(window: Record, other_buckets: Any, event: Record, seconds: float) -> int:
    """Move the window on to the event. Return the event's bucket in it, or -1 if it began too long ago."""
    bucket = bucket_of(event.start, seconds)
    if bucket <= window.bucket - BUCKETS:
        if bucket_of(event.end, seconds) > window.bucket - BUCKETS:
            return -1
        window.bucket = bucket - BUCKETS  # even its end is that old, so the clock has gone back
    if bucket > window.bucket:
        for passed in range(max(window.bucket + 1, bucket - BUCKETS + 1), bucket + 1):
            window.values[passed % BUCKETS] = other_buckets[passed % BUCKETS] = 0
        window.bucket = bucket
    return bucket % BUCKETS


@inlined
def add(windows: Windows, key: int, event: Record, seconds: float, amount: float) -> Record:
    """Add an amount to the key's window, and return its summary."""
    summary = renewed(windows.summaries, key, event, seconds)
    if summary.first == 0:
        summary.first = event.start
    place = slide(summary, summary.flows, event, seconds)
    if place >= 0:
        summary.values[place] += amount
    return summary


@inlined
def add_distinct(windows: Windows, key: int, value: int, event: Record, seconds: float) -> Record:
    """Count a value once in the key's window, and return its summary."""
    summary, bucket = add(windows, key, event, seconds, 0.0), bucket_of(event.start, seconds)
    member = entry(windows.members, mix(key, value), event, event.end)
    counted = member.expires != 0 and summary.bucket - BUCKETS < member.bucket <= summary.bucket
    if bucket > summary.bucket - BUCKETS and not (counted and member.bucket >= bucket):
        if counted and summary.values[member.bucket % BUCKETS] > 0:
            summary.values[member.bucket % BUCKETS] -= 1
        summary.values[bucket % BUCKETS] += 1
        member.bucket = bucket
    member.expires = max(member.expires, event.end + seconds)
    return summary


@inlined
def has_member(windows: Windows, key: int, value: int, event: Record) -> bool:
    return bool(find(windows.members, mix(key, value), event.end).expires != 0)


@inlined
def total_at(window: Record, event: Record, seconds: float) -> float:
    """Return what a window holds at the event's time, without moving it."""
    total = 0.0
    for bucket in range(max(window.bucket, bucket_of(event.start, seconds)) - BUCKETS + 1, window.bucket + 1):
        total += window.values[bucket % BUCKETS]
    return total


@inlined
def total(windows: Windows, key: int, event: Record, seconds: float) -> float:
    return total_at(find(windows.summaries, key, event.end), event, seconds)
