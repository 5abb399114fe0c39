"""Cuts JSON records, one a line, into cells."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import polars as pl

from fedids.flows.limits import MOST_COLUMNS, check_columns
from fedids.flows.shapes.lines import count_byte, lines_of, parse_around_faults, sample_lines
from fedids.flows.shapes.shape import Cells, FormatHints, Header, Needs, key_of, without_prefix

_MOST_BRACKETS = 1_000
_DEEPEST_FIELD = 6
# An object with more fields than this is a table of counters, such as Suricata's statistics.
_MOST_NESTED = 300

Path = tuple[str, ...]


@dataclass(frozen=True)
class JsonLines:
    header: Header
    paths: Mapping[str, tuple[Path, ...]]
    """Where each column may lie.

    For example, `source.ip` is a field of that name, or `ip` inside `source`.
    """
    parent: Path = ()
    """The path of the object that holds the record, such as `_source`. A line without it is ignored."""
    boxed: frozenset[Path] = frozenset()
    """The fields that are lists of one value, as Elasticsearch's `fields` are."""
    separator: str = ","

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells:
        paths = {key: places for key, places in self.paths.items() if needs is None or key in needs}
        read, numeric = partial(self._read, paths), self._numeric(paths, needs or {})
        cells = self._cut_regular(lines, partial(read, numeric=numeric)) if numeric else None
        cells = cells or self._cut_regular(lines, read) or self._cut_carefully(lines, read)
        if not self.parent:
            return cells
        has_parent = cells.table[""]
        is_record = cells.faults.is_not_null().scatter(cells.faults.is_null().arg_true(), has_parent)
        return Cells(cells.table.filter(has_parent).drop(""), cells.faults.filter(is_record))

    def expecting(self, fields: Sequence[str], notes: str | None = None) -> Self:
        more = {key_of(name): name for name in fields if not self.header.has(key_of(name))}
        paths = {
            key: tuple(dict.fromkeys([(*self.parent, *name.split(".")), (*self.parent, name)]))
            for key, name in more.items()
        }
        header = Header({**self.header.written, **more}, unseen=frozenset(more))
        return replace(self, header=header, paths={**self.paths, **paths})

    def _numeric(self, paths: Mapping[str, tuple[Path, ...]], needs: Needs) -> set[Path]:
        """Return the fields that can be read directly as numbers, provided that they hold JSON numbers."""
        textual = [key for key, places in paths.items() if not needs.get(key) or self.boxed & set(places)]
        return {path for places in paths.values() for path in places}.difference(
            *map(paths.__getitem__, textual)
        )

    @staticmethod
    def _cut_regular(chunk: bytes, read: partial[pl.DataFrame]) -> Cells | None:
        if chunk.startswith(b"{"):
            with contextlib.suppress(pl.exceptions.PolarsError):
                if (table := read(chunk)).height == count_byte(chunk, "\n"):
                    return Cells.all_valid(table)
        return None

    @staticmethod
    def _cut_carefully(chunk: bytes, read: partial[pl.DataFrame]) -> Cells:
        lines, line = lines_of(chunk).str.strip_chars("\ufeff \t"), pl.first()
        shallow = line.str.count_matches(r"[\[{]") <= _MOST_BRACKETS
        valid = pl.when(line.str.starts_with("{") & shallow).then(line).str.json_path_match("$").is_not_null()
        fault = pl.when(line == "").then(pl.lit("blank row")).when(~valid).then(pl.lit("not valid JSON"))
        return parse_around_faults(lines, lines.to_frame().select(fault).to_series(), read, "not valid JSON")

    def _read(
        self, paths: Mapping[str, tuple[Path, ...]], chunk: bytes, numeric: Collection[Path] = ()
    ) -> pl.DataFrame:
        """Read the wanted fields. If any are `numeric`, a value of an unexpected type raises an error."""
        schema = _schema([path for places in paths.values() for path in places], numeric)
        records = (
            pl.read_ndjson(chunk, schema=schema, ignore_errors=not numeric)
            if chunk
            else pl.DataFrame(schema=schema)
        )
        found = dict(_columns(records, ()))
        columns = {"": found[self.parent].is_not_null()} if self.parent in found else {}
        for key, places in paths.items():
            values = [
                self._unboxed(p, found[p]) for p in places if p in found and found[p].dtype != pl.Struct
            ]
            first = values[0] if values else pl.repeat(None, records.height, dtype=pl.String, eager=True)
            columns[key] = first.fill_null(values[1]) if values[1:] else first
        if self.parent:
            columns.setdefault("", pl.repeat(True, records.height, eager=True))
        return pl.DataFrame(columns)

    def _unboxed(self, path: Path, values: pl.Series) -> pl.Series:
        return values.str.strip_chars('[]"') if path in self.boxed else values


def _schema(paths: Sequence[Path], numeric: Collection[Path], above: Path = ()) -> dict[str, pl.DataType]:
    """Return the Polars schema of these paths.

    If a name is both a value and an object, its first path decides.
    """
    below: dict[str, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    schema: dict[str, pl.DataType] = {}
    for name, rest in below.items():
        if rest[0]:
            schema[name] = pl.Struct(_schema([path for path in rest if path], numeric, (*above, name)))
        else:
            schema[name] = pl.Float64() if (*above, name) in numeric else pl.String()
    return schema


def _columns(records: pl.DataFrame, above: Path) -> Iterator[tuple[Path, pl.Series]]:
    for values in records:
        yield (*above, values.name), values
        if isinstance(values.dtype, pl.Struct):
            yield from _columns(values.struct.unnest(), (*above, values.name))


def find_json(head: bytes, hints: FormatHints) -> JsonLines | None:
    """Return the shape of these JSON lines, with the fields that a sample of them has, or None."""
    seen: dict[Path, bool] = {}
    for line in sample_lines(head):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line.decode("utf-8-sig", errors="replace")), dict):
                check_columns(len(record))
                seen |= _fields(record, ())
    if not seen:
        return None
    check_columns(sum(len(path) == 1 for path in seen))
    places: dict[str, list[Path]] = {}
    for path in islice(seen, MOST_COLUMNS):
        places.setdefault(".".join(path), []).append(path)
    prefix, header = without_prefix(list(places), hints)
    above = (path[:depth] for path in seen for depth in range(1, len(path)))
    parent = next((path for path in above if ".".join(path) + "." == prefix), ())
    paths = dict(zip(header.written, map(tuple, places.values()), strict=True))
    return JsonLines(header, paths, parent, frozenset(path for path, boxed in seen.items() if boxed))


def _fields(record: Mapping[str, Any], above: Path) -> dict[Path, bool]:
    """Return the path of each single value in the record, and whether that value lies in a list."""
    fields: dict[Path, bool] = {}
    for name, value in record.items():
        if not (name and name.isprintable() and name == name.strip()):
            continue
        if isinstance(value, dict):
            nested = _fields(value, (*above, name)) if len(above) < _DEEPEST_FIELD else {}
            fields |= nested if len(nested) <= _MOST_NESTED else {}
        elif not isinstance(value, list):
            fields[*above, name] = False
        elif above and len(value) == 1 and not isinstance(value[0], dict | list):
            fields[*above, name] = True
    return fields
