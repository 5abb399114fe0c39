"""What the demo found, told on the terminal. Every line comes from its results."""

from rich.console import Console
from rich.text import Text

from fedids.core.text import counted
from fedids.reports.summary import plain_table
from fedids.reports.wording import MISSING, Metrics, percent
from fedids.simulation.demo import Live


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
        f"There {'was' if len(alarms) == 1 else 'were'} also {counted(len(alarms), 'false alarm')}, "
        f"on {sum(one.count for one in alarms):,} of the sites' {live.flows:,} flows.\n"
    )
    console.print("Then the sites compared sightings, as keyed tokens and never as addresses.")
    for campaign in live.campaigns:
        sites = ", ".join(campaign.sites)
        console.print(Text.assemble(("Campaign: ", "bold"), f"{campaign.title} ({sites})."))
    if not live.campaigns:
        console.print("They found no campaign.")
    for site, run in live.after.items():
        if warned := [one for one in run.incidents if one.notes]:
            flows = counted(sum(one.count for one in warned), "flow")
            warning = f"{flows} raised an incident of {warned[0].severity} severity.\n  {warned[0].notes[0]}"
            console.print(Text.assemble((f"Later, at {site}: ", "bold"), warning))


def _print_attacks(live: Live, metrics: Metrics, console: Console) -> None:
    """A row for each attack that was put in, so that one that was missed shows too."""
    table = plain_table("Incidents in new, unlabelled traffic", "site", "flows")
    for heading in ("severity", "incident", "learned from"):
        table.add_column(heading)
    for site, attacks in live.planted.items():
        for attack in attacks:
            found = max(live.incidents_of(site, attack), key=lambda one: one.count, default=None)
            if found is None:
                table.add_row(site, "0", MISSING, Text(f"missed: {attack.family}", "bold red"), MISSING)
                continue
            teachers = [other for other in metrics["sites"] if found.family in _attacks_at(metrics, other)]
            others = Text(", ".join(teachers), "bold green") if teachers else "calibration"
            source = "its own logs" if site in teachers else others
            table.add_row(site, f"{found.count:,}", found.severity, found.title, source)
    console.print(table)


def _attacks_at(metrics: Metrics, site: str) -> list[str]:
    return [family for family in metrics["sites"][site]["families"] if family != "benign"]
