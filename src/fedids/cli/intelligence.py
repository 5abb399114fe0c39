"""`fedids campaigns`, `fedids indicators` and `fedids incidents`."""

import shlex
from dataclasses import asdict
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.confirming import Yes, confirming
from fedids.cli.outputs import check_output
from fedids.cli.state import AsJson, Folder, print_json, print_table, say, state_of
from fedids.core.errors import FedidsError
from fedids.core.text import printable

indicators = typer.Typer(help="The addresses that several sites have reported.", no_args_is_help=True)
incidents = typer.Typer(
    help="List a detector's incidents and hosts, and give verdicts.",
    no_args_is_help=True,
)

Network = Annotated[
    str, typer.Argument(metavar="ADDRESS|NAME", help="An address, a network, a name or '*.DOMAIN'.")
]
Limit = Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="The most to show.")]

_TIME = "%Y-%m-%d %H:%M"


class Mark(StrEnum):
    true = "true"
    false = "false"
    open = "open"


def campaigns(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A coordinator's folder, or a run's.")],
    as_json: AsJson = False,
) -> None:
    """Show the attacks that several sites have seen in the last 30 days."""
    from fedids.deployment.folders import require_role, role_of
    from fedids.intelligence.campaigns import read_campaigns
    from fedids.intelligence.correlator import read_notices
    from fedids.ledger.store import LEDGER_FILE

    if role_of(folder) or not (folder / LEDGER_FILE).exists():
        require_role(folder, "coordinator")
    found = read_campaigns(folder)
    if as_json:
        print_json([{"title": one.title, **dict(one)} for one in found])
    elif found:
        for one in found:
            listed = f", listed until {one.listed_until:{_TIME}}" if one.listed_until else ", not listed now"
            print(f"{one.title}\n  {one.first:{_TIME}} to {one.last:{_TIME}} UTC")
            print(f"  flows: {', '.join(f'{site} {flows:,}' for site, flows in one.sites.items())}")
            print(f"  token {one.token[:12]}{listed}\n" if one.token else "")
    else:
        say("There are no campaigns. Sites opt in with `share = true` under [intelligence] in site.toml.")
    for site, notice in read_notices(folder).items():
        say(f"{site}: {notice}")


@indicators.command("list")
def list_indicators(folder: Folder, as_json: AsJson = False) -> None:
    """Show the addresses that are listed at this site."""
    from fedids.intelligence.indicators import read_indicators

    found = read_indicators(state_of(folder))
    if as_json:
        print_json([asdict(one) for one in found])
    elif found:
        rows = [
            (
                one.address or f"token {one.token[:12]}",
                f"{one.expires:{_TIME}}",
                *map(",".join, (one.families, one.sites)),
            )
            for one in found
        ]
        print_table(("address", "expires (UTC)", "families", "reported by"), rows)
    else:
        say("There are no indicators. An address is listed for a day after two sites have reported it.")


@indicators.command()
def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="stix or nftables.")] = "stix",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
) -> None:
    """Write the indicators that enough sites have reported, three by default. This blocks nothing."""
    from fedids.core.storage import write_file
    from fedids.intelligence.exports import EXPORTS
    from fedids.intelligence.indicators import read_exports, read_indicators

    if format.lower() not in EXPORTS:
        raise FedidsError(f"there is no format '{format}'. Choose from: {', '.join(EXPORTS)}")
    if out:
        check_output("--out", out)
    found = read_indicators(state_of(folder))
    exported = read_exports(state_of(folder))
    text = EXPORTS[format.lower()](exported, datetime.now(UTC))
    if out:
        write_file(out, text.encode())
    else:
        print(text, end="")
    rest = " The others have fewer witnesses than export_witnesses." if len(exported) < len(found) else ""
    say(f"Exported {len(exported):,} of {len(found):,} indicators.{rest}")


@indicators.command()
def allow(
    folder: Folder,
    network: Network,
    reason: Annotated[str, typer.Option(help="A comment for the allowlist.")] = "",
    yes: Yes = False,
) -> None:
    """Never report, match or export this address or name. A running detector obeys at once."""
    from fedids.intelligence import allowlist

    with confirming():
        allowed = allowlist.allow(state_of(folder), network, reason, confirmed=yes)
    print(
        f"{allowed} is allowed. To undo that: fedids indicators disallow {folder} {shlex.quote(str(allowed))}"
    )


@indicators.command()
def disallow(folder: Folder, network: Network) -> None:
    """Take an address, a network or a name off the allowlist."""
    from fedids.intelligence import allowlist

    if not allowlist.disallow(state_of(folder), network):
        raise FedidsError(f"the allowlist has no line for {network}")


@incidents.command("list")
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
        found, total = Triage(store).cases(store.incidents(which, limit)), store.count(which)
    if as_json:
        print_json(
            [{"title": c.title, **vars(c.incident), "label": c.label, "assignee": c.assignee} for c in found]
        )
    elif found:
        rows = [
            (one.id, one.severity, f"{one.last:{_TIME}}", f"{one.count:,}", one.verdict or "open", title)
            for one, title in ((c.incident, described(c.title, c.incident)) for c in found)
        ]
        print_table(("id", "severity", "last (UTC)", "flows", "verdict", "incident"), rows)
    else:
        say("No incident matches.")
    if total > limit:
        say(f"These are {limit:,} of {total:,}. --limit shows more.")


@incidents.command()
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


@incidents.command()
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
            print(printable(f"   {event.first:{_TIME}}  {event.title}: {event.full_text}"))
        print(f"   incidents: {' '.join(incident.id for incident in host.incidents)}\n")
    if total > limit:
        say(f"These are {limit:,} of {total:,}. --limit shows more.")


@incidents.command()
def history(folder: Folder, limit: Limit = 50, as_json: AsJson = False) -> None:
    """Show who gave which verdict, comment or suppression, the latest first."""
    from fedids.detection.incidents.triage import Triage
    from fedids.detection.store import Store

    with Store(state_of(folder)) as store:
        changes = Triage(store).history(limit=limit)
    if as_json:
        print_json(changes)
    else:
        rows = [(f"{c.time:{_TIME}}", c.author, c.subject, f"{c.words} {c.text}") for c in changes]
        print_table(("time (UTC)", "author", "subject", "change"), rows)
