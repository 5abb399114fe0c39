"""What the demo found, told on the terminal. Every line comes from its results."""

from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from fedids.detection.incidents import Incident
from fedids.experiments.demo import Live
from fedids.reports.summary import plain_table
from fedids.reports.wording import Metrics, counted, percent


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
    _print_incidents("Incidents in new, unlabelled traffic", live.incidents, metrics, console)
    console.print("Then the sites compared sightings, as keyed tokens and never as addresses.")
    for campaign in live.campaigns:
        sites = ", ".join(campaign.sites)
        console.print(Text.assemble(("Campaign: ", "bold"), f"{campaign.title} ({sites})."))
    if not live.campaigns:
        console.print("They found no campaign.")
    for site, incidents in live.later.items():
        for incident in incidents:
            if incident.notes:
                flows = counted(incident.count, "flow")
                warning = f"{incident.title}, {flows}, {incident.severity}. {' '.join(incident.notes)}"
                console.print(Text.assemble((f"Later, at {site}: ", "bold"), warning))


def _print_incidents(
    title: str, incidents: Mapping[str, list[Incident]], metrics: Metrics, console: Console
) -> None:
    table = plain_table(title, "site", "flows")
    for heading in ("severity", "incident", "learned from"):
        table.add_column(heading)
    for site, found in incidents.items():
        for incident in found:
            teachers = [other for other in metrics["sites"] if incident.family in _attacks_at(metrics, other)]
            source = Text("its own logs" if site in teachers else ", ".join(teachers) or "calibration")
            if teachers and site not in teachers:
                source.stylize("bold green")
            table.add_row(site, f"{incident.count:,}", incident.severity, incident.title, source)
    console.print(table)


def _attacks_at(metrics: Metrics, site: str) -> list[str]:
    return [family for family in metrics["sites"][site]["families"] if family != "benign"]
