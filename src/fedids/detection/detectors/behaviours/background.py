"""The Internet's constant scanning reaches every public address, so it is reported as one low incident."""

from fedids.core.compiled import inlined
from fedids.core.text import listed
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of, total

KIND = marks.kind(topics.BACKGROUND, "scan")
# The figures are the number of sources, and the two ports that were probed most.
_SOURCES, _PORT, _SECOND_PORT = range(3)


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count a probe from outside."""
    summary = add_distinct(windows, key_of(event, topics.BACKGROUND, 0), event.source, event, DAY)
    figures, port = summary.figures, events.service_port(event) if not events.is_icmp(event) else 1
    probes = sum_of(add(windows, key_of(event, topics.PROBED_PORTS, port), event, DAY, 1.0).values)
    if port != figures[_PORT]:
        if probes > total(windows, key_of(event, topics.PROBED_PORTS, int(figures[_PORT])), event, DAY):
            figures[_PORT], figures[_SECOND_PORT] = port, figures[_PORT]
        elif probes > total(
            windows, key_of(event, topics.PROBED_PORTS, int(figures[_SECOND_PORT])), event, DAY
        ):
            figures[_SECOND_PORT] = port
    figures[_SOURCES] = sum_of(summary.values)
    strength = limits.LEAST_STRENGTH if figures[_SOURCES] >= windows.thresholds.background_sources else 0.0
    if marks.mark_if_found(windows, KIND, summary, event, strength, DAY):
        marks.latest_mark(windows).grouping = marks.MANY
        event.flags |= events.BACKGROUND


def describe(facts: Facts) -> Description:
    most = [wording.port(*divmod(int(port), 256)) for port in facts.figures[_PORT : _SECOND_PORT + 1] if port]
    text = f"{facts.figures[_SOURCES]:,.0f} outside addresses probed closed ports that day"
    return Description(f"{text}, mostly {listed(most)}" if most else text)


BEHAVIOUR = Behaviour("background", "Background scanning", KIND, describe, (), scattered=True)
