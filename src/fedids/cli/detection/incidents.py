"""The `fedids incidents` commands, which show incidents and cases and record verdicts on them."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.confirming import DryRun, confirming
from fedids.cli.outputs import check_output
from fedids.cli.state import AsJson, Folder, Limit, print_json, print_table, say, say_if_more, state_of
from fedids.core.errors import FedidsError
from fedids.core.text import counted, printable
from fedids.core.times import TO_THE_MINUTE

if TYPE_CHECKING:
    from fedids.detection.incidents.triage.decisions import Verdict
    from fedids.detection.store.database import Store
    from fedids.reports.ticket import Ticket

app = typer.Typer(help="List, show, export and judge incidents and cases.", no_args_is_help=True)


Id = Annotated[str, typer.Argument(metavar="ID", help="An incident's or case's id, or its first six digits.")]

# A verdict on a case shows what it covers for this many incidents.
_EXPLAINED = 5


class Format(StrEnum):
    html = "html"
    json = "json"


class Mark(StrEnum):
    true = "true"
    false = "false"
    open = "open"


@app.command("list")
def list_incidents(
    folder: Folder,
    severity: Annotated[
        str | None, typer.Option(metavar="NAME", help="low, medium, high or critical.")
    ] = None,
    family: Annotated[str | None, typer.Option(metavar="NAME", help="Such as scan or indicator.")] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS|NAME",
            help="An address, a network or a name at either end, a part of a name, an owner, or a case's id.",
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's incidents.")] = None,
    verdict: Annotated[
        Mark | None, typer.Option(case_sensitive=False, help="open means not marked yet.")
    ] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Show incidents, the most severe first."""
    from fedids.detection.incidents.descriptions import described
    from fedids.detection.incidents.search import Filter
    from fedids.detection.incidents.triage.decisions import Triage
    from fedids.detection.store.database import Store

    which = Filter(
        severity and severity.lower(), family and family.lower(), None, verdict, tenant=tenant, text=host
    )
    with Store(state_of(folder)) as store:
        found, total = Triage(store).reviews(store.incidents(which, limit)), store.count(which)
    if as_json:
        print_json([review.to_dict() for review in found])
    elif found:
        rows = [
            (
                one.id,
                one.severity,
                f"{one.last:{TO_THE_MINUTE}}",
                f"{one.count:,}",
                one.verdict or "open",
                title,
            )
            for one, title in ((c.incident, described(c.title, c.incident)) for c in found)
        ]
        print_table(("id", "severity", "last (UTC)", "flows", "verdict", "incident"), rows)
    else:
        say("No incident matches.")
    say_if_more(limit, total)


@app.command()
def cases(
    folder: Folder,
    everything: Annotated[bool, typer.Option("--all", help="Include cases that have a verdict.")] = False,
    limit: Limit = 25,
    as_json: AsJson = False,
) -> None:
    """Show the queue of open cases. A case is one host's incidents over time, or an outbreak's."""
    from fedids.detection.incidents.cases import Queue
    from fedids.detection.incidents.descriptions import described
    from fedids.detection.store.database import Store

    with Store(state_of(folder)) as store:
        queue = Queue(store, only_open=not everything)
        found, total = queue.cases(limit), sum(queue.counts().values())
        if as_json:
            print_json([case.to_dict() for case in found])
        elif found:
            rows = [
                (
                    one.id,
                    one.severity,
                    f"{one.first:{TO_THE_MINUTE}}",
                    f"{one.last:{TO_THE_MINUTE}}",
                    f"{one.incident_count:,}",
                    one.verdict or "open",
                    one.title if one.host_count > 1 else described(one.title, one.leading),
                )
                for one in found
            ]
            print_table(("id", "severity", "first (UTC)", "last (UTC)", "incidents", "verdict", "case"), rows)
        else:
            say("There are no cases." if everything else "No case is open.")
    say_if_more(limit, total)


@app.command()
def show(folder: Folder, id: Id, as_json: AsJson = False) -> None:
    """Show an incident or a case: its evidence, the decisions on it, and filters that find its flows."""
    ticket = _ticket(folder, id)
    print(ticket.to_json() if as_json else "".join(f"{printable(line)}\n" for line in ticket.lines()), end="")


@app.command()
def export(
    folder: Folder,
    id: Id,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    format: Annotated[
        Format | None, typer.Option(case_sensitive=False, help="Default: json for a FILE.json, or else html.")
    ] = None,
) -> None:
    """Write an incident or a case for a ticket, as one self-contained page or as JSON."""
    from fedids.core.storage import write_file

    if out:
        check_output("--out", out)
        format = format or (Format.json if out.suffix.lower() == ".json" else None)
    ticket = _ticket(folder, id)
    text = ticket.to_json() if format is Format.json else ticket.to_html()
    if out:
        write_file(out, text.encode(), private=True)
    else:
        print(text, end="")


