"""Labels flows from a label file, which is a small table of time ranges, addresses and families."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.addresses import Network, number_of, require_network
from fedids.core.errors import FedidsError
from fedids.flows.labels.tidying import tidy
from fedids.flows.limits import LARGEST_LABEL_FILE
from fedids.flows.record import ReadOptions
from fedids.flows.user_tables import read_user_table
from fedids.flows.values.times import (
    ambiguous_date,
    check_not_day_numbers,
    check_timezone,
    find_day_first,
    is_ambiguous,
    parse_times,
)

_ALIASES = {
    "start": "start start_time from begin",
    "end": "end end_time to until stop",
    "address": "address addresses ip host",
    "src_ip": "src_ip src source source_ip attacker",
    "dst_ip": "dst_ip dst destination destination_ip dest_ip victim target",
    "dst_port": "dst_port port dest_port destination_port",
    "family": "family label attack",
    "note": "note notes comment comments remark remarks description reason ticket",
}
_COLUMN_OF = {alias: column for column, aliases in _ALIASES.items() for alias in aliases.split()}
_SIDES = {"address": ("src_ip", "dst_ip"), "src_ip": ("src_ip",), "dst_ip": ("dst_ip",)}
_LAST_SYSTEM_PORT = 1023


@dataclass(frozen=True)
class Rule:
    line: int
    label: str | None
    start: datetime | None
    end: datetime | None
    networks: dict[str, list[Network]]
    dst_port: int | None
    path: Path = Path()

    def narrowness(self) -> tuple[int, int, float]:
        sizes = [sum(network.num_addresses for network in networks) for networks in self.networks.values()]
        seconds = (self.end - self.start).total_seconds() if self.start and self.end else float("inf")
        return len(sizes) + (self.dst_port is not None), -sum(sizes), -seconds

    def matches(self, has_source_ports: bool = False) -> pl.Expr:
        """Return an expression for the flows that match.

        The table's addresses must have been packed by `_pack`.
        """
        if self.dst_port is None or not has_source_ports:
            return self._matches({})
        # A sensor that missed a connection's first packet may take its server for its client.
        swapped = {"src_ip": "dst_ip", "dst_ip": "src_ip", "dst_port": "src_port"}
        from_client_port = pl.col("dst_port") > max(self.dst_port, _LAST_SYSTEM_PORT)
        return self._matches({}) | (from_client_port & self._matches(swapped))

    def _matches(self, swapped: dict[str, str]) -> pl.Expr:
        def col(name: str) -> pl.Expr:
            return pl.col(swapped.get(name, name))

        conditions = [pl.lit(True)]
        if self.start:
            conditions.append(pl.col("start") >= self.start)
        if self.end:
            conditions.append(pl.col("start") <= self.end)
        if self.dst_port is not None:
            conditions.append(col("dst_port") == self.dst_port)
        for column, networks in self.networks.items():
            ranges = [(_packed(str(network[0])), _packed(str(network[-1]))) for network in networks]
            conditions.append(
                pl.any_horizontal(
                    col(side).is_between(pl.lit(low), pl.lit(high))
                    for side in _SIDES[column]
                    for low, high in ranges
                )
            )
        return pl.all_horizontal(conditions)


class LabelFiles:
    """The rules of some label files.

    Where rules overlap, the narrowest wins. A flow that matches none keeps its own label, or gets
    `ReadOptions.unmatched` if the data has no labels.
    """

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        self._names, self._unmatched = " or ".join(map(str, paths)), options.unmatched
        rules = []
        for path in paths:
            try:
                rules += [replace(rule, path=path) for rule in _read_rules(path, options)]
            except FedidsError as error:
                raise FedidsError(f"{path}: {error}") from None
        self._rules = rules = sorted(rules, key=Rule.narrowness)
        self._needed = sorted({name for rule in rules for name in rule.matches().meta.root_names()})
        self._matches = cache(lambda has_source_ports: [rule.matches(has_source_ports) for rule in rules])
        self._unused = {(rule.path, rule.line) for rule in rules}

    def unused_lines(self) -> dict[Path, list[int]]:
        return {path: [line for _, line in own] for path, own in groupby(sorted(self._unused), itemgetter(0))}

    def apply(self, table: pl.DataFrame, source: str) -> pl.DataFrame:
        if lacking := [name for name in self._needed if name not in table]:
            raise FedidsError(f"{self._names} labels by {', '.join(lacking)}, which {source} does not have.")
        ends = {"src_ip", "dst_ip", "src_port"}
        can_swap = "dst_port" in self._needed and ends <= set(table.columns)
        keys = table.select("row", *{*self._needed, *(ends if can_swap else ())})
        keys = keys.with_columns(_pack(keys[side]) for side in ("src_ip", "dst_ip") if side in keys)
        # A flow without a time may lie inside a range, so it stays unlabelled.
        timed = keys["start"].is_not_null() if "start" in keys else pl.repeat(True, table.height, eager=True)
        labels = (
            table["label"]
            if "label" in table
            else pl.select(pl.when(timed).then(pl.lit(self._unmatched))).to_series()
        )
        for rule, matches in zip(self._rules, self._matches(can_swap), strict=True):
            rows = keys.with_columns(hit=matches)["hit"].arg_true()
            if len(rows):
                labels = labels.clone().scatter(rows, rule.label)
                self._unused.discard((rule.path, rule.line))
        return table.with_columns(label=labels)


def _packed(address: str) -> bytes | None:
    """Return an address as 16 bytes, which Polars can compare with the ends of a network."""
    try:
        return number_of(address).to_bytes(16)
    except (OSError, ValueError):
        return None


def _pack(addresses: pl.Series) -> pl.Series:
    distinct = addresses.drop_nulls().unique()
    packed = pl.Series([_packed(address) for address in distinct], dtype=pl.Binary)
    return addresses.replace_strict(distinct, packed, default=None, return_dtype=pl.Binary).cast(pl.Binary)


def _read_rules(path: Path, options: ReadOptions) -> list[Rule]:
    table = _read_table(path)
    check_timezone(options.timezone)
    times = [column for column in ("start", "end") if column in table]
    check_not_day_numbers(table[column] for column in times)
    day_first = options.day_first
    if times and day_first is None:
        dates = pl.concat(table[column] for column in times)
        day_first = find_day_first(dates)
        if day_first is None and len(unclear := dates.filter(is_ambiguous(dates))):
            raise ambiguous_date(f"the date {unclear[0]!r}")
    table = table.with_columns(
        *(
            parse_times(table[column], day_first, options.timezone).alias(f"{column}_time")
            for column in times
        ),
        label=tidy(pl.col("family")),
    )
    rules = [_rule(row) for row in table.iter_rows(named=True)]
    if not rules:
        raise FedidsError("the label file has a header but no rows.")
    return rules


def _read_table(path: Path) -> pl.DataFrame:
    cells, lines, written = read_user_table(path, LARGEST_LABEL_FILE)
    columns = {"line": lines}
    for key, name in written.items():
        # A mistyped column must not be ignored, since its rules would then match every flow.
        if name and key not in _COLUMN_OF:
            raise FedidsError(f"unknown column {name!r}. A label file may have: {', '.join(_ALIASES)}.")
        if name and _COLUMN_OF[key] != "note":
            if _COLUMN_OF[key] in columns:
                raise FedidsError(f"two columns mean {_COLUMN_OF[key]!r}. Remove one.")
            columns[_COLUMN_OF[key]] = cells[key]
    if "family" not in columns:
        raise FedidsError("a label file needs a column 'family'.")
    return pl.DataFrame(columns)


def _rule(row: dict[str, Any]) -> Rule:
    def fail(cause: str) -> FedidsError:
        return FedidsError(f"line {row['line']}: {cause}.")

    if row["family"] is None:
        raise fail("the family is empty. Write 'unknown' to leave these flows unlabelled")
    for column in ("start", "end"):
        if row.get(column) and not row[f"{column}_time"]:
            raise fail(f"{row[column]!r} is not a time. Write it as 2024-04-19 13:05:00")
    start, end = row.get("start_time"), row.get("end_time")
    if end and not re.search(r":|^[\d]+([.,]\d+)?$", row["end"]):
        end += timedelta(days=1, microseconds=-1)
    if start and end and end < start:
        raise fail("the range ends before it starts")
    try:
        listed = {column: re.findall(r"[^\s,;|]+", row.get(column) or "") for column in _SIDES}
        networks = {
            column: [require_network(address) for address in addresses]
            for column, addresses in listed.items()
            if addresses and addresses[0].lower() not in ("*", "any")
        }
    except ValueError as error:
        raise fail(str(error)) from None
    port = re.fullmatch(r"(\d{1,5})([.,]0+)?|\*|any|", row.get("dst_port") or "")
    if not port:
        raise fail(f"{row['dst_port']!r} is not a port")
    return Rule(row["line"], row["label"], start, end, networks, int(port[1]) if port[1] else None)
