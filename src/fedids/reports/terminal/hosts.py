"""A run's incidents on the terminal: the hosts in order, each with its timeline."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedids.core.text import counted, printable
from fedids.core.times import TO_THE_MINUTE
from fedids.detection.incidents.descriptions import described
from fedids.detection.incidents.hosts import Event, Host, ranked_hosts, timeline_of
from fedids.detection.incidents.incident import Incident

_HOSTS, _LOW_HOSTS, _EVENTS, _SHARED = 25, 10, 8, 15
_COLOURS = {"low": "dim", "medium": "yellow", "high": "red", "critical": "bold red"}


def print_hosts(incidents: Sequence[Incident], console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    hosts = ranked_hosts(incidents)
    named = [host for host in hosts if host.severity != "low"]
    if incidents and not named:
        console.print("No host has evidence of medium severity or above.\n")
    for place, host in enumerate(named[:_HOSTS], 1):
        where = "" if host.home else ", outside"
        _print_timeline(console, f"{place}. {host.title}{where}", host.severity, host.incidents)
    shared = [one for one in incidents if (one.role != "source" or not one.host) and one.verdict != "false"]
    for incident in shared[:_SHARED]:
        _print_timeline(console, described(incident.title, incident), incident.severity, [incident])
    _print_weak(console, hosts[len(named) :])
    if len(named) > _HOSTS or len(shared) > _SHARED or len(hosts) - len(named) > _LOW_HOSTS:
        console.print("These are the most severe. --format text lists all.\n")


def _print_timeline(console: Console, heading: str, severity: str, incidents: Sequence[Incident]) -> None:
    console.print(Text.assemble((printable(heading), "bold"), "  ", (severity, _COLOURS[severity])))
    table, events = Table.grid(padding=(0, 2)), timeline_of(incidents)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    shown = sorted(events, key=lambda event: -event.strength)[:_EVENTS]
    for event in (event for event in events if event in shown):
        table.add_row(f"   {event.first:{TO_THE_MINUTE}}", _line(event))
    if len(events) > len(shown):
        table.add_row("", f"and {len(events) - len(shown)} more")
    for incident in incidents[:3]:
        for reason in (*filter(None, [incident.reopened]), *incident.notes, *incident.drivers):
            table.add_row("", Text(printable(str(reason))))
    ids = ", ".join(incident.id for incident in incidents[:3])
    more = f" and {len(incidents) - 3} more" if len(incidents) > 3 else ""
    table.add_row("", Text(f"{counted(len(incidents), 'incident')}: {ids}{more}", "dim"))
    console.print(table, "")


def _print_weak(console: Console, hosts: Sequence[Host]) -> None:
    if hosts:
        console.print(Text(f"Weak signs only, at {counted(len(hosts), 'host')}", "bold"))
        table = Table.grid(padding=(0, 2))
        for host in hosts[:_LOW_HOSTS]:
            strongest = max(host.timeline, key=lambda event: event.strength)
            table.add_row(Text(f"   {printable(host.title)}", no_wrap=True), _line(strongest))
        console.print(table, "")


def _line(event: Event) -> Text:
    return Text.assemble((f"{printable(event.title)}: ", "bold"), printable(event.full_text))
