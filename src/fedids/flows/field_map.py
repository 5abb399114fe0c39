"""Builds a `Format` from a table of field names and units.

Many built-in formats are such tables, made with `mapped`. A user's `--mapping` file has the same keys.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import Field

from fedids.core.errors import FedidsError
from fedids.core.records import Name, Record
from fedids.core.settings import check_settings, read_settings
from fedids.flows.format import (
    CORRECTED,
    COUNTS,
    ICMP,
    NO_NUMBER,
    NO_TEXT,
    TCP,
    Client,
    Columns,
    Format,
    NameRecords,
    connection_state,
    ip_bytes,
    opened_by_syn,
    ports,
    swapped,
    tcp_state,
    with_refusals,
)
from fedids.flows.record import RECORD, STATES, ReadOptions
from fedids.flows.shapes.shape import MORE, Header, key_of
from fedids.flows.values.cells import address, flags, label, mac, number, protocol, text, time

_KINDS: Mapping[str, Callable[[str], pl.Expr]] = {
    **dict.fromkeys(("start", "end"), time),
    **dict.fromkeys(("src_ip", "dst_ip", "nat_dst_ip"), address),
    **dict.fromkeys(("duration", "src_port", "dst_port", *COUNTS), number),
    **dict.fromkeys(("icmp_type", "icmp_code", "sampling_rate", "nat_dst_port", "fragment_offset"), number),
    **dict.fromkeys(("tcp_flags", "dst_tcp_flags"), flags),
    **dict.fromkeys(("state", "uid", "sensor", "observer", "observed_direction", "server_name"), text),
    "src_mac": mac,
    "protocol": protocol,
    "label": label,
}
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_CONDITIONS = ("ongoing", "denied", "lost", "counts_reversed", "start_is_end")
_IPV4_IN_IPV6 = r"^::ffff:\d+\."
_PRIVATE = r"^(10\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.|100\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.|f[cd]..:)"
LOST = "the sensor's note that it lost records"

Condition = dict[str, str]
"""A test of records. It maps field names to values, and holds if any field has its value.

Bars separate alternative names or values, and `*` matches any text.
"""

Refinement = Callable[[Header, Columns], Columns]
Naming = Callable[[Header, Columns], Sequence[NameRecords]]
"""A function that returns a format's kinds of record with names.

It is given the header, and a record's start, endpoints and sensor as columns of `NAMES`.
"""


class FieldMap(Record):
    """The name that an input uses for each field of the common record.

    Bars separate alternative names, of which the first that has a value is used.
    """

    name: Name = "mapped"
    src_ip: str
    dst_ip: str
    src_port: str = ""
    dst_port: str = ""
    protocol: str = ""
    start: str = ""
    end: str = ""
    duration: str = ""
    duration_unit: Literal["s", "ms", "us", "ns"] = "s"
    src_packets: str = ""
    dst_packets: str = ""
    src_bytes: str = ""
    dst_bytes: str = ""
    bytes: Literal["ip", "frames", "payload"] = "ip"
    sampling_rate: str = ""
    tcp_flags: str = ""
    dst_tcp_flags: str = ""
    icmp_type: str = ""
    icmp_code: str = ""
    state: str = ""
    states: dict[str, Literal["unanswered", "rejected", "reset", "closed", "open"]] = Field(
        default_factory=dict
    )
    """What the values of `state` mean."""
    uid: str = ""
    label: str = ""
    sensor: str = ""
    src_mac: str = ""
    server_name: str = ""
    """The name that the client asked for, such as its TLS server name or HTTP host."""
    nat_dst_ip: str = ""
    nat_dst_port: str = ""
    """`nat_dst_ip` and `nat_dst_port` hold the destination after address translation."""
    fragment_offset: str = ""
    observer: str = ""
    observed_direction: str = ""
    """`observer` names the interface that saw the flow, and `observed_direction` whether it was on its way in
    or out.

    They tell apart one sensor's several reports of the same packets.
    """
    one_way: bool | None = None
    """Whether each record covers one direction and must be paired with its reply.

    The default is true if the records count only what the source sent.
    """
    periodic: Literal["increments", "totals"] | None = None
    """What the repeated records of a long flow count.

    By default, `ongoing` records hold running totals, and one-way records hold increments.
    """
    ongoing: Condition = Field(default_factory=dict)
    """Selects the records of connections that are still open. Any other record ends its connection."""
    denied: Condition = Field(default_factory=dict)
    """Selects the records of packets that were not delivered."""
    lost: Condition = Field(default_factory=dict)
    """Selects the records which say that other records were lost."""
    counts_reversed: Condition = Field(default_factory=dict)
    """Selects the records in which the source's and the destination's counts are swapped."""
    start_is_end: Condition = Field(default_factory=dict)
    """Selects the records whose `start` is really the time at which the flow ended."""
    sampled: bool = False
    """Whether the records are samples even where they give no rate."""
    scaled: bool = False
    """Whether counts may have been multiplied by a sampling rate that the records do not give."""
    lacks_acks: bool = False
    """Whether `tcp_flags` never shows an ACK by itself, so that all that a client sends looks like a SYN."""
    client: Client = "time"
    interval: float = Field(default=0.0, ge=0, le=86_400)
    scattered: bool = False
    """`client`, `interval` and `scattered` mean the same as in `Format`."""
    only: dict[str, str] = Field(default_factory=dict)
    """Fields and the values that they must have. A record with another value is not a flow."""
    columns: tuple[str, ...] = ()
    """The columns' names, for a file without a header."""

    @property
    def aliases(self) -> dict[str, list[str]]:
        return {field: written.split("|") for field in _KINDS if (written := getattr(self, field))}

    @property
    def tested(self) -> list[str]:
        """The names of the input's fields that the conditions read."""
        return [name for field in _CONDITIONS for names in getattr(self, field) for name in names.split("|")]


