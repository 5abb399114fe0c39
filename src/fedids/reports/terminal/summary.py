"""The table that ends a run."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedids.core.text import counted, printable
from fedids.reports import judgements, regions, rounds
from fedids.reports.conclusion import conclusion_of
from fedids.reports.overview import Overview
from fedids.reports.sites import added_at, kinds_at, site_results, worst_off
from fedids.reports.wording import MISSING, Metrics, decimal, kinds_in, percent, sentence

_MOST_SITES = 12


def print_summary(metrics: Metrics, console: Console, overview: Overview | None = None) -> None:
    if kinds_in(metrics):
        console.print(_models(metrics))
    if kinds_in(metrics) and metrics["setup"]["test"] == "per-site" and len(metrics["sites"]) > 1:
        console.print(_sites(metrics))
    for note in _notes(metrics, overview):
        console.print(Text(note))


def plain_table(title: str, first: str, *figures: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    table.min_width = len(title)
    table.add_column(first, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _models(metrics: Metrics) -> Table:
    headings = ("accuracy", "F1", "false\npositives", "family\naccuracy", "macro F1")
    table = plain_table("On held-out test rows", "model", *headings)
    for kind in kinds_in(metrics):
        model = metrics["models"][kind]["all"]
        table.add_row(
            kind,
            percent(model["accuracy"]),
            decimal(model["f1"]),
            percent(model["false_positive_rate"]),
            percent(model["family_accuracy"]),
            decimal(model["macro_f1"]),
        )
    return table


def _sites(metrics: Metrics) -> Table:
    sites = site_results(metrics)
    title, kinds = "Accuracy at each site", kinds_at(sites)
    if len(sites) > _MOST_SITES:
        title = f"Accuracy at {_MOST_SITES} of {len(sites):,} sites"
        title += ", those that gained least" if "local" in kinds else ""
    table = plain_table(title, "site", *kinds, "keeps")
    for site in worst_off(sites, _MOST_SITES):
        figures = (percent(site.figure(kind)) for kind in kinds)
        table.add_row(Text(site.name), *figures, site.details["kept"] or MISSING)
    return table


def _notes(metrics: Metrics, overview: Overview | None) -> list[str]:
    history = metrics["rounds"]
    notes = [printable(f"{name}: {words}") for name, words in added_at(metrics, _MOST_SITES).items()]
    # The tables speak for a model that was tested, unless it failed.
    if (conclusion := conclusion_of(metrics, overview)).tone == "bad" or not kinds_in(metrics):
        notes.append(printable(f"{conclusion.headline} {conclusion.facts[0]}"))
    if metrics.get("model_labelled"):
        notes.append("Some rows are model-labelled, by the behaviour detectors, and give no accuracy.")
    if standings := regions.standings(metrics):
        notes.append(f"The sites trained in {counted(len(standings), 'region')}, each with its own ledger.")
    notes += judgements.sentences(metrics)
    if excluded := rounds.exclusions(history):
        named = [f"{entry.site} ({counted(len(entry.rounds), 'round')})" for entry in excluded[:_MOST_SITES]]
        more = f" and {len(excluded) - len(named):,} more" if len(excluded) > len(named) else ""
        notes.append(f"Excluded: {', '.join(named)}{more}.")
    barred = overview.barred if overview else []
    notes += [f"{site.name}: {site.bar}." for site in barred[:_MOST_SITES]]
    if rest := barred[_MOST_SITES:]:
        notes.append(f"Barred too: {counted(len(rest), 'more site')}.")
    if void := [entry["void"] for entry in history if entry["void"]]:
        notes.append(sentence(f"{len(void)} of {counted(len(history), 'round')} void. The last: {void[-1]}"))
    if metrics["backdoor_success"] is not None:
        notes.append(
            f"The backdoor succeeds on {percent(metrics['backdoor_success'], 1)} of triggered flows."
        )
    if privacy := metrics["privacy"]:
        notes.append(f"The shared model spent epsilon {privacy['epsilon']:.3g}, delta {privacy['delta']:g}.")
    if metrics["setup"]["synthetic"]:
        notes.append("This traffic is synthetic: the figures say nothing of quality on a real network.")
    return notes
