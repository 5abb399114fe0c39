"""A paper's figures beside ours, on the terminal and as one offline page."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from fedids.core.storage import write_file
from fedids.reports import charts, pages
from fedids.reports.terminal.summary import plain_table
from fedids.reports.wording import MISSING, decimal, percent, whole

Results = Mapping[str, Any]

_COLUMNS = {"recipe": "its recipe, measured", "defaults": "our defaults"}
_HEADINGS = ("the paper", *_COLUMNS.values())
_UNITS: dict[str, Callable[[float | None], str]] = {
    "percent": percent,
    "fraction": decimal,
    "number": lambda value: decimal(value, 2),
    "whole": whole,
}


def print_reproduction(results: Results, console: Console) -> None:
    console.print(Text(results["paper"], style="bold"), "")
    for title, rows in _tables(results).items():
        table = plain_table(title, "", *_HEADINGS)
        for row in rows:
            table.add_row(*row)
        console.print(table)
    for heading, lines in (("Method", _method(results)), ("What the paper left open", results["choices"])):
        console.print(Text(heading, style="bold"), *(Text(f"- {line}") for line in lines), "", sep="\n")


def write_reproduction(results: Results, folder: Path) -> None:
    page = pages.environment().get_template("reproduction.html")
    html = page.render(
        results=results,
        columns=_HEADINGS,
        tables=_tables(results),
        method=list(_method(results)),
        plots=list(_plots(results)),
    )
    write_file(folder / "report.html", html.encode())


def _tables(results: Results) -> dict[str, list[list[str]]]:
    return {
        title: [
            [row["name"], row["reported"] or MISSING, *(_UNITS[row["unit"]](row[c]) for c in _COLUMNS)]
            for row in rows
        ]
        for title, rows in results["tables"].items()
    }


def _method(results: Results) -> Iterator[str]:
    if quick := results["quick"]:
        yield (
            f"This is a quick run: at most {quick['rows']:,} random rows of each data set, and at most "
            f"{quick['rounds']} rounds of the recipe. Leave out --quick for figures to quote."
        )
    for name, data in results["data"].items():
        part = "the whole set" if data["complete"] else "a subset"
        yield f"{name}: {data['used']:,} of the {data['rows']:,} rows in {', '.join(data['files'])} ({part})."
    yield results["split"]
    seeds = ", ".join(map(str, results["seeds"]))
    yield f"Figures are means over seeds {seeds}." if len(results["seeds"]) > 1 else f"The seed is {seeds}."
    for run, reason in results["stopped"].items():
        yield f"{run} has no figures, because {reason}"


def _plots(results: Results) -> Iterator[charts.Chart]:
    for title, columns in results["curves"].items():
        for measure in ("accuracy", "loss"):
            lines = tuple(
                charts.Line(_COLUMNS[column], colour, *zip(*points, strict=True))
                for (column, rounds), colour in zip(columns.items(), charts.PALETTE, strict=False)
                if (points := [(r["round"], r[measure]) for r in rounds if r[measure] is not None])
            )
            if lines:
                yield charts.over_rounds(f"{title}: validation {measure}", lines, fractions=measure != "loss")
