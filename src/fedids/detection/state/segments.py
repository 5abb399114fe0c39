"""Adding up marks into segments. A *segment* is the part of one finding that belongs in one incident.

A host's findings of one family share an *episode*, which lasts for a day. They all begin new segments when
the next episode begins. Flows that were scored alone also begin a new episode after a pause.

This runs in compiled code, and tells Python only of the few marks that it needs to see.
"""

import math
from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined
from fedids.detection import limits
from fedids.detection.incidents.incident import PEERS, SHOWN
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, LONGEST_PAUSE, STRONG
from fedids.detection.peers import signs
from fedids.detection.state import marks
from fedids.detection.state.conversations import size_code
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import (
    Table,
    entry,
    find,
    is_full,
    key_of,
    mix,
    period_of,
    record,
)
from fedids.detection.state.tables.windows import FIGURES

TIMES = 200
# Past this many findings in an incident, those that are no stronger than an earlier one of their
# behaviour share one segment, which only counts their flows.
MOST_FINDINGS, THE_REST = 24, 0
_BEHAVIOURS = 32

# An episode is the time in which a host's findings of one family share an incident.
EPISODE = record(
    ("start", "f8"),
    ("last", "f8"),
    ("number", "i4"),
    ("flows", "i4"),
    ("segments", "i4"),
    ("strongest", "u1", _BEHAVIOURS),
)
SEGMENT = record(
    ("detector", "i8"),
    ("start", "f8"),  # the start of its episode
    ("first", "f8"),
    ("last", "f8"),
    ("last_start", "f8"),
    ("judged_flows", "i8"),  # the number of its flows when it got its `figures`
    ("since", "f8"),  # when the finding began
    ("looked_up", "i8"),  # the key of a name, while every marked flow has followed a lookup of that one
    ("flows", "i8"),
    ("marks", "i8"),
    ("completed", "i8"),
    ("fresh", "i8"),  # this and the next two are counted since it was last stored
    ("unrecorded", "i8"),
    ("unrecorded_completed", "i8"),
    ("peers", "i4"),
    ("parts", "i4"),  # the parts of its highest score
    ("low_port", "i4"),
    ("high_port", "i4"),
    ("prefix", "u4"),  # the prefix of its first target
    ("spread", "u4"),  # the bits in which the prefixes of its other targets have differed
    ("strength", "f4"),  # the highest so far; `figures` and `context` go with it
    ("weighed", "f4"),
    ("least", "f4"),  # the lowest first figure of its marks, which for a rhythm is the period
    ("figures", "f4", FIGURES),
    ("context", marks.CONTEXT),
    ("times", "f4", TIMES),  # a ring of the latest starts, in seconds from `start`
    ("sizes", "u2", TIMES),  # what each of those flows sent, as a `size_code`
    ("family", "u1"),
    ("traits", "u1"),
    ("grouping", "u1"),
    ("pending", "?"),
)
PEER = record(("flows", "i8"), ("fresh", "i8"), ("packets", "f8"), ("early", "?"), ("pending", "?"))

# These bits say why Python must see a mark. It opens its segment, makes it stronger, is kept as a sample, has
# a peer to list, is the highest-ranked flow, or widens the range of targets.
OPENS, RISES, SAMPLED, OF_A_PEER, STRONGEST, WIDENS = (1 << bit for bit in range(6))
OUTCOME = np.dtype([("segment", "i8"), ("peer", "i8"), ("why", "i8")])
# A mark of a flow that was scored alone has these figures.
RANK, SCORE = range(2)

# An episode keeps its first dozen flows, then this many for each doubling: 140 or so out of a million.
_FLOWS_A_DOUBLING = 8
# The flows that led up to a behaviour's finding are gone, so more of the first ones after it are kept.
_FIRST_FLOWS = 32
_COUNTED_PEERS = 1000
# Past `_STORM` sources of one family in an hour, further ones share an incident unless they are real home
# hosts. It is their target's, if that has had over `_SOURCES_A_TARGET` of them.
_STORM, _SOURCES_A_TARGET = 500, 10
_ALWAYS = -np.inf
# This is added to the family in the keys of a model's episodes, so that its findings crowd out no others.
_OF_MODEL = 256


