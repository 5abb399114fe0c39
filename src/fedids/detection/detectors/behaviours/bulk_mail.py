"""Bulk mail: a host that is no mail server delivers to many outside servers."""

from fedids.core.compiled import inlined
from fedids.core.text import counted
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR
from fedids.detection.state import marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add_distinct, has_member, sum_of

KIND = marks.kind(topics.BULK_MAIL, "botnet")
_SERVERS, _REFUSED, _CONNECTIONS, _CLIENTS = range(4)


@inlined
def delivers_mail(thresholds: Record, event: Record) -> bool:
    """Tell whether the event is a mail server's work, by its source's role or its clients so far."""
    return bool(
        event.flags & ports.MAIL
        and (event.roles & roles.MAIL_SERVER or event.served >= thresholds.least_clients)
    )


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count an outbound mail connection, and mark it if its source reaches more servers than it has
    cause to.
    """
    thresholds = windows.thresholds
    if not (event.flags & ports.MAIL and events.is_outbound(event)):
        return
    key = key_of(event, topics.BULK_MAIL, event.source)
    new = not has_member(windows, key, event.target, event)
    summary = add_distinct(windows, key, event.target, event, DAY)
    networks = sum_of(
        add_distinct(
            windows, key_of(event, topics.MAIL_NETWORKS, event.source), event.network, event, DAY
        ).values
    )
    figures, lately = summary.figures, 0.0
    # One provider's many front ends lie in a few networks, and take mail from clients on other ports.
    if new and (event.dst_port == ports.SMTP or networks >= thresholds.mail_servers_an_hour):
        hour = add_distinct(
            windows, key_of(event, topics.MAIL_AN_HOUR, event.source), event.target, event, HOUR
        )
        lately = sum_of(hour.values)
    figures[_SERVERS], figures[_CLIENTS] = sum_of(summary.values), event.served
    figures[_CONNECTIONS] = min(figures[_CONNECTIONS] + 1, 1e4)
    figures[_REFUSED] += ((event.flags & events.FAILED != 0) - figures[_REFUSED]) / figures[_CONNECTIONS]
    bulk = lately >= thresholds.mail_servers_an_hour or networks >= thresholds.mail_servers_a_day
    explained = event.roles & roles.MAIL_SERVER or (
        delivers_mail(thresholds, event)
        and figures[_SERVERS] <= thresholds.explained_by_a_client * event.served
    )
    marks.mark_if_found(windows, KIND, summary, event, 2.0 if bulk and not explained else 0.0, DAY)


def describe(facts: Facts) -> Description:
    servers, clients = round(facts.figures[_SERVERS]), round(facts.figures[_CLIENTS])
    intake = f"mail from only {counted(clients, 'client')}" if clients else "no mail"
    refused = "" if facts.sampled else f", {facts.figures[_REFUSED]:.0%} of them refused"
    text = (
        f"{facts.flows:,} mail connections to {min(servers, facts.flows):,} outside servers in {facts.span}"
        f"{refused}; the host takes in {intake}"
    )
    return Description(text, numbers={"servers": servers})


BEHAVIOUR = Behaviour(
    name="bulk-mail",
    title="Bulk mail",
    kind=KIND,
    describe=describe,
    shared=("source",),
    flags=ports.MAIL,
    teachable=False,
    size=_SERVERS,
    scattered=True,
)