def mapped(name: str, refine: Refinement | None = None, naming: Naming | None = None, **table: Any) -> Format:
    """Return the format that these keys of a `FieldMap` describe.

    `refine` may add columns or replace them. `naming` finds the host names in the log.
    """
    return _format(check_settings({"name": name, **table}, FieldMap), refine, naming)


def _format(table: FieldMap, refine: Refinement | None = None, naming: Naming | None = None) -> Format:
    reader = _MappedReader(table, refine, naming)
    fields = [*(name for aliases in table.aliases.values() for name in aliases), *table.only, *table.tested]
    return Format(
        table.name,
        reader.recognises,
        reader.columns,
        unnamed=reader.unnamed if table.columns else None,
        fields=fields,
        names=reader.names,
        client=table.client,
        interval=table.interval,
        scattered=table.scattered,
        titles=[name for name in fields if " " in name],
    )


class _MappedReader:
    """Provides the functions of a `Format` from a `FieldMap`. Each public method has its field's name."""

    def __init__(self, table: FieldMap, refine: Refinement | None, naming: Naming | None) -> None:
        self._table, self._refine, self._naming = table, refine, naming
        self._keys = {
            field: list(dict.fromkeys(map(key_of, names))) for field, names in table.aliases.items()
        }
        # An input is of this format if it has a source, a destination, and a count or a time.
        self._required = [self._keys[field] for field in ("src_ip", "dst_ip") if field in self._keys]
        self._required.append(self._keys_of(*COUNTS, "start", "end"))
        self._is_other_record = [
            text(key_of(field)).str.to_lowercase() != value.lower() for field, value in table.only.items()
        ]

    def recognises(self, header: Header) -> bool:
        return all(header.shows(*keys) for keys in self._required if keys)

    def unnamed(self, row: Sequence[str]) -> Sequence[str] | None:
        names = self._table.columns
        fits = len(row) == len(names) or (names[-1] == MORE and len(row) >= len(names) - 1)
        sources = [cell for name, cell in zip(names, row, strict=False) if key_of(name) in self._required[0]]
        has_address = any(cell.count(".") == 3 or cell.count(":") > 1 for cell in sources)
        return names if fits and has_address else None

    def columns(self, header: Header, options: ReadOptions) -> Columns:
        values = self._values(header)
        met = {field: _matching(getattr(self._table, field), header) for field in _CONDITIONS}
        record = self._record(header, values, met)
        if self._refine:
            record |= self._refine(header, record)
        corrections = _corrections(values, record, met)
        if {"state", "protocol", "src_ip", *COUNTS} <= record.keys():
            flag_masks = (values[name] for name in ("tcp_flags", "dst_tcp_flags") if name in values)
            record["state"] = with_refusals(record | corrections, _union(*flag_masks))
        return record | {CORRECTED + name: column for name, column in corrections.items()}

    def names(self, header: Header) -> list[NameRecords]:
        values = self._values(header)
        ends = _ends_of_names(values | _times(values, _PER_SECOND[self._table.duration_unit]))
        found = list(self._naming(header, ends)) if self._naming else []
        if (name := values.get("server_name")) is not None:
            if self._is_one_way(header):  # the server's record may have the name too
                ends = swapped(ends, ends["client_port"] < ends["dst_port"])
            where = name.is_not_null() & ~pl.any_horizontal(*self._is_other_record, False).fill_null(False)
            found.append(NameRecords("tls", where, ends | {"name": name}))
        return found

    def _record(self, header: Header, values: Columns, met: Mapping[str, pl.Expr | None]) -> Columns:
        """Return the columns that the table alone gives. `met` selects the records of each condition."""
        table, one_way = self._table, self._is_one_way(header)
        record = (
            _times(values, _PER_SECOND[table.duration_unit]) | _ends(values) | _counts(values, table.bytes)
        )
        record |= _one_way(record) if one_way else _state(values, record, table.states)
        shows_ongoing = header.shows(*(key_of(name) for names in table.ongoing for name in names.split("|")))
        if one_way or table.periodic or shows_ongoing:
            record |= _joining_columns(table, values | record, met, one_way)
        elif met["ongoing"] is not None:
            record["ongoing"] = met["ongoing"]
        if {"tcp_flags", "protocol"} <= values.keys():
            both_flags = values["tcp_flags"], values.get("dst_tcp_flags", values["tcp_flags"])
            record["syn"] = opened_by_syn(values["protocol"], *both_flags)
        if table.only:
            record["ignore"] = pl.any_horizontal(self._is_other_record)
        if met["lost"] is not None:
            record["reject"] = pl.when(met["lost"]).then(pl.lit(LOST))
        return record

    def _values(self, header: Header) -> Columns:
        """Return the value of each mapped field that this input has."""
        present = {field: [key for key in keys if header.has(key)] for field, keys in self._keys.items()}
        return {field: _first(field, keys) for field, keys in present.items() if keys}

    def _is_one_way(self, header: Header) -> bool:
        """Return whether each record covers one direction, and so must be paired with its reply."""
        if self._table.one_way is not None:
            return self._table.one_way
        counts_sent = header.shows(*self._keys_of("src_packets", "src_bytes"))
        return counts_sent and not header.shows(*self._keys_of("dst_packets", "dst_bytes"))

    def _keys_of(self, *fields: str) -> list[str]:
        return [key for field in fields for key in self._keys.get(field, ())]