def _ticket(folder: Path, id: str) -> "Ticket":
    from fedids.detection.incidents.cases import find
    from fedids.detection.store.database import Store
    from fedids.reports.ticket import ticket_for

    with Store(state_of(folder)) as store:
        return ticket_for(find(store, id), store)


@app.command()
def mark(
    folder: Folder,
    id: Id,
    verdict: Annotated[Mark, typer.Argument(case_sensitive=False, help="open takes a verdict back.")],
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="What a true incident really was, such as botnet.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Mark only this host of a case.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Clear a whole case, even if it is mixed.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Mark an incident, or a case's open ones. Their flows become labelled rows for the next training."""
    from fedids.detection.incidents.cases import Case, find
    from fedids.detection.store.database import Store
    from fedids.intelligence.verdicts import give_verdict, judge_case

    state, family = state_of(folder), family and family.lower()
    given: Verdict = None if verdict is Mark.open else "true" if verdict is Mark.true else "false"
    with Store(state) as store:
        found = find(store, id)
        if host and not (isinstance(found, Case) and host in [member.address for member in found.members()]):
            raise FedidsError(f"{id} is not a case that has the host {host}")
        ids = found.ids(judged=given is None, host=host) if isinstance(found, Case) else [found.id]
        if given == "false":
            _show_coverage(store, ids)
    if dry_run:
        print(f"That would change {counted(len(ids), 'incident')}.")
        return
    if isinstance(found, Case):
        with confirming():
            count, rows = judge_case(state, found.id, given, family, host=host, confirmed=yes)
    else:
        count, rows = 1, give_verdict(state, found.id, given, family)
    if given:
        which = f" {counted(count, 'incident')}" if isinstance(found, Case) else ""
        print(f"Marked{which} {verdict}. Labelled rows for the next training: {rows:,}.")
    elif isinstance(found, Case):
        print(f"Open again, and out of the next training: {counted(count, 'incident')}.")
    else:
        print("The incident is open again, and its rows are out of the next training.")


def _show_coverage(store: "Store", ids: list[str]) -> None:
    from fedids.detection.incidents.triage.coverage import coverage_of
    from fedids.detection.incidents.triage.decisions import Triage
    from fedids.detection.incidents.triage.scopes import scopes_of

    for incident in filter(None, map(store.incident, ids[:_EXPLAINED])):
        scopes = "; ".join(map(str, scopes_of(incident)))
        say(f"At {incident.host or 'many hosts'}, the verdict covers: {scopes}.")
        if rules := Triage(store).rules_for(incident, "none", incident.last):
            say(str(coverage_of(rules, store)))
    if len(ids) > _EXPLAINED:
        say(f"It covers the findings of {counted(len(ids) - _EXPLAINED, 'more incident')} in the same way.")


@app.command()
def hosts(folder: Folder, limit: Limit = 25, as_json: AsJson = False) -> None:
    """Rank the hosts that incidents accuse, each with its timeline."""
    from fedids.detection.incidents.hosts import Ranking
    from fedids.detection.store.database import Store

    with Store(state_of(folder)) as store:
        ranking = Ranking(store)
        found, total = ranking.hosts(limit), sum(ranking.counts().values())
    if as_json:
        print_json([host.to_dict() for host in found])
    elif not found:
        say("No host is accused by an open incident, or by a recent true one.")
    else:
        for place, host in enumerate(found, 1):
            print(printable(f"{place}. {host.title}{'' if host.home else ', outside'}  {host.severity}"))
            for event in host.timeline:
                print(printable(f"   {event.first:{TO_THE_MINUTE}}  {event.title}: {event.full_text}"))
            print(f"   incidents: {' '.join(incident.id for incident in host.incidents)}\n")
    say_if_more(limit, total)


@app.command()
def history(folder: Folder, limit: Limit = 50, as_json: AsJson = False) -> None:
    """Show who judged, commented, suppressed, decided on an action or promoted a model, the latest first."""
    from fedids.deployment.history import site_history
    from fedids.detection.store.schema import STATE_FOLDER

    state = state_of(folder).resolve()
    changes, _ = site_history(state, state.parent if state.name == STATE_FOLDER else None, limit)
    if as_json:
        print_json(changes)
    else:
        rows = [(f"{c.time:{TO_THE_MINUTE}}", c.author, c.subject, f"{c.words} {c.text}") for c in changes]
        print_table(("time (UTC)", "author", "subject", "change"), rows)
