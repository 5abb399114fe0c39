"""A *mark* is a behaviour's statement that one event is a part of a finding.

The compiled loops write marks into an array. `services` then weighs them, and `segments` adds them up.
"""

from typing import Any, NamedTuple

import numpy as np

from fedids.core.compiled import inlined
from fedids.detection.incidents.families import KINDS
from fedids.detection.ingest.events import Record
from fedids.detection.state.tables.windows import BUCKETS, FIGURES, Windows, bucket_of, sum_of

# These are the bits of a finding's `traits`.
ONE_PEER = 1  # all its flows have one target
OF_A_SERVICE = 2  # its strength depends on who else uses its service, and since when
FADES_WITH_AGE = 4  # its strength depends only on how long its service has been used
LESS_AT_A_GATEWAY = 8
PER_FLOW = 16  # each flow was scored alone
NO_PEER = 32  # its target, such as a resolver, is not to blame
MAIN_SOURCE = 64  # this mark's source sends much of a flood
BACKGROUND = 128  # the Internet does this to every server, so its source needs no incident of its own

# A grouping says whose incident a finding belongs in. See `fedids.detection.detector.Finding.grouping`.
GROUPINGS = ("usual", "own", "target", "many")
USUAL, OWN, TARGET, MANY = range(4)

FAMILIES = tuple(KINDS)

# A finding's context is what the site's other traffic says of it.
CONTEXT = np.dtype(
    [
        ("users", "f4"),  # the other hosts that use its service without the behaviour
        ("accomplices", "f4"),  # the other hosts that have a finding on that service
        ("age", "f4"),  # the seconds since the service was first used
        ("notes", "i4"),  # see `fedids.detection.state.services`
    ]
)
MARK = np.dtype(
    [
        ("key", "i8"),  # the key of the finding
        ("detector", "i8"),
        ("first", "f8"),  # the start of the earliest of `flows`
        ("since", "f8"),  # when the finding began
        ("event", "i4"),
        ("flows", "i4"),  # 1, and in a finding's first mark also the flows that led up to it
        ("fresh", "i4"),  # those of them that no other finding of the family has counted
        ("parts", "i4"),  # the bits of its score's parts; see `fedids.detection.state.parts`
        ("strength", "f4"),  # its strength by the behaviour alone
        ("weighed", "f4"),  # its strength in its context
        ("packets", "f4"),  # those of the event, if the finding ranks its sources by them
        ("figures", "f4", FIGURES),
        ("context", CONTEXT),
        ("family", "u1"),
        ("traits", "u1"),
        ("grouping", "u1"),
        ("rationed", "?"),  # it counts only within the allowance of `detectors.suspicions`
        ("of_model", "?"),  # it is a model's opinion, which must not affect any other finding
    ],
    align=True,
)


class Kind(NamedTuple):
    """What compiled code needs to know of a behaviour."""

    topic: int
    family: int
    traits: int


def kind(topic: int, family: str, traits: int = 0) -> Kind:
    return Kind(topic, FAMILIES.index(family), traits)


@inlined
def is_claimed(event: Record, family: int) -> bool:
    """Tell whether a finding of this family has counted the event already."""
    return bool(event.claimed >> family & 1)


@inlined
def mark(windows: Windows, kind: Kind, key: int, event: Record, strength: float, figures: Any) -> Record:
    """Add a mark that covers this event alone, and return it."""
    windows.marked[0] += 1
    windows.marks[windows.marked[0]] = windows.marks[0]
    made = windows.marks[windows.marked[0]]
    made.key, made.detector, made.family, made.traits = key, kind.topic, kind.family, kind.traits
    made.event, made.first, made.since = event.row, event.start, event.start
    made.flows, made.fresh = 1, not is_claimed(event, kind.family)
    made.strength = made.weighed = strength
    for place in range(FIGURES):
        made.figures[place] = figures[place]
    event.claimed |= 1 << kind.family
    return made


@inlined
def latest_mark(windows: Windows) -> Record:
    return windows.marks[windows.marked[0]]


@inlined
def mark_if_found(
    windows: Windows, kind: Kind, summary: Record, event: Record, strength: float, seconds: float
) -> bool:
    """Mark the event if `strength` is above zero, or if its summary had a finding within `seconds`.

    Return whether it was marked. A finding's first mark also covers the earlier flows in the window.
    """
    going_on = summary.until >= event.end and summary.strength > 0
    if strength == 0 and not going_on:
        summary.flows[
            min(summary.bucket, max(bucket_of(event.start, seconds), summary.bucket - BUCKETS + 1)) % BUCKETS
        ] += 1
        summary.claimed = min(summary.claimed + is_claimed(event, kind.family), sum_of(summary.flows))
        return False
    if strength > 0:
        summary.strength, summary.until = strength, max(summary.until, event.end + seconds)
    made = mark(windows, kind, summary.key, event, summary.strength, summary.figures)
    if not going_on:
        earlier, oldest = sum_of(summary.flows), event.start
        for bucket in range(summary.bucket, summary.bucket - BUCKETS, -1):
            if summary.flows[bucket % BUCKETS] > 0:
                oldest = bucket * seconds / BUCKETS
            summary.flows[bucket % BUCKETS] = 0
        made.first = summary.first = min(max(summary.first, oldest), event.start)
        made.flows += earlier
        made.fresh += max(earlier - summary.claimed, 0)
        summary.claimed = 0
    made.since = summary.first
    return True
