"""Writing report.html, which shows all that a run measured in one file that needs no network."""

import json
from datetime import UTC, datetime
from pathlib import Path

from fedids.core.storage import write_file
from fedids.core.times import utc
from fedids.ledger.store import LEDGER_FILE
from fedids.reports import charts, regions, rounds
from fedids.reports.charts import KIND_COLOURS, Chart, Line, Series
from fedids.reports.conclusion import conclusion_of, conclusion_of_training, doubt_of
from fedids.reports.overview import Overview, read_overview
from fedids.reports.pages import environment
from fedids.reports.sites import as_given, comparison, kinds_at, site_results, worst_off
from fedids.reports.wording import KINDS, Metrics, in_family_order, kinds_in

REPORT_FILE = "report.html"
_MOST_ROWS = 40


def write_report(run_folder: Path | str) -> Path:
    """Write RUN/report.html from RUN/metrics.json, and check the run's ledger if it is there."""
    folder = Path(run_folder)
    source, path = folder / "metrics.json", folder / REPORT_FILE
    finished = utc(source.stat().st_mtime)
    overview = read_overview(folder / LEDGER_FILE) if (folder / LEDGER_FILE).exists() else None
    text = render_report(json.loads(source.read_bytes()), folder.resolve().name, finished, overview)
    write_file(path, text.encode())
    return path


def write_stopped_report(run_folder: Path | str) -> Path:
    """Write the report of a run that ended without a model to test, from its ledger."""
    folder = Path(run_folder)
    overview = read_overview(folder / LEDGER_FILE)
    history, path = overview.history, folder / REPORT_FILE
    page = environment().get_template("report_stopped.html")
    text = page.render(
        name=folder.resolve().name,
        finished=datetime.now(UTC),
        conclusion=doubt_of(overview, finished=False) or conclusion_of_training(overview),
        rounds=history,
        most_rows=_MOST_ROWS,
        attackers=[],
        bars={site.name: site.bar for site in overview.barred},
        exclusions=rounds.exclusions(history),
        charts=[*rounds.convergence(history), *rounds.safety(history)],
    )
    write_file(path, text.encode())
    return path


def render_report(
    metrics: Metrics, name: str, finished: datetime | None = None, overview: Overview | None = None
) -> str:
    metrics = as_given(metrics)
    overall = {kind: metrics["models"][kind]["all"] for kind in kinds_in(metrics)}
    families = in_family_order(family for model in overall.values() for family in model["family_recall"])
    sites, history = site_results(metrics), metrics["rounds"]
    traffic = {
        "raw data": sum(entry["raw_bytes"] for entry in metrics["data"]),
        "sent by sites": sum(entry["bytes_up"] for entry in history),
        "sent to sites": sum(entry["bytes_down"] for entry in history),
    }
    page = environment().get_template("report.html")
    return page.render(
        metrics,
        name=name,
        finished=finished or datetime.now(UTC),
        conclusion=conclusion_of(metrics, overview),
        usable=metrics.get("usable", True),
        bars={site.name: site.bar for site in overview.barred} if overview else {},
        most_rows=_MOST_ROWS,
        meanings=KINDS,
        colours=KIND_COLOURS,
        overall=overall,
        families=families,
        all_sites=sites,
        shown_sites=worst_off(sites, _MOST_ROWS),
        site_kinds=kinds_at(sites),
        site_charts=[comparison(sites, "accuracy", "Accuracy"), comparison(sites, "macro_f1", "Macro F1")],
        error_charts=[_family_recall(overall, families), _precision_recall(metrics["precision_recall"])],
        convergence=rounds.convergence(history),
        safety_charts=rounds.safety(history),
        exclusions=rounds.exclusions(history),
        regions=regions.standings(metrics),
        investigation=metrics.get("investigation"),
        missed=regions.attackers_never_excluded(metrics),
        traffic=traffic,
        traffic_chart=charts.sizes(
            "Bytes, over all sites and rounds", traffic, (charts.NEUTRAL, *charts.PALETTE)
        ),
    )


def _family_recall(overall: dict[str, Metrics], families: list[str]) -> Chart | None:
    series = [
        Series(kind, KIND_COLOURS[kind], [model["family_recall"].get(family) for family in families])
        for kind, model in overall.items()
    ]
    return charts.bars("Recall by family", families, series) if families else None


def _precision_recall(curves: Metrics) -> Chart | None:
    lines = [
        Line(kind, colour, tuple(curves[kind]["recall"]), tuple(curves[kind]["precision"]))
        for kind, colour in KIND_COLOURS.items()
        if curves.get(kind, {}).get("recall")
    ]
    return (
        charts.precision_against_recall("Precision against recall, attack or benign", lines)
        if lines
        else None
    )
