"""Turns cells into rows of `NAMES`, for each kind of record in which a format finds names."""

from collections.abc import Sequence

import polars as pl

from fedids.flows.format import NameRecords
from fedids.flows.names.answers import Queries
from fedids.flows.names.hosts import answered_addresses, domain_name, host_name, proxied_address
from fedids.flows.names.leases import Leases
from fedids.flows.record import NAMES, NO_NAMES
from fedids.flows.shapes.shape import Cells, Header, Needs, all_needs
from fedids.flows.values.cells import Locale, convert_cells, inputs_of

_NULLS = {name: pl.lit(None, dtype) for name, dtype in NAMES.items()}
_PORT = pl.col("client_port", "dst_port")
_VALID_PORTS = pl.when(_PORT.is_between(0, 65_535)).then(_PORT).cast(pl.Int32)
_TYPES = {"time": NAMES["start"], "number": pl.Float64(), "truth": pl.Boolean()}
_CONTROL_COLUMNS = ("transaction", "is_answer")

Found = list[tuple["_Kind", pl.Series]]
"""The kinds of record in a batch, each with a mask of its records."""


class NameReader:
    """Reads the names of one input.

    The cells for a kind of record are cut only once the log has shown such a record, so unused kinds cost
    almost nothing.
    """

    def __init__(self) -> None:
        self._kinds: list[_Kind] = []
        self._marks: list[tuple[str, str]] = []
        self._queries, self._leases = Queries(), Leases()
        self._named: set[str] = set()

    def expect(self, records: Sequence[NameRecords], header: Header) -> None:
        """Read these kinds of record from now on."""
        self._kinds = [_Kind(one, header) for one in records]
        self._marks = inputs_of(one.where for one in records)

    @property
    def needs(self) -> Needs:
        return all_needs(kind.needs for kind in self._kinds)

    def reads(self, key: str) -> bool:
        return any(key == one for kind in self._kinds for _, one in kind.inputs)

    def find(self, cells: Cells, locale: Locale) -> Found:
        """Return the kinds of record in these cells.

        From now on, `needs` includes all cells of those kinds.
        """
        filled = {values.name for values in cells.table if values.count()}
        kinds = [kind for kind in self._kinds if any(key in filled for _, key in kind.marks)]
        if not kinds:
            return []
        marks = _converted(cells.table, self._marks, locale, cells.trimmed)
        tests = (kind.records.where.fill_null(False).alias(str(n)) for n, kind in enumerate(kinds))
        found = [(kind, own) for kind, own in zip(kinds, marks.select(tests), strict=True) if own.any()]
        for kind, _ in found:
            kind.was_seen = True
        return found

    def add(self, cells: Cells, found: Found, locale: Locale) -> pl.DataFrame:
        parts, is_paired = [], False
        for kind, own in found:
            rows = kind.read(cells, own, locale)
            is_paired = is_paired or "transaction" in rows
            parts.append(self._finished(rows, kind.records))
        if not parts:
            return NO_NAMES
        rows = pl.concat(parts)
        if is_paired or parts[1:]:
            rows = rows.sort("start" if is_paired else "position", maintain_order=True)
        return rows.drop("position")

    def flush(self) -> pl.DataFrame:
        """Return the DNS queries that have had no answer."""
        return self._queries.flush()

    def _finished(self, rows: pl.DataFrame, records: NameRecords) -> pl.DataFrame:
        if rows["name"].count():
            self._named.add(records.kind)
        wanted = pl.col("name").is_not_null() | (records.kind == "lease")
        if "nameless" in rows and (records.logs_names or records.kind in self._named):
            wanted |= pl.col("nameless")
        wanted &= pl.col("start").is_not_null() & (pl.col("only") if "only" in rows else True)
        rows = _in_columns(rows.filter(wanted), records.kind)
        if records.kind == "lease":
            return self._leases.add(rows)
        rows = rows.drop_nulls("src_ip")
        return self._queries.add(rows) if "transaction" in rows else rows


class _Kind:
    def __init__(self, records: NameRecords, header: Header) -> None:
        self.records, self.was_seen, self._header = records, False, header
        self.marks = inputs_of([records.where])
        self.inputs = inputs_of(records.columns.values())

    @property
    def needs(self) -> Needs:
        inputs = [*self.marks, *self.inputs] if self.was_seen else self.marks
        textual = {key for kind, key in inputs if kind != "number"}
        return {key: key not in textual for _, key in inputs if self._header.has(key)}

    def read(self, cells: Cells, found: pl.Series, locale: Locale) -> pl.DataFrame:
        """Return the format's columns for the `found` records, each with its `position` among the cells."""
        keys = {key for _, key in self.inputs}
        table = cells.table.select(key for key in cells.table.columns if key in keys).filter(found)
        values = _converted(table, self.inputs, locale, cells.trimmed)
        rows = values.lazy().select(**self.records.columns).collect(engine="in-memory")
        return rows.with_columns(position=found.arg_true())


def _converted(
    table: pl.DataFrame, inputs: list[tuple[str, str]], locale: Locale, is_trimmed: bool
) -> pl.DataFrame:
    """Convert the cells. Missing or empty columns become null directly, since even an empty conversion is
    slow.
    """
    filled = {values.name for values in table if values.count()}
    values = convert_cells(table, [one for one in inputs if one[1] in filled], locale, is_trimmed)
    empty = [
        pl.Series(f"{kind}:{key}", dtype=_TYPES.get(kind, pl.String)).clear(table.height)
        for kind, key in inputs
        if key not in filled
    ]
    return pl.DataFrame([*values, *empty])


def _in_columns(rows: pl.DataFrame, kind: str) -> pl.DataFrame:
    """Return the rows in the columns of `NAMES`, with normalised names, followed by the control columns."""
    normalise = host_name if kind in ("tls", "http") else domain_name
    name = normalise(pl.col("name"))
    if "proxied" in rows and rows["proxied"].any():  # there, even an address identifies the peer
        name = pl.coalesce(name, pl.when("proxied").then(proxied_address(pl.col("name"))))
    lacking = {name: null for name, null in _NULLS.items() if name not in rows}
    lacking |= {"kind": pl.lit(kind), "answers": pl.lit([], NAMES["answers"])}
    shaped = (
        rows.lazy()
        .with_columns(**lacking)
        .with_columns(_VALID_PORTS, name=name)
        .select(*NAMES, "position", *(name for name in _CONTROL_COLUMNS if name in rows))
        .collect(engine="in-memory")
    )
    if "answers" not in rows:
        return shaped
    return shaped.with_columns(answers=answered_addresses(rows["answers"], shaped["query_type"]))
