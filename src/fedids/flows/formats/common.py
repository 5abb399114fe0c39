"""Reads the common record itself, as `fedids convert` writes it."""

from collections.abc import Sequence

import polars as pl

from fedids.flows.format import Columns, Format
from fedids.flows.formats import table
from fedids.flows.record import COMMON, STATES, ReadOptions
from fedids.flows.shapes.shape import Header, key_of
from fedids.flows.values.cells import address, number, protocol, text, time

FORMULA_START = r"[=+\-@\t\r]"


def reading_columns_of(formats: Sequence[Format]) -> Format:
    """Return the common format. It also restores the names and types of these formats' own columns."""
    categories = {format.name: format.categories for format in formats}

    def own_columns(header: Header) -> dict[str, str]:
        parts = {key: name.lower().partition(".") for key, name in header.written.items()}
        known = [*categories, table.NAME]
        return {key: f"{of}.{key_of(name)}" for key, (of, _, name) in parts.items() if name and of in known}

    def recognises(header: Header) -> bool:
        if header.has("duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes"):
            return True
        return bool(own := own_columns(header)) and all(
            key in own or key in (*COMMON, "row") for key in header.written
        )

    def columns(header: Header, options: ReadOptions) -> Columns:
        own = own_columns(header)
        columns = _record()
        for key, name in own.items():
            format_name, _, column = name.partition(".")
            if format_name != table.NAME:
                categorical = column in categories[format_name]
            else:
                categorical = table.is_category(name, header.sample[key], options)
            columns[name] = _unescaped(text(key)) if categorical else number(key)
        others = [key for key in header.written if key not in own and key not in COMMON]
        return columns | table.features(header, options, others) | table.labelled(header)

    return Format("common", recognises, columns)


def _record() -> Columns:
    state = text("state").str.to_lowercase()
    return {
        **{name: number(name) for name, dtype in COMMON.items() if dtype.is_numeric()},
        "start": time("start"),
        "src_ip": _unescaped(address("src_ip")),
        "dst_ip": _unescaped(address("dst_ip")),
        "protocol": protocol("protocol"),
        "state": pl.when(state.is_in(STATES)).then(state),
        "uid": _unescaped(text("uid")),
    }


def _unescaped(cell: pl.Expr) -> pl.Expr:
    """Remove the apostrophe that `convert` puts before text that a spreadsheet would run as a formula."""
    return cell.str.replace(f"^'({FORMULA_START})", "$1")
