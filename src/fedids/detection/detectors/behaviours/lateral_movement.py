"""Lateral movement: a home host reaches the administrative ports of many others that it did not
use before.
"""

from fedids.core.compiled import inlined
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks, services, uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, key_of, mix, renewed
from fedids.detection.state.tables.windows import FIGURES, Windows, add_distinct, sum_of

KIND = marks.kind(topics.LATERAL_MOVEMENT, "exploit")
# The figures are the hosts reached, whether the site had been watched before, the services reached, and from
# `_PORTS` on the ports.
_HOSTS, _KNOWN, _REACHED, _PORTS = range(4)


@inlined
def observe(windows: Windows, service_table: Table, event: Record) -> None:
    """Count a new use of a home host's administrative port, and mark it if many such targets are
    little used.
    """
    thresholds = windows.thresholds
    wanted = ports.ADMINISTRATION | events.NEWLY_USED | events.FROM_HOME | events.TO_HOME
    if event.flags & (wanted | events.FAILED | events.LONE_SYN) != wanted:
        return
    looked_at = int(2 * thresholds.administered_hosts)
    key = key_of(event, topics.LATERAL_MOVEMENT, event.source)
    summary = add_distinct(windows, key, event.target, event, DAY)
    figures, hosts, strength = summary.figures, sum_of(summary.values), 0.0
    for place in range(_PORTS, FIGURES):
        if figures[place] == 0 or figures[place] == event.dst_port:
            figures[place] = event.dst_port
            break
    if event.previous == uses.NEVER:
        latest = renewed(windows.members, mix(key + 1, int(figures[_REACHED]) % looked_at), event, DAY)
        latest.bucket = uses.service_of(event)
        figures[_REACHED] += 1
        # File servers and domain controllers have more clients than any one client has servers.
        seldom_used = 0
        for place in range(
            min(int(figures[_REACHED]), looked_at) if hosts >= thresholds.administered_hosts else 0
        ):
            service = renewed(windows.members, mix(key + 1, place), event, 0.0).bucket
            seldom_used += (
                0 < services.users_of(service_table, service, event) < max(hosts, thresholds.few_clients)
            )
        if seldom_used >= thresholds.administered_hosts:
            # On the first day an administrator looks the same.
            figures[_KNOWN] = event.watched - min(event.start - summary.first, DAY) >= thresholds.new_after
            strength = 1.0 + figures[_KNOWN]
    figures[_HOSTS] = max(figures[_HOSTS], hosts)
    marks.mark_if_found(windows, KIND, summary, event, strength, DAY)


def describe(facts: Facts) -> Description:
    hosts = round(facts.figures[_HOSTS])
    reached = tuple(round(port) for port in sorted(facts.figures[_PORTS:]) if port)
    numbers = ", ".join(map(str, reached))
    text = f"reached administrative ports ({numbers}) of {hosts:,} home hosts in {facts.span}"
    if facts.figures[_KNOWN]:
        text += ", and had used none of them before"
    return Description(text, numbers={"hosts": hosts}, ports=reached)


BEHAVIOUR = Behaviour(
    name="lateral-movement",
    title="Lateral movement",
    kind=KIND,
    describe=describe,
    shared=("source",),
    flags=ports.ADMINISTRATION | events.TO_HOME,
    teachable=False,
    size=_HOSTS,
    scattered=True,
)
