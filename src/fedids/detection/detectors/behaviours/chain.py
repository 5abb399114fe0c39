"""A chain: several steps of an infection follow one another on a host within minutes.

A loader is fetched from one unknown peer, and reports to others. Ordinary software shows the weaker steps
too. So without a program or a false name, they only add to the score of a beacon that began among them.
"""

from fedids.core.compiled import inlined, subroutine
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.peers import signs
from fedids.detection.state import marks, parts, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import find, key_of, mix, renewed
from fedids.detection.state.tables.windows import Windows, add_distinct, sum_of

KIND = marks.kind(topics.CHAIN, "botnet", marks.LESS_AT_A_GATEWAY)
# A host's summary has the time of each of these steps in its `values`, in seconds from its `first`, or zero.
# Its `bucket` is the time of its latest mark, and `claimed` counts its findings.
_STEPS = (
    *(parts.PROGRAM, parts.FALSE_NAME, parts.BARE_ADDRESS, parts.UNUSUAL_PORT),
    *(parts.POSTED, parts.SELF_SIGNED, parts.RARE_CLIENT, parts.ADDRESS_CHECK),
)
_STRONG = parts.PROGRAM | parts.FALSE_NAME
_SEVERAL = 3
_SECONDS, _PEERS = range(2)
_SUSPECT = signs.UNFAMILIAR | signs.UNRESOLVED
SHOWN_BY = _SUSPECT | signs.BARE | signs.ADDRESS_CHECK
"""A flow without any of these signs is no step."""


@inlined
def _steps_of(event: Record) -> int:
    """Return the steps that the event shows, as parts of a score."""
    shown = event.signs
    if not shown & _SUSPECT and shown & (signs.BARE | signs.NAMED) != signs.BARE:
        return parts.ADDRESS_CHECK if shown & signs.ADDRESS_CHECK else 0
    by_address = not shown & (signs.NAMED | signs.DISPUTED)
    return int(
        parts.PROGRAM * (shown & signs.PROGRAM != 0)
        | parts.FALSE_NAME * (shown & signs.FALSE_NAME != 0)
        | parts.BARE_ADDRESS * by_address
        | parts.UNUSUAL_PORT * (event.flags & ports.UNUSUAL != 0 and events.is_tcp(event))
        | parts.POSTED * (shown & signs.POSTED != 0)
        | parts.SELF_SIGNED * (shown & signs.SELF_SIGNED != 0)
        | parts.RARE_CLIENT * (shown & signs.RARE_CLIENT != 0)
    )


@subroutine
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    """Add the event's steps to its host's chain.

    A conversation takes each step once, so a program that runs all day counts only when it starts.
    """
    if event.signs & signs.VENDOR or event.roles & roles.PEER_TO_PEER:
        return
    key, window = key_of(event, topics.CHAIN, event.source), windows.thresholds.chain_window
    new = _steps_of(event) & ~conversation.steps
    if new:
        conversation.steps |= new
        _add(windows, renewed(windows.summaries, key, event, DAY), event, new)
    chain = find(windows.summaries, key, event.end)
    # That a peer was never looked up may show only a while after its first call.
    if -window <= chain.until - conversation.first <= 2 * window:
        conversation.signs |= signs.CHAINED


@inlined
def _add(windows: Windows, chain: Record, event: Record, new: int) -> None:
    """Add the `new` steps to a host's chain, score those within the window, and mark a strong chain."""
    thresholds, window, steps = windows.thresholds, windows.thresholds.chain_window, 0
    if chain.first == 0:
        chain.first = event.start - DAY
    now, earliest = event.start - chain.first, event.start - chain.first
    for place in range(len(_STEPS)):
        if new & _STEPS[place]:
            chain.values[place] = now
        if chain.values[place] != 0 and abs(now - chain.values[place]) <= window:
            steps, earliest = steps | _STEPS[place], min(earliest, chain.values[place])
    peers = sum_of(add_distinct(windows, mix(chain.key, 1), event.peer, event, window).values)
    steps |= parts.SEVERAL_PEERS * (peers >= _SEVERAL)
    # The weaker steps count only as far as their bound, and the score names no others.
    counted = steps & _STRONG
    for step in (*_STEPS, parts.SEVERAL_PEERS):
        if steps & step and parts.score(thresholds, (counted | step) & ~_STRONG) <= thresholds.weak_chain:
            counted |= step
    strength = parts.score(thresholds, counted)
    if strength < thresholds.weak_chain and not counted & parts.PROGRAM:
        return
    chain.until = event.start
    begins = event.start - chain.bucket > window
    # A finding is described by its first flow, and a service that tells addresses is not to blame.
    if (
        counted & _STRONG
        and strength >= limits.LEAST_STRENGTH
        and not (begins and new == parts.ADDRESS_CHECK)
    ):
        chain.figures[_SECONDS], chain.figures[_PEERS] = now - earliest, peers
        chain.claimed += begins
        chain.bucket = int(event.start)
        marks.mark(
            windows, KIND, mix(chain.key, -int(chain.claimed)), event, strength, chain.figures
        ).parts = counted


def describe(facts: Facts) -> Description:
    peers = round(facts.figures[_PEERS])
    among = f", one of {peers} suspicious peers," if peers > 1 else ""
    text = f"traffic with {facts.service}{among} showed signs of an infection"
    if facts.figures[_SECONDS] >= 1:
        text += f" within {wording.span(facts.figures[_SECONDS])}"
    return Description(text, facts.peer, facts.port, numbers={"peers": peers})


BEHAVIOUR = Behaviour("chain", "Signs of an infection", KIND, describe, shared=(), teachable=False)
