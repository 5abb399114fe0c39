"""Reads flow logs of every supported format into one table.

A file passes through these steps: `files` finds and decompresses it, `shapes` cuts its text into cells, one
of the `formats` says what the cells mean, `values` parses them, and `connections` joins routers' records.
`reading` runs the steps for whole files, and `following` for logs that are still being written.
"""

from fedids.flows.field_map import mapped
from fedids.flows.format import Format
from fedids.flows.parser import Parser, open_parser
from fedids.flows.reading import frame_flows, read_flows, salvaged_flows, stream_flows
from fedids.flows.record import (
    ACTIVITY_COLUMNS,
    COMMON,
    NAMES,
    RECORD,
    STATES,
    Flows,
    ReadCounts,
    ReadOptions,
    raise_if_damaged,
)

__all__ = [
    "ACTIVITY_COLUMNS",
    "COMMON",
    "NAMES",
    "RECORD",
    "STATES",
    "Flows",
    "Format",
    "Parser",
    "ReadCounts",
    "ReadOptions",
    "frame_flows",
    "mapped",
    "open_parser",
    "raise_if_damaged",
    "read_flows",
    "salvaged_flows",
    "stream_flows",
]
