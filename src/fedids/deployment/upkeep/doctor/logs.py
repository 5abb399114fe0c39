"""Checks of the logs that a site or a detector reads. Only the start of each path is read."""

import glob
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, cast

from fedids.core.errors import FedidsError
from fedids.deployment.upkeep.doctor.results import Remarks
from fedids.features.inventory import Inventory, take_inventory
from fedids.flows import ReadOptions, stream_flows
from fedids.flows.files.sources import walk

_SAMPLE_ROWS = 20_000
_REJECTED_SHARE = 0.1
_AHEAD = timedelta(minutes=30)
PLACED = {"start", "src_ip", "dst_ip"}


def sample(paths: Sequence[Path], options: ReadOptions) -> Inventory:
    for path in paths:
        for file in walk(path) if path.is_dir() else [path]:
            if file.exists() and not os.access(file, os.R_OK):
                raise FedidsError(f"this user cannot read {file}. Add it to the file's group.")
            if file.exists() and not file.is_file():
                raise FedidsError(
                    f"{file} is a pipe or a device, and to read it would take flows away. Name a file."
                )
    batches, rows = [], 0
    with closing(cast(Any, stream_flows(paths, replace(options, quiet=True)))) as stream:
        for flows in stream:
            batches.append(flows)
            if (rows := rows + flows.counts.rows + flows.counts.rejected) >= _SAMPLE_ROWS:
                break
    return take_inventory(batches)


def check_sample(name: object, found: Inventory) -> Remarks:
    if found.rejected > _REJECTED_SHARE * (found.rows + found.rejected):
        yield (
            "problem",
            f"{name}: {found.rejected:,} of the first {found.rows + found.rejected:,} records are unusable "
            f"({', '.join(found.reasons)}). See `fedids inspect`.",
        )
    elif found.last and datetime.fromisoformat(found.last).replace(tzinfo=UTC) > datetime.now(UTC) + _AHEAD:
        yield (
            "problem",
            f"{name} has flows from the future, up to {found.last[:16]} UTC. Set its time zone, or correct "
            "the sensor's clock or this one.",
        )
    else:
        yield "ok", f"{name} is read as {found.format}"
    for warning in found.warnings:
        yield "problem", warning


def check_logs(paths: Sequence[Path], options: ReadOptions) -> Remarks:
    """Check that a detector can read these paths, which may be patterns."""
    for path in paths:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        try:
            found = sample(matches or [path.absolute()], replace(options, activity=True))
        except FedidsError as error:
            yield "problem", str(error)
            continue
        yield from check_sample(path, found)
        if found.rows and not PLACED.issubset(found.common_columns):
            yield "note", f"{path} lacks times or addresses, so only a model can judge its flows."