def read_mapping(path: Path) -> Format:
    """Read a user's mapping file. Unlike a built-in format, it requires every field that it names."""
    try:
        table = read_settings(path, FieldMap)
    except OSError as error:
        raise FedidsError(f"{path}: the mapping cannot be read: {error.strerror}.") from None
    format, wanted = _format(table), list(table.aliases.values())

    def lacking(header: Header) -> str:
        return ", ".join(repr(either[0]) for either in wanted if not header.shows(*map(key_of, either)))

    def record(header: Header, options: ReadOptions) -> Columns:
        if not header.unseen and lacking(header):
            names = ", ".join(header.written.values())[:600]
            raise FedidsError(
                f"it has no column {lacking(header)}, which {path} names. The columns are: {names}"
            )
        return format.columns(header, options)

    def warning(header: Header) -> str | None:
        return (
            f"the first records have no {lacking(header)}, which {path} names." if lacking(header) else None
        )

    def recognises(header: Header) -> bool:
        return 2 * sum(header.shows(*map(key_of, either)) for either in wanted) > len(wanted)

    return replace(format, recognises=recognises, columns=record, warning=warning)


def _first(field: str, keys: Sequence[str]) -> pl.Expr:
    values = [_KINDS[field](key) for key in keys]
    # Exporters write 0 for a time that they do not have.
    return pl.coalesce(pl.when(v.dt.epoch() != 0).then(v) if _KINDS[field] is time else v for v in values)


