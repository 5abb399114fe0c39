"""What the behaviours of system logs share: the strength of a finding, its marks, and its server's name."""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours.behaviour import Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks, roles
from fedids.detection.state.tables.windows import FIGURES, Windows

# The last three figures of each behaviour are how long it has gone on, a part of its first server's key, and
# whether it has had other servers.
SECONDS, _SERVER, _SEVERAL = range(FIGURES - 3, FIGURES)
_BRUTE_FORCE = marks.FAMILIES.index("brute-force")


@inlined
def is_inside(event: Record) -> bool:
    """Tell whether the source is a home host.

    A proxy or a gateway is none, as its clients may be anywhere.
    """
    return bool(event.flags & events.FROM_HOME and not event.roles & roles.GATEWAY)


@inlined
def strength_of(event: Record, is_large: bool) -> float:
    return 1.0 + is_large if is_inside(event) else 1.0 if is_large else limits.LEAST_STRENGTH


@inlined
def mark_if_found(
    windows: Windows, kind: marks.Kind, summary: Record, event: Record, detail: Record, strength: float
) -> None:
    """Count the event as an attempt, and mark it if its summary has a finding.

    A finding never weakens, and a low one from outside is background.
    """
    figures, server = summary.figures, detail.server & 0xFFFFF | 1
    figures[_SERVER] = figures[_SERVER] or server
    figures[_SEVERAL] = figures[_SEVERAL] or figures[_SERVER] != server
    figures[SECONDS] = min(event.start - summary.first, DAY)
    event.flags |= events.SUSPECT | ports.LOGIN * (kind.family == _BRUTE_FORCE)
    if strength and summary.until >= event.end:
        strength = max(strength, summary.strength)
    if marks.mark_if_found(windows, kind, summary, event, strength, DAY):
        is_background = summary.strength < 1 and not event.flags & events.FROM_HOME
        marks.latest_mark(windows).traits |= marks.BACKGROUND * is_background


def where(facts: Facts) -> str:
    """Return a phrase such as " at web1 and other servers", or nothing if the log does not name
    its server.
    """
    others = " and other servers" if facts.figures[_SEVERAL] else ""
    return f" at {facts.dst_ip}{others}" if facts.dst_ip else ""
