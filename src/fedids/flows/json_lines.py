"""JSON records, one a line or as one array."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from fedids.flows.format import Format, Header, key_of
from fedids.flows.limits import check_columns
from fedids.flows.lines import count_byte, lines_of, parse_around_faults
from fedids.flows.mapping import Cells

_SAMPLED_RECORDS = 100
_MOST_BRACKETS = 1_000
# A nested object is followed by a key or a brace, and a record by another record or the array's end.
_RECORD_END = re.compile(rb"\}(?:[\s,\]\[]*+(?=\{)|[\s,]*+\]\s*+\Z)|\n\}")


@dataclass(frozen=True)
class JsonLines:
    header: Header
    """Names are paths, as `parent/child` where nested."""
    separator: str = ","
    preamble: bytes = b""

    def cut(self, chunk: bytes, numeric: Collection[str] = ()) -> Cells:
        if chunk.startswith(b"{"):
            with contextlib.suppress(pl.exceptions.PolarsError):
                table = self._read(chunk)
                if table.height == count_byte(chunk, "\n"):
                    return Cells.sound(table)
        lines, line = lines_of(chunk).str.strip_chars("\ufeff \t"), pl.first()
        shallow = line.str.count_matches(r"[\[{]") <= _MOST_BRACKETS
        valid = pl.when(line.str.starts_with("{") & shallow).then(line).str.json_path_match("$").is_not_null()
        fault = pl.when(line == "").then(pl.lit("blank row")).when(~valid).then(pl.lit("not valid JSON"))
        return parse_around_faults(
            lines, lines.to_frame().select(fault).to_series(), self._read, "not valid JSON"
        )

    def _read(self, chunk: bytes) -> pl.DataFrame:
        if not chunk:
            return pl.DataFrame(schema=dict.fromkeys(self.header.written, pl.String))
        paths = {key: path.partition("/") for key, path in self.header.written.items()}
        records = pl.read_ndjson(chunk, schema=_schema(paths.values()), ignore_errors=True)
        return pl.DataFrame(
            {
                key: records[parent].struct.field(child) if child else records[parent]
                for key, (parent, _, child) in paths.items()
            }
        )


def _schema(paths: Iterable[tuple[str, str, str]]) -> Mapping[str, pl.DataType]:
    children: dict[str, list[str]] = {}
    for parent, _, child in paths:
        children.setdefault(parent, []).extend([child] if child else [])
    return {
        parent: pl.Struct(dict.fromkeys(names, pl.String)) if names else pl.String()
        for parent, names in children.items()
    }


def find_json(head: bytes, formats: Sequence[Format], activity: bool = False) -> JsonLines | None:
    """The fields of the first records, and those that their format may leave out."""
    names: dict[str, None] = {}
    for line in head.split(b"\n", _SAMPLED_RECORDS)[:-1]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line.decode("utf-8-sig", errors="replace")), dict):
                names |= {name: None for name, value in record.items() if _is_plain(name, value)}
    if not names:
        return None
    check_columns(len(names))
    header = Header.of(names)
    format = next((f for f in formats if f.json_fields and f.recognises(header)), None)
    expected = [*format.json_fields, *(format.name_fields if activity else ())] if format else []
    parents = {path.partition("/")[0] for path in expected if "/" in path}
    seen = [name for name in names if name not in parents]
    return JsonLines(Header.of([*seen, *(path for path in expected if not header.has(key_of(path)))]))


def _is_plain(name: str, value: object) -> bool:
    return (
        "/" not in name and name.isprintable() and name == name.strip() and not isinstance(value, dict | list)
    )


def array_as_lines(text: bytes) -> tuple[bytes, bytes]:
    """The complete objects in part of a JSON array, one a line, and the rest."""
    *objects, rest = _RECORD_END.split(text)
    lines = (part.translate(None, b"\r\n").lstrip(b"\xef\xbb\xbf[], \t") + b"}\n" for part in objects)
    return b"".join(lines), rest