def _times(values: Columns, per_second: float) -> Columns:
    starts, durations = [], []
    if "start" in values:
        starts.append(values["start"])
    if "duration" in values:
        durations.append(values["duration"] / per_second)
    if "end" in values and starts:
        durations.append((values["end"] - starts[0]).dt.total_microseconds() / 1e6)
    if "end" in values:
        starts.append(values["end"] - _as_time(durations[0] if "duration" in values else pl.lit(0)))
    return {name: pl.coalesce(ways) for name, ways in (("start", starts), ("duration", durations)) if ways}


def _as_time(seconds: pl.Expr) -> pl.Expr:
    possible = pl.when(seconds.is_between(0, 1e9)).then(seconds).fill_null(0)
    return pl.duration(microseconds=(possible * 1e6).round().cast(pl.Int64))


def _ends(values: Columns) -> Columns:
    kept = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid", "label", "sensor", "src_mac")
    record = {name: values[name] for name in kept if name in values}
    if {"protocol", "src_port", "dst_port"} <= record.keys():
        # NetFlow packs ICMP's type and code into the destination port, where it has no fields for them.
        src, dst = record["src_port"], record["dst_port"]
        packed = src.fill_null(0) == 0
        icmp = {"icmp_type": pl.when(packed).then(dst // 256).otherwise(src), "icmp_code": dst % 256}
        both = (pl.max_horizontal(values.get(name, part), part) for name, part in icmp.items())
        record |= ports(record["protocol"], src, dst, *both)
    return record


def _ends_of_names(values: Columns) -> Columns:
    return {
        "start": values.get("start", pl.lit(None, RECORD["start"])),
        "client_port": values.get("src_port", NO_NUMBER),
        "dst_port": values.get("dst_port", NO_NUMBER),
        **{name: values.get(name, NO_TEXT) for name in ("src_ip", "dst_ip", "sensor")},
    }


def _counts(values: Columns, layer: str) -> Columns:
    counts = {name: values[name] for name in COUNTS if name in values}
    for size, packets in (("src_bytes", "src_packets"), ("dst_bytes", "dst_packets")):
        if {size, packets} <= counts.keys() and layer == "frames":
            counts[size] = ip_bytes(counts[size], counts[packets])
        elif {size, packets} <= counts.keys() and layer == "payload":
            network = pl.when(values["src_ip"].str.contains(":", literal=True)).then(40).otherwise(20)
            transport = pl.when(values.get("protocol", pl.lit(TCP)) == TCP).then(20).otherwise(8)
            counts[size] = counts[size].fill_null(0) + counts[packets] * (network + transport)
    if "sampling_rate" not in values:
        return counts
    # A rate of 0 means that the exporter did not report one.
    rate = pl.when(values["sampling_rate"].is_between(1, 1 << 32)).then(values["sampling_rate"]).otherwise(1)
    return {name: count * rate for name, count in counts.items()} | {"sampling_rate": rate}


def _matching(condition: Condition, header: Header) -> pl.Expr | None:
    """Return an expression for the records that meet the condition, or None if the input lacks its fields."""
    tests = [
        text(key).str.contains(f"(?i)^({_pattern(values)})$")
        for names, values in condition.items()
        for key in dict.fromkeys(map(key_of, names.split("|")))
        if header.has(key)
    ]
    return pl.any_horizontal(tests).fill_null(False) if tests else None


def _pattern(values: str) -> str:
    return re.sub(r"[^|]", lambda one: ".*" if one[0] == "*" else f"\\x{{{ord(one[0]):x}}}", values)


def _one_way(record: Columns) -> Columns:
    return {
        f"dst_{unit}": record.get(f"dst_{unit}", pl.lit(0.0)).fill_null(0)
        for unit in ("packets", "bytes")
        if f"src_{unit}" in record
    }


def _joining_columns(
    table: FieldMap, values: Columns, met: Mapping[str, pl.Expr | None], one_way: bool
) -> Columns:
    """Return the columns that control how records are joined into connections."""
    columns = {"src_flags": values.get("tcp_flags", pl.lit(None, pl.Int64))}
    # In a record of both directions, a single set of flags is that of both.
    columns["dst_flags"] = values.get("dst_tcp_flags", columns["src_flags"])
    if table.sampled or "sampling_rate" in values:
        columns["sampled"] = pl.lit(True) if table.sampled else values["sampling_rate"] > 1
    columns |= {fact: pl.lit(True) for fact in ("scaled", "lacks_acks") if getattr(table, fact)}
    if places := [values[name] for name in ("observer", "observed_direction") if name in values]:
        columns["observer"] = (
            pl.concat_str(places, separator=" ", ignore_nulls=True) if places[1:] else places[0]
        )
    if "fragment_offset" in values:
        columns["fragment"] = (values["fragment_offset"] > 0).fill_null(False)
    if met["denied"] is not None:
        columns["denied"] = met["denied"]
    if met["ongoing"] is not None and not one_way:
        columns["ongoing"] = met["ongoing"]
        columns["phase"] = pl.when(met["ongoing"]).then(pl.lit("C")).otherwise(pl.lit("E"))
    if table.periodic == "totals" or ("phase" in columns and not table.periodic):
        columns["totals"] = pl.lit(True)
    return columns


def _union(*masks: pl.Expr) -> pl.Expr:
    return reduce(or_, (mask.fill_null(0) for mask in masks), pl.lit(0))


def _corrections(values: Columns, record: Columns, met: Mapping[str, pl.Expr | None]) -> Columns:
    """Return better values for the columns that must not be taken as they were logged."""
    corrections: Columns = {
        name: _without_ipv6_prefix(record[name]) for name in ("src_ip", "dst_ip", "sensor") if name in record
    }
    if {"nat_dst_ip", "dst_ip"} <= values.keys():
        corrections |= _real_destination(values, record, corrections["dst_ip"])
    if met["counts_reversed"] is not None:
        for name, other in zip(COUNTS, ("dst_packets", "src_packets", "dst_bytes", "src_bytes"), strict=True):
            if {name, other} <= record.keys():
                corrections[name] = (
                    pl.when(met["counts_reversed"]).then(record[other]).otherwise(record[name])
                )
    if met["start_is_end"] is not None and {"start", "duration"} <= record.keys():
        corrections["start"] = record["start"] - _as_time(record["duration"] * met["start_is_end"])
    return corrections


def _without_ipv6_prefix(address: pl.Expr) -> pl.Expr:
    """Turn ::ffff:192.0.2.1 into 192.0.2.1. Databases with one column for both families write the former."""
    is_ipv4 = address.str.contains(_IPV4_IN_IPV6)
    return pl.when(is_ipv4).then(address.str.strip_prefix("::ffff:")).otherwise(address)


def _real_destination(values: Columns, record: Columns, logged: pl.Expr) -> Columns:
    """Return the real destination of a flow that passed through address translation.

    That is normally the translated address. Some firewalls log the real address first, so a private address
    is never replaced by a public one.
    """
    after = _without_ipv6_prefix(values["nat_dst_ip"])
    is_outwards = logged.str.contains(_PRIVATE) & ~after.str.contains(_PRIVATE)
    applies = ~after.is_in(["0.0.0.0", "::"]) & ~is_outwards
    inside = {"dst_ip": pl.when(applies).then(after).otherwise(logged)}
    if "nat_dst_port" in values and {"dst_port", "protocol"} <= record.keys():
        has_port = (values["nat_dst_port"] > 0) & ~record["protocol"].cast(pl.Int64, strict=False).is_in(ICMP)
        inside["dst_port"] = (
            pl.when(applies & has_port).then(values["nat_dst_port"]).otherwise(record["dst_port"])
        )
    return inside


def _state(values: Columns, record: Columns, states: Mapping[str, str]) -> Columns:
    ways = [NO_TEXT]
    if "state" in values:
        table = {written.lower(): state for written, state in ({s: s for s in STATES} | dict(states)).items()}
        ways.append(
            values["state"].str.to_lowercase().replace_strict(table, default=None, return_dtype=pl.String)
        )
    if "tcp_flags" in values:
        ways.append(tcp_state(values["tcp_flags"], values.get("dst_tcp_flags", values["tcp_flags"])))
    replies = [record[name] for name in ("dst_packets", "dst_bytes") if name in record]
    if not (replies and "protocol" in record):
        return {"state": pl.coalesce(ways)} if ways[1:] else {}
    return {"state": connection_state(record["protocol"], pl.coalesce(replies), pl.coalesce(ways))}
