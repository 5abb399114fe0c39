"""Works out an input's layout, which is its wrappers and its shape, from its first bytes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.limits import DEEPEST_WRAPPERS
from fedids.flows.shapes import zeek_tsv
from fedids.flows.shapes.header_search import find_table
from fedids.flows.shapes.json_lines import JsonLines, find_json
from fedids.flows.shapes.key_values import KeyValues, find_key_values
from fedids.flows.shapes.lines import BOM, lines_of
from fedids.flows.shapes.shape import FormatHints, Shape
from fedids.flows.shapes.wrappers import (
    SYSLOG_PREFIX,
    FlowTuples,
    JsonDocument,
    LineRewrite,
    OriginalLine,
    Wrapper,
    has_flow_tuples,
    is_document,
)

_JSON_LINE = re.compile(rb'(?m)^(?:\xef\xbb\xbf)?\s*\{\s*"')
_ARFF_WITHOUT_DATA = re.compile(rb"(?ims)^@relation(?!.*^@data)")
# Splunk, Beats, CloudWatch, Fluentd and Wazuh keep the line that they collected in one of these fields.
ORIGINAL = re.compile(r"(?i)(^|\.)(_raw|@?message|event\.original|log|full_log|event)$")


@dataclass(frozen=True)
class RecordLayout:
    wrappers: Sequence[Wrapper]
    """The wrappers to remove, the outermost first."""
    shape: Shape


def unwrap_head(head: bytes, wrappers: Sequence[Wrapper]) -> bytes:
    """Return the records in an input's first bytes, without changing the state of the wrappers."""
    for wrapper in wrappers:
        head = copy(wrapper).unwrap(head)
    return head


def find_layout(head: bytes, hints: FormatHints, depth: int = 0) -> RecordLayout | None:
    """Return the layout of the input that starts with `head`, or None if `head` is too short to show it."""
    start = head[: 1 << 16]
    if not head.strip(BOM + b" \t\r\n") or (b"@" in start[:4096] and _ARFF_WITHOUT_DATA.search(head)):
        return None
    if zeek_tsv.is_zeek_tsv(start):
        fields = zeek_tsv.find_fields(head)
        return RecordLayout([], fields) if fields else None
    if has_flow_tuples(head):
        return _inside([FlowTuples()], head, hints, depth)
    if is_document(head):
        listed = find_json(JsonDocument().unwrap(head), hints)
        return _or_original(RecordLayout([JsonDocument()], listed), head, hints, depth) if listed else None
    if _has_syslog_prefix(start):
        with suppress(FedidsError):
            inner = _inside([LineRewrite(pl.first().str.replace(SYSLOG_PREFIX, "$1"))], head, hints, depth)
            if inner and (hints.header(inner.shape.header) or names_its_fields(inner.shape)):
                return inner
    shape = (find_json(head, hints) if _JSON_LINE.search(start[:4096]) else None) or find_key_values(head)
    return _or_original(
        RecordLayout([], shape) if shape else RecordLayout(*find_table(head, hints)), head, hints, depth
    )


def names_its_fields(shape: Shape) -> bool:
    return isinstance(shape, JsonLines | KeyValues)


def find_again(shape: Shape, records: bytes, hints: FormatHints) -> Shape | None:
    """Return the shape that these later JSON or key=value records have, if they are of a known format."""
    with suppress(FedidsError):
        found = find_json(records, hints) if isinstance(shape, JsonLines) else find_key_values(records)
        return found if found and hints.header(found.header) else None
    return None


def _inside(outer: Sequence[Wrapper], head: bytes, hints: FormatHints, depth: int) -> RecordLayout | None:
    inner = find_layout(unwrap_head(head, outer), hints, depth + 1) if depth < DEEPEST_WRAPPERS else None
    return inner and RecordLayout([*outer, *inner.wrappers], inner.shape)


def _or_original(layout: RecordLayout, head: bytes, hints: FormatHints, depth: int) -> RecordLayout:
    """Return the layout of the original lines if a collector has wrapped a known format, and otherwise
    `layout`.
    """
    header = layout.shape.header
    for key, name in header.written.items():
        # Splunk's own fields are taken from `_raw`, and are often only some of them.
        if name.endswith("_raw") or (ORIGINAL.search(name) and not hints.header(header)):
            with suppress(FedidsError):
                outer = [*layout.wrappers, OriginalLine(layout.shape, key)]
                if (inner := _inside(outer, head, hints, depth)) and hints.header(inner.shape.header):
                    return inner
    return layout


def _has_syslog_prefix(start: bytes) -> bool:
    lines = lines_of(start + b"\n").head(20)
    found = lines.filter(lines != "").str.contains(SYSLOG_PREFIX)
    # If the first line is a header, the time at the start of the others is a column. A first line that was
    # merely cut off still has numbers in it.
    return 2 * found.sum() > len(found) and bool(found[0] or re.search(r"\d[:.]\d", lines[0]))
