"""The command `fedids inspect`, which shows what fedids understands of its input."""

import dataclasses
import json
import logging
import textwrap
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.reading import (
    AlertLabels,
    DayFirst,
    Home,
    LabelColumn,
    LabelFile,
    MappingFile,
    Paths,
    Timezone,
)
from fedids.core.text import listed, printable

if TYPE_CHECKING:
    from fedids.features.inventory import Inventory

_SHOWN = 8


def inspect(
    paths: Paths,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every list in full.")] = False,
    label_column: LabelColumn = None,
    label_file: LabelFile = None,
    alert_labels: AlertLabels = False,
    home: Home = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
    mapping: MappingFile = None,
) -> None:
    """Show what fedids understands of flow logs or tables."""
    from fedids.features.inventory import take_inventory
    from fedids.flows import ReadOptions, salvaged_flows
    from fedids.labelling.reading import labelled_flows

    options = ReadOptions(label_column, label_file, alert_labels, timezone, day_first, mapping=mapping)
    with salvaged_flows(paths, options, partial(labelled_flows, home=home or ())) as flows:
        found = take_inventory(flows)
        print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else _describe(found))
        for warning in found.warnings:
            logging.getLogger("fedids").warning("%s", warning)


def _describe(found: "Inventory") -> str:
    own = [name.partition(".")[2] for name in found.own_columns]
    lines = [
        ("Format", found.format + (f", in {len(found.files)} files" if len(found.files) > 1 else "")),
        ("Rows", f"{found.rows:,} usable, {found.rejected:,} rejected"),
        ("Rejected", _counts(found.reasons)),
        ("Time", f"{found.first} to {found.last}" if found.first else ""),
        ("Common record", ", ".join(found.common_columns)),
        ("Own columns", f"{len(own)}: {listed(own, _SHOWN)}" if own else ""),
        ("Missing", _counts(found.missing)),
        (
            "Labels",
            f"{found.rows - found.unlabelled:,} rows labelled, {found.unlabelled:,} not"
            if found.labels
            else "none. A site with times and addresses labels itself; or pass --label-file",
        ),
        *(
            (f"  {family}", f"{rows:,} ({_counts(found.names[family])})")
            for family, rows in found.labels.items()
        ),
        (
            "Unknown labels",
            f"{listed(found.unknown_labels, _SHOWN)}: counted as attacks" if found.unknown_labels else "",
        ),
    ]
    shown = [(name, printable(text)) for name, text in lines if text]
    return "\n".join(
        textwrap.fill(
            text, 100, initial_indent=f"{name:<16}", subsequent_indent=" " * 16, break_on_hyphens=False
        )
        for name, text in shown
    )


def _counts(counts: dict[str, int]) -> str:
    largest_first = sorted(counts.items(), key=lambda item: -item[1])
    return listed([f"{name}: {count:,}" for name, count in largest_first], _SHOWN)