@compiled
def add_to_segments(
    first: int,
    episodes: Table,
    segments: Table,
    peers: Table,
    batch: Any,
    found: Any,
    outcomes: Any,
    most_findings: int,
) -> int:
    """Add the marks in `found` to their segments, in order, and fill in their `outcomes`."""
    for place in range(first, len(found)):
        if is_full(episodes) or is_full(segments) or is_full(peers):
            return place
        mark, outcome = found[place], outcomes[place]
        event = batch[mark.event]
        if mark.traits & marks.PER_FLOW:
            episode = _episode_of_flow(episodes, mark, event)
        else:
            episode = _episode_of_behaviour(episodes, mark, event)
        episode.expires = episode.start + 2 * DAY
        if mark.traits & marks.BACKGROUND:
            _set_apart(mark, episode)
        outcome.segment = _segment_key(mark, episode, mark.grouping, mark.weighed)
        if not mark.traits & marks.PER_FLOW:
            quarters, is_new = int(4 * mark.weighed), find(segments, outcome.segment, _ALWAYS).expires == 0
            if is_new and episode.segments >= most_findings and quarters <= episode.strongest[mark.detector]:
                mark.key = mark.detector = THE_REST
                outcome.segment = _segment_key(mark, episode, mark.grouping, mark.weighed)
            else:
                episode.segments += is_new
                episode.strongest[mark.detector] = max(episode.strongest[mark.detector], quarters)
        segment = entry(segments, outcome.segment, event, _ALWAYS)
        segment.expires = episode.expires
        if segment.marks == 0 and not mark.traits & marks.PER_FLOW and not event.flags & events.FROM_HOME:
            _inherit(segment, find(segments, _segment_key(mark, episode, marks.USUAL, 0.0), _ALWAYS), mark)
        outcome.why = _add(segment, episode, mark, event)
        if not mark.traits & marks.NO_PEER:
            _count_peer(peers, segment, mark, event, outcome)
    return len(found)


@inlined
def _set_apart(mark: Record, episode: Record) -> None:
    """Give a background mark a segment of its own, unless its source has a medium finding already."""
    for quarters in episode.strongest:
        if quarters >= 4:
            mark.traits ^= marks.BACKGROUND
            return
    mark.key = mix(mark.key, marks.BACKGROUND)


@inlined
def _segment_key(mark: Record, episode: Record, grouping: int, strength: float) -> int:
    # An outside source that turns out to be a strong one may deserve another incident.
    strong = grouping == marks.USUAL and strength >= STRONG
    key = mix(mix(mark.key, episode.key), episode.number * 8 + grouping * 2 + strong)
    return mix(key, int(episode.start))


@inlined
def _inherit(segment: Record, weaker: Record, mark: Record) -> None:
    """Start the segment of a source that has become strong with the flows of its weaker segment."""
    if weaker.marks:
        segment.flows, segment.completed, mark.first = weaker.flows, weaker.completed, weaker.first


@inlined
def _episode_of_behaviour(episodes: Table, mark: Record, event: Record) -> Record:
    if mark.grouping == marks.USUAL and event.flags & events.FROM_HOME:
        mark.grouping = marks.OWN
    subject = event.source if mark.grouping <= marks.OWN else mark.key
    subject = mix(subject, mark.family + _OF_MODEL * mark.of_model)
    episode = entry(episodes, key_of(event, topics.ONLY, subject), event, _ALWAYS)
    if (
        episode.expires == 0
        or event.start >= episode.start + DAY
        or event.end < episode.start - limits.ALLOWANCE
    ):
        episode.start, episode.flows, episode.segments = max(mark.first, event.start - DAY / 2), 0, 0
        episode.strongest[:] = 0
    return episode


@inlined
def _episode_of_flow(episodes: Table, mark: Record, event: Record) -> Record:
    own = event.flags & events.FROM_HOME and event.flags & events.REAL
    family = mark.family + _OF_MODEL * mark.of_model
    key = mix(mix(event.source, family), -1)
    if mark.grouping == marks.USUAL and not own and find(episodes, key, event.end).expires == 0:
        hour = mix(period_of(event.end, HOUR), family)
        crowded = _count(episodes, mix(hour, event.target), event) > _SOURCES_A_TARGET
        if _count(episodes, hour, event) > _STORM:
            mark.grouping = marks.TARGET if crowded else marks.MANY
    if mark.grouping >= marks.TARGET:
        key = mix(mix(event.target if mark.grouping == marks.TARGET else 0, family), -2)
    episode = entry(episodes, key, event, _ALWAYS)
    paused = event.start > episode.last + LONGEST_PAUSE or event.end < episode.start - LONGEST_PAUSE
    if episode.expires == 0 or paused or event.end >= episode.start + DAY:
        episode.start, episode.last, episode.flows = event.end, event.end, 0
        episode.number += 1
    episode.last = max(episode.last, event.end)
    if mark.grouping == marks.USUAL and own:
        mark.grouping = marks.OWN
    return episode


