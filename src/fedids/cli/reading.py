"""The argument and options of every command that reads flows. They map one to one onto `ReadOptions`."""

from pathlib import Path
from typing import Annotated

import typer

Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", help="Files, compressed files, archives, folders, or - for standard input."
    ),
]
LabelColumn = Annotated[
    str | None,
    typer.Option("--label-column", metavar="NAME", help="The column of labels, if it is not 'label'."),
]
Home = Annotated[
    list[str] | None,
    typer.Option(
        "--home", metavar="CIDR", help="One of the site's own networks. Repeat it. Default: the private ones."
    ),
]
LabelFile = Annotated[
    list[Path] | None,
    typer.Option(
        "--label-file",
        metavar="CSV",
        help="Label flows by a table of start, end, address, family. Repeatable.",
    ),
]
AlertLabels = Annotated[
    bool, typer.Option("--alert-labels", help="Label flows by the Suricata alerts or Zeek notices given.")
]
MappingFile = Annotated[
    Path | None,
    typer.Option(
        "--mapping", metavar="TOML", help="Names the fields of a log that no built-in format reads."
    ),
]
Timezone = Annotated[
    str, typer.Option("--timezone", metavar="ZONE", help="The zone of times that are written without one.")
]
DayFirst = Annotated[
    bool | None,
    typer.Option(
        "--day-first/--month-first",
        show_default=False,
        help="How to read 01/02/2024, where nothing else tells.",
    ),
]
Exporter = Annotated[
    list[str] | None,
    typer.Option(
        "--exporter",
        metavar="CIDR[=RATE]",
        help="A router that may send to netflow:// or sflow://, and its sampling rate if it announces none. "
        "Repeat it.",
    ),
]
