"""A study's table, and two runs side by side, for a terminal."""

from collections.abc import Mapping
from typing import Any

import polars as pl
from rich.console import Console
from rich.text import Text

from fedids.core.text import printable
from fedids.reports.terminal.summary import plain_table
from fedids.reports.wording import MISSING

# Each figure's heading, its scale, and its decimal places.
_FIGURES = {
    "accuracy": ("accuracy, %", 100, 2),
    "f1": ("F1", 1, 3),
    "false_positive_rate": ("false positives, %", 100, 2),
    "family_accuracy": ("family accuracy, %", 100, 2),
    "macro_f1": ("macro F1", 1, 3),
}
_IN_A_STUDY = ("accuracy", "family_accuracy", "macro_f1")


def _number(figure: str, value: float | None, sign: str = "") -> str:
    _, scale, places = _FIGURES[figure]
    return MISSING if value is None else f"{scale * value:{sign}.{places}f}"


def print_study(study: pl.DataFrame, console: Console) -> None:
    keys = study.columns[: study.columns.index("kind") + 1]
    headings = (_FIGURES[figure][0] for figure in _IN_A_STUDY)
    table = plain_table(
        "Mean ± standard deviation over the seeds", printable(", ".join(keys)), "runs", *headings
    )
    for row in study.iter_rows(named=True):
        cells = (
            _number(f, row[f]) + ("" if row[f"{f}_sd"] is None else f" ± {_number(f, row[f'{f}_sd'])}")
            for f in _IN_A_STUDY
        )
        runs = f"{row['runs']}" + (f" ({row['stopped']} stopped)" if row["stopped"] else "")
        table.add_row(Text(printable(", ".join(row[key] for key in keys))), runs, *cells)
    console.print(table)


def print_comparison(comparison: Mapping[str, Any], console: Console) -> None:
    settings = plain_table("Settings that differ", "setting", "first", "second")
    for key, values in comparison["settings"].items():
        settings.add_row(
            *(Text(printable(MISSING if cell is None else str(cell))) for cell in (key, *values))
        )
    console.print(settings if settings.rows else "The settings are the same.")
    table = plain_table("On held-out test rows", "model, figure", "first", "second", "change")
    for kind, figures in comparison["figures"].items():
        for figure, (first, second) in figures.items():
            cells = _number(figure, first), _number(figure, second), _number(figure, second - first, "+")
            table.add_row(Text(f"{kind}, {_FIGURES[figure][0]}"), *cells)
    console.print(table)
    if not comparison["same_test_rows"]:
        console.print("The runs were tested on different rows, which explains some of any change.")