@inlined
def _count(episodes: Table, key: int, event: Record) -> int:
    counter = entry(episodes, key, event, _ALWAYS)
    counter.expires = event.end + HOUR
    counter.flows += 1
    return int(counter.flows)


@inlined
def _add(segment: Record, episode: Record, mark: Record, event: Record) -> int:
    """Add one mark to its segment, and return the bits that say why Python must see it."""
    why = 0
    if segment.marks == 0:
        why = OPENS
        segment.detector, segment.traits, segment.grouping = mark.detector, mark.traits, mark.grouping
        segment.start = episode.start
        segment.first = mark.first
        segment.last = event.end
        segment.since = mark.since
        segment.family, segment.looked_up = mark.family, event.name
        segment.low_port = segment.high_port = event.dst_port
        segment.prefix = event.target_prefix
    differing = event.target_prefix ^ segment.prefix
    why |= WIDENS * bool(differing & ~segment.spread > segment.spread)
    segment.spread |= differing
    if event.name != segment.looked_up or not event.signs & signs.LOOKED_UP:
        segment.looked_up = 0
    segment.first, segment.last = min(segment.first, mark.first), max(segment.last, event.end)
    segment.low_port = min(segment.low_port, event.dst_port)
    segment.high_port = max(segment.high_port, event.dst_port)
    segment.last_start = event.start if why else max(segment.last_start, event.start)
    # A forged datagram can tell of any handshake.
    completed = mark.flows if event.flags & (events.COMPLETED | events.FORGEABLE) == events.COMPLETED else 0
    segment.flows += mark.flows
    segment.unrecorded += mark.flows
    segment.completed += completed
    segment.unrecorded_completed += completed
    segment.fresh += mark.fresh
    segment.times[segment.marks % TIMES] = event.start - segment.start
    segment.sizes[segment.marks % TIMES] = size_code(event.sent) if event.kind == events.CONNECTION else 0
    segment.marks += 1
    segment.pending = True
    if 0 < mark.figures[0] < (segment.least or np.inf):
        segment.least = mark.figures[0]
    if mark.traits & marks.PER_FLOW:
        if why or mark.figures[RANK] > segment.figures[RANK]:
            why |= STRONGEST
        for figure in (RANK, SCORE):
            segment.figures[figure] = max(segment.figures[figure], mark.figures[figure])
    elif mark.strength >= segment.strength:
        segment.strength, segment.judged_flows, segment.parts = mark.strength, segment.flows, mark.parts
        for figure in range(FIGURES):
            segment.figures[figure] = mark.figures[figure]
    if mark.weighed >= segment.weighed:
        why |= RISES * (mark.weighed > segment.weighed)
        segment.weighed = mark.weighed
        context, latest = segment.context, mark.context
        context.users = latest.users
        context.accomplices = latest.accomplices
        context.age = latest.age
        context.notes = latest.notes
    if mark.fresh:
        episode.flows += 1
        if mark.traits & marks.PER_FLOW:
            why |= SAMPLED * _is_kept(episode.flows)
        elif mark.weighed >= 1:
            why |= SAMPLED * (episode.flows <= _FIRST_FLOWS or _is_kept(episode.flows))
        else:
            why |= SAMPLED * (episode.flows <= SHOWN)
    return why


@inlined
def _is_kept(place: int) -> bool:
    return int(_FLOWS_A_DOUBLING * math.log2(place + 0.5)) > int(_FLOWS_A_DOUBLING * math.log2(place - 0.5))


@inlined
def _count_peer(peers: Table, segment: Record, mark: Record, event: Record, outcome: Record) -> None:
    target = event.peer if event.signs & signs.PROXIED else event.target
    key = mix(segment.key, target if mark.grouping <= marks.OWN else event.source)
    wanted = event.flags & events.LISTED != 0 or mark.traits & marks.MAIN_SOURCE != 0
    if segment.peers >= _COUNTED_PEERS and not wanted and find(peers, key, _ALWAYS).expires == 0:
        return
    peer = entry(peers, key, event, _ALWAYS)
    if peer.expires == 0:
        peer.expires, peer.early = segment.expires, segment.peers < PEERS
        segment.peers += 1
    peer.flows += mark.flows if mark.traits & marks.ONE_PEER else min(mark.flows, 1)
    peer.fresh += mark.fresh if mark.traits & marks.ONE_PEER else min(mark.fresh, 1)
    peer.packets += mark.packets
    if not peer.pending and (peer.early or wanted or peer.flows >= limits.FLOWS_TO_A_PEER):
        peer.pending, outcome.peer = True, key
        outcome.why |= OF_A_PEER
