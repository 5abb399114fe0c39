"""`fedids incidents`."""

from enum import StrEnum
from typing import Annotated

import typer

from fedids.cli.history import history
from fedids.cli.state import TIME, AsJson, Folder, Limit, print_json, print_table, say, state_of
from fedids.core.text import printable

app = typer.Typer(help="List a detector's incidents and hosts, and give verdicts.", no_args_is_help=True)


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
            help="An address, a network or a domain at either end, or a host's name or MAC address.",
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's incidents.")] = None,
    verdict: Annotated[Mark | None, typer.Option(case_sensitive=False, help="open: not marked yet.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Show incidents, the most severe first."""
    from fedids.detection.incidents.descriptions import described
    from fedids.detection.incidents.search import Filter
    from fedids.detection.incidents.triage import Triage
    from fedids.detection.store import Store

    which = Filter(severity and severity.lower(), family and family.lower(), host, verdict, tenant=tenant)
    with Store(state_of(folder)) as store:
        found, total = Triage(store).reviews(store.incidents(which, limit)), store.count(which)
    if as_json:
        print_json(
            [{"title": c.title, **vars(c.incident), "label": c.label, "assignee": c.assignee} for c in found]
        )
    elif found:
        rows = [
            (one.id, one.severity, f"{one.last:{TIME}}", f"{one.count:,}", one.verdict or "open", title)
            for one, title in ((c.incident, described(c.title, c.incident)) for c in found)
        ]
        print_table(("id", "severity", "last (UTC)", "flows", "verdict", "incident"), rows)
    else:
        say("No incident matches.")
    if total > limit:
        say(f"These are {limit:,} of {total:,}. --limit shows more.")


@app.command()
def mark(
    folder: Folder,
    incident: Annotated[str, typer.Argument(metavar="ID", help="As listed, or as in its alert.")],
    verdict: Annotated[Mark, typer.Argument(case_sensitive=False, help="open takes a verdict back.")],
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="What a true incident really was, such as botnet.")
    ] = None,
) -> None:
    """Mark an incident true or false. Its flows become labelled rows for this site's next training."""
    from fedids.intelligence.verdicts import give_verdict

    state, id, family = state_of(folder), incident.strip().lower(), family and family.lower()
    if verdict is Mark.open:
        give_verdict(state, id, None, family)
        print("The incident is open again, and its rows are out of the next training.")
    else:
        rows = give_verdict(state, id, "true" if verdict is Mark.true else "false", family)
        print(f"Marked {verdict}. Labelled rows for the next training: {rows:,}.")


@app.command()
def hosts(folder: Folder, limit: Limit = 25, as_json: AsJson = False) -> None:
    """Rank the hosts that incidents accuse, each with its timeline."""
    from fedids.detection.incidents.hosts import Ranking
    from fedids.detection.store import Store

    with Store(state_of(folder)) as store:
        ranking = Ranking(store)
        found, total = ranking.hosts(limit), sum(ranking.counts().values())
    if as_json:
        print_json([host.to_dict() for host in found])
    elif not found:
        say("No host is accused by an open incident, or by a recent true one.")
    for place, host in enumerate([] if as_json else found, 1):
        print(printable(f"{place}. {host.title}{'' if host.home else ', outside'}  {host.severity}"))
        for event in host.timeline:
            print(printable(f"   {event.first:{TIME}}  {event.title}: {event.full_text}"))
        print(f"   incidents: {' '.join(incident.id for incident in host.incidents)}\n")
    if total > limit:
        say(f"These are {limit:,} of {total:,}. --limit shows more.")


app.command()(history)
