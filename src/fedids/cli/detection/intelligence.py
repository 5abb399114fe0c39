"""The commands `fedids campaigns`, `fedids gain` and `fedids indicators`."""

import shlex
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.confirming import Yes, confirming
from fedids.cli.outputs import check_output
from fedids.cli.state import AsJson, Folder, Limit, print_json, print_table, say, say_if_more, state_of
from fedids.core.errors import FedidsError
from fedids.core.times import TO_THE_MINUTE, in_words

indicators = typer.Typer(
    help="The addresses, names and TLS clients that sites have shared.", no_args_is_help=True
)

Network = Annotated[
    str, typer.Argument(metavar="ADDRESS|NAME", help="An address, a network, a name or '*.DOMAIN'.")
]
Published = Annotated[str, typer.Argument(metavar="ADDRESS|NAME", help="One address, or one exact name.")]


def campaigns(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A coordinator's folder, or a run's.")],
    as_json: AsJson = False,
) -> None:
    """Show the attacks that several sites have seen in the last 30 days."""
    from fedids.deployment.folders import require_role, role_of
    from fedids.intelligence.exchange.campaigns import last_compared, read_campaigns
    from fedids.intelligence.exchange.correlator import read_notices
    from fedids.ledger.store import LEDGER_FILE

    if role_of(folder) or not (folder / LEDGER_FILE).exists():
        require_role(folder, "coordinator")
    found = read_campaigns(folder)
    if as_json:
        print_json([{"title": one.title, **dict(one)} for one in found])
    elif found:
        for one in found:
            listed = (
                f", listed until {one.listed_until:{TO_THE_MINUTE}}"
                if one.listed_until
                else ", not listed now"
            )
            print(f"{one.title}\n  {one.first:{TO_THE_MINUTE}} to {one.last:{TO_THE_MINUTE}} UTC")
            print(f"  flows: {', '.join(f'{site} {flows:,}' for site, flows in one.sites.items())}")
            print(f"  token {one.token[:12]}{listed}\n" if one.token else "")
    else:
        finding = "There are no campaigns" if last_compared(folder) else "No sightings have been compared yet"
        say(f"{finding}. Sites opt in with `share = true` under [intelligence] in site.toml.")
    for site, notice in read_notices(folder).items():
        say(f"{site}: {notice}")


def gain(folder: Folder, limit: Limit = 50, as_json: AsJson = False) -> None:
    """Show the hosts that the federation named before this site's own detectors did, and how much sooner."""
    from fedids.intelligence.gain_report import read_gain

    report = read_gain(state_of(folder))
    if as_json:
        print_json(report)
        return
    print(*report.summary, sep="\n")
    if rows := [
        (one.title, f"{one.named:{TO_THE_MINUTE}}", one.named_by, one.outcome, one.verdict, one.incident)
        for one in report.hosts[:limit]
    ]:
        print()
        print_table(("host", "named (UTC)", "by", "gain", "verdict", "incident"), rows)
        say("Minutes are measured by the times in the logs, and are never rounded up.")
    say_if_more(limit, len(report.hosts))


@indicators.command("list")
def list_indicators(folder: Folder, as_json: AsJson = False) -> None:
    """Show what is listed at this site, and what other sites have published on their word alone."""
    from fedids.intelligence.indicators import read_indicators

    found = read_indicators(state_of(folder))
    if as_json:
        print_json([asdict(one) for one in found])
    elif found:
        rows = [
            (
                one.subject or f"token {str(one.token)[:12]}",
                f"{one.expires:{TO_THE_MINUTE}}",
                ("suspected " if one.suspected else "") + (",".join(one.families) or "-"),
                ",".join(one.sites) if one.token else f"{one.sites[0]} alone: {one.reason}",
            )
            for one in found
        ]
        print_table(("indicator", "expires (UTC)", "families", "reported by"), rows)
    else:
        say("There are no indicators. An address is listed for a day after two sites have reported it.")


@indicators.command()
def publish(
    folder: Folder,
    subject: Published,
    reason: Annotated[str, typer.Option(help="What you saw. The other sites read this.")],
    days: Annotated[int, typer.Option(metavar="N", help="How long it lasts, from 1 to 7.")] = 3,
    yes: Annotated[bool, typer.Option("--yes", help="Accept that this names your site.")] = False,
) -> None:
    """Warn the sites that have opted in, on this site's word alone. Every member learns that it was you."""
    from fedids.deployment.response import site_settings_of
    from fedids.intelligence import publishing

    state = state_of(folder)
    if not (settings := site_settings_of(state)):
        raise FedidsError(f"{folder} is not a site's folder, and only a federation's site can publish")
    with confirming():
        entry = publishing.publish(state, settings.intelligence, subject, reason, days, confirmed=yes)
    print(f"The next exchange publishes {entry.subject}, until {in_words(entry.until)}.")
    print(f"{publishing.NAMES_THE_SITE}.")
    print(f"To withdraw it: fedids indicators withdraw {shlex.quote(str(folder))} {entry.subject}")


@indicators.command()
def withdraw(folder: Folder, subject: Published) -> None:
    """Take back an indicator that this site has published."""
    from fedids.intelligence import publishing

    print(f"The next exchange withdraws {publishing.withdraw(state_of(folder), subject)}.")


@indicators.command()
def published(folder: Folder, as_json: AsJson = False) -> None:
    """Show the indicators that this site has published, and what is left of today's quota."""
    from fedids.intelligence.publishing import read_published

    own, now = read_published(state_of(folder)), time.time()
    if as_json:
        print_json([one.model_dump(exclude={"withdrawn"}) for one in own.live(now)])
    elif rows := [
        (one.subject, f"{one.until:{TO_THE_MINUTE}}", one.author, one.reason) for one in own.live(now)
    ]:
        print_table(("indicator", "expires (UTC)", "author", "reason"), rows)
    say(f"This site has {len(own.live(now))} published, and may publish {own.left_today(now)} more today.")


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
    exported = [one for one in read_exports(state_of(folder)) if one.address or format.lower() == "stix"]
    text = EXPORTS[format.lower()](exported, datetime.now(UTC))
    if out:
        write_file(out, text.encode())
    else:
        print(text, end="")
    rest = ""
    if len(exported) < len(found):
        rest = " The others have fewer witnesses than export_witnesses, or do not fit the format."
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
