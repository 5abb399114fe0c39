"""`fedids campaigns`, `fedids indicators` and `fedids incidents`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.outputs import check_output
from fedids.core.errors import FedidsError
from fedids.core.text import printable

indicators = typer.Typer(help="The addresses that several sites have reported.", no_args_is_help=True)
incidents = typer.Typer(
    help="List a detector's incidents, and mark them true or false.", no_args_is_help=True
)

Folder = Annotated[
    Path, typer.Argument(metavar="DIR", help="A site's folder, or the folder given to detect as --state.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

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
        _print_json([{"title": one.title, **dict(one)} for one in found])
    elif found:
        for one in found:
            listed = f", listed until {one.listed_until:{_TIME}}" if one.listed_until else ", not listed now"
            print(f"{one.title}\n  {one.first:{_TIME}} to {one.last:{_TIME}} UTC")
            print(f"  flows: {', '.join(f'{site} {flows:,}' for site, flows in one.sites.items())}")
            print(f"  token {one.token[:12]}{listed}\n" if one.token else "")
    else:
        _say("There are no campaigns. Sites opt in with `share = true` under [intelligence] in site.toml.")
    for site, notice in read_notices(folder).items():
        _say(f"{site}: {notice}")


@indicators.command("list")
def list_indicators(folder: Folder, as_json: AsJson = False) -> None:
    """Show this site's indicators. One has an address once the site has met it, and until then a token."""
    from fedids.intelligence.indicators import read_indicators

    found = read_indicators(_state_of(folder))
    if as_json:
        _print_json([asdict(one) for one in found])
    elif found:
        rows = [
            (
                one.address or f"token {one.token[:12]}",
                f"{one.expires:{_TIME}}",
                *map(",".join, (one.families, one.sites)),
            )
            for one in found
        ]
        _print_table(("address", "expires (UTC)", "families", "reported by"), rows)
    else:
        _say("There are no indicators. An address is listed for a day after two sites have reported it.")


@indicators.command()
def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="stix or nftables.")] = "stix",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
) -> None:
    """Write the indicators whose address this site has met. This blocks nothing."""
    from fedids.core.storage import write_file
    from fedids.intelligence.exports import EXPORTS
    from fedids.intelligence.indicators import read_indicators

    if format.lower() not in EXPORTS:
        raise FedidsError(f"there is no format '{format}'. Choose from: {', '.join(EXPORTS)}")
    if out:
        check_output("--out", out)
    found = read_indicators(_state_of(folder))
    resolved = [one for one in found if one.address]
    text = EXPORTS[format.lower()](resolved, datetime.now(UTC))
    if out:
        write_file(out, text.encode())
    else:
        print(text, end="")
    unmet = " This site has not met the others' addresses." if len(resolved) < len(found) else ""
    _say(f"Exported {len(resolved):,} of {len(found):,} indicators.{unmet}")


@indicators.command()
def allow(
    folder: Folder,
    network: Annotated[str, typer.Argument(metavar="ADDRESS", help="An address or a network.")],
    reason: Annotated[str, typer.Option(help="A comment for the allowlist.")] = "",
) -> None:
    """Never report, match or export this address. A running detector obeys at once."""
    from fedids.intelligence import allowlist

    state = _state_of(folder)
    allowed = allowlist.allow(state, network, reason)
    print(f"{allowed} is allowed. To undo that, remove its line from {state / allowlist.ALLOWLIST_FILE}")


@incidents.command("list")
def list_incidents(
    folder: Folder,
    severity: Annotated[
        str | None, typer.Option(metavar="NAME", help="low, medium, high or critical.")
    ] = None,
    family: Annotated[str | None, typer.Option(metavar="NAME", help="Such as scan or indicator.")] = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The incident's host.")] = None,
    verdict: Annotated[Mark | None, typer.Option(case_sensitive=False, help="open: not marked yet.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="The most to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show incidents, the most severe first."""
    from fedids.detection.incidents import KINDS
    from fedids.detection.store import Filter, Store

    if family and family.lower() not in KINDS:
        raise FedidsError(f"there is no family '{family}'. Choose from: {', '.join(KINDS)}")
    which = Filter(severity and severity.lower(), family and family.lower(), host, verdict)
    with Store(_state_of(folder)) as store:
        found, total = store.incidents(which, limit), store.count(which)
    if as_json:
        _print_json([{"title": one.title, **vars(one)} for one in found])
    elif found:
        rows = [
            (one.id, one.severity, f"{one.last:{_TIME}}", f"{one.count:,}", one.verdict or "open", one.title)
            for one in found
        ]
        _print_table(("id", "severity", "last (UTC)", "flows", "verdict", "incident"), rows)
    else:
        _say("No incident matches.")
    if total > limit:
        _say(f"These are {limit:,} of {total:,}. --limit shows more.")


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

    state, id, family = _state_of(folder), incident.strip().lower(), family and family.lower()
    if verdict is Mark.open:
        give_verdict(state, id, None, family)
        print("The incident is open again, and its rows are out of the next training.")
    else:
        rows = give_verdict(state, id, "true" if verdict is Mark.true else "false", family)
        print(f"Marked {verdict}. Labelled rows for the next training: {rows:,}.")


def _state_of(folder: Path) -> Path:
    from fedids.deployment.folders import STATE_FOLDER, require_role, role_of
    from fedids.detection.store import FILE_NAME
    from fedids.intelligence.indicators import INDICATORS_FILE

    if role_of(folder):
        require_role(folder, "site")
        return folder / STATE_FOLDER
    for state in (folder, folder / STATE_FOLDER):
        if (state / FILE_NAME).exists() or (state / INDICATORS_FILE).exists():
            return state
    raise FedidsError(f"{folder} is neither a site's folder nor one that was given to detect as --state")


def _print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _print_json(value: object) -> None:
    from fedids.detection.incidents import plain

    print(json.dumps(value, indent=2, default=plain))


def _say(text: str) -> None:
    typer.echo(printable(text), err=True)
