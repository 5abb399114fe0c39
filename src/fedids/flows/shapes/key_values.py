"""Cuts lines of key=value pairs, as firewalls write them, into cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fedids.flows.limits import check_columns
from fedids.flows.shapes.lines import lines_of, sample_lines
from fedids.flows.shapes.shape import Cells, Header, Needs, key_of

# A value is quoted, or quoted again by a CSV export, or a date and a time, or a word.
_PAIR = r'[A-Za-z_][\w.-]*=(?:""[^"\s,][^"]*""|"(?:[^"\\]|\\.)*"|\d{4}-\d\d-\d\d \d\d:[\d:.]+|[^\s,;"|]*)'
_FEWEST_PAIRS = 4


@dataclass(frozen=True)
class KeyValues:
    header: Header
    separator: str = ","

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells:
        names = {key: name for key, name in self.header.written.items() if needs is None or key in needs}
        written = lines_of(lines)
        pairs = written.str.extract_all(_PAIR)
        valid = pairs.list.len() >= 2
        faults = pl.select(
            pl.when(written.str.strip_chars() == "")
            .then(pl.lit("blank row"))
            .when(~valid)
            .then(pl.lit("no key=value pairs"))
        ).to_series()
        found = _split(pairs.filter(valid)).filter(pl.col("name").is_in(list(names.values())))
        by_name = found.unique(["row", "name"], keep="first", maintain_order=True).partition_by(
            "name", as_dict=True
        )
        columns = {key: pl.repeat(None, int(valid.sum()), dtype=pl.String, eager=True) for key in names}
        for key, name in names.items():
            if (values := by_name.get((name,))) is not None:
                columns[key].scatter(values["row"], values["value"])
        return Cells(pl.DataFrame(columns), faults)

    def expecting(self, fields: Sequence[str], notes: str | None) -> Self:
        more = {key_of(name): name for name in fields if not self.header.has(key_of(name))}
        return replace(self, header=Header({**self.header.written, **more}, unseen=frozenset(more)))


def find_key_values(head: bytes) -> KeyValues | None:
    """Return the shape of these lines if most of them consist of pairs, and otherwise None."""
    lines = lines_of(b"\n".join(sample_lines(head)) + b"\n")
    lines = lines.filter(lines != "")
    pairs = lines.str.extract_all(_PAIR)
    covered = 2 * pairs.list.join("").str.len_bytes() > lines.str.len_bytes()
    pairs = pairs.filter(covered & (pairs.list.len() >= _FEWEST_PAIRS))
    if 2 * len(pairs) <= len(lines):
        return None
    names = _split(pairs)["name"].unique(maintain_order=True)
    check_columns(len(names))
    return KeyValues(Header.of(names))


def _split(pairs: pl.Series) -> pl.DataFrame:
    parts = pl.col("pair").str.splitn("=", 2).struct
    return (
        pairs.to_frame("pair")
        .with_row_index("row")
        .explode("pair")
        .select("row", name=parts[0], value=parts[1].str.strip_chars('"'))
    )
