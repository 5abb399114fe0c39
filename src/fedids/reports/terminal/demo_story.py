"""What the demo found, told on the terminal. Every line comes from its results."""

from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from fedids.core.text import counted
from fedids.detection.run import Summary
from fedids.reports.terminal.hosts import print_hosts
from fedids.reports.terminal.summary import plain_table
from fedids.reports.wording import MISSING, Metrics, percent
from fedids.simulation.demo import Live, incident_of

_FIRST_SITE = "south"


def print_alone(alone: Mapping[str, Summary], console: Console) -> None:
    run = alone[_FIRST_SITE]
    console.print(
        f"One site, {_FIRST_SITE}, starts alone, with no labels and no model. This is what "
        f"`fedids detect` finds in its {run.counts.rows:,} synthetic flows:\n"
    )
    print_hosts(run.incidents, console)


def print_gains(metrics: Metrics, console: Console) -> None:
    title = "Attack flows caught, of all five families, on the next day's traffic"
    table = plain_table(title, "site", "alone", "federated")
    table.add_column("its own logs held only")
    for site in metrics["sites"]:
        recalls = (
            percent(metrics["models"][kind]["sites"][site]["recall"], 1) for kind in ("local", "federated")
        )
        table.add_row(site, *recalls, ", ".join(_attacks_at(metrics, site)))
    console.print(table)


def print_live(live: Live, metrics: Metrics, console: Console) -> None:
    _print_attacks(live, metrics, console)
    alarms = live.false_alarms
    console.print(
        f"There {'was' if len(alarms) == 1 else 'were'} also {counted(len(alarms), 'false alarm')} "
        f"of medium severity or above, on {sum(one.count for one in alarms):,} of the sites' "
        f"{live.flows:,} flows.\n"
    )
    console.print(
        "Then the sites compared sightings as tokens, which the coordinator cannot read. A scan can be "
        "forged, so only completed connections count."
    )
    for campaign in live.campaigns:
        sites = ", ".join(campaign.sites)
        console.print(Text.assemble(("Campaign: ", "bold"), f"{campaign.title} ({sites})."))
    if not live.campaigns:
        console.print("They found no campaign.")
    for site, run in live.after.items():
        if warned := [one for one in run.incidents if one.notes]:
            largest = max(warned, key=lambda one: one.count)  # the model may flag some of the same flows
            flows = counted(largest.count, "flow")
            warning = f"{flows} raised an incident of {largest.severity} severity.\n  {largest.notes[0]}"
            console.print(Text.assemble((f"Later, at {site}: ", "bold"), warning))


def _print_attacks(live: Live, metrics: Metrics, console: Console) -> None:
    """Print a row for each attack that was planted, so that one that was missed shows too."""
    table = plain_table("Attacks in unlabelled traffic, and the severity of their incidents", "site")
    for heading in ("attack", "alone, no model", "with the shared model", "learned from"):
        table.add_column(heading)
    for site, attacks in live.planted.items():
        for attack in attacks:
            alone, joined = (incident_of(attack, attacks, runs[site]) for runs in (live.alone, live.before))
            teachers = [other for other in metrics["sites"] if attack.family in _attacks_at(metrics, other)]
            source = "its own logs" if site in teachers else Text(", ".join(teachers), "bold green")
            table.add_row(
                site,
                attack.family,
                alone.severity if alone else "not named",
                f"{joined.severity}, {counted(joined.count, 'flow')}"
                if joined
                else Text("missed", "bold red"),
                source if joined and joined.model else MISSING,
            )
    console.print(table)


def _attacks_at(metrics: Metrics, site: str) -> list[str]:
    return [family for family in metrics["sites"][site]["families"] if family != "benign"]
