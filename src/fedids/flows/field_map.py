"""A format that is only a table of names and units. Users write one in TOML, with the same keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import Field

from fedids.core.errors import FedidsError
from fedids.core.records import Name, Record
from fedids.core.settings import check_settings, read_settings
from fedids.flows.cells import address, flags, label, mac, number, protocol, text, time
from fedids.flows.format import (
    NO_NUMBER,
    NO_TEXT,
    TCP,
    Columns,
    Format,
    NameRecords,
    connection_state,
    ip_bytes,
    opened_by_syn,
    ports,
    tcp_state,
    turned,
)
from fedids.flows.record import RECORD, STATES, ReadOptions
from fedids.flows.shapes.shape import MORE, Header, key_of

_COUNTS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
_KINDS: Mapping[str, Callable[[str], pl.Expr]] = {
    **dict.fromkeys(("start", "end"), time),
    **dict.fromkeys(("src_ip", "dst_ip"), address),
    **dict.fromkeys(("duration", "src_port", "dst_port", *_COUNTS), number),
    **dict.fromkeys(("icmp_type", "icmp_code", "sampling_rate"), number),
    **dict.fromkeys(("tcp_flags", "dst_tcp_flags"), flags),
    **dict.fromkeys(("state", "uid", "sensor", "observer", "server_name"), text),
    "src_mac": mac,
    "protocol": protocol,
    "label": label,
}
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}

Refinement = Callable[[Header, Columns], Columns]
Naming = Callable[[Header, Columns], Sequence[NameRecords]]
"""It gives a format's records of names from their start, ends and sensor, in the columns of `NAMES`."""


class FieldMap(Record):
    """The input's name for each field. Of alternatives, separated by bars, the first with a value counts."""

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
    observer: str = ""
    """Where one flow may be reported from several places: the field that tells them apart."""
    one_way: bool | None = None
    """Whether records are paired. By default they are if they count only what the source sent."""
    only: dict[str, str] = Field(default_factory=dict)
    """Records with other values in these fields are no flows."""
    columns: tuple[str, ...] = ()
    """Stands in for a missing header."""

    @property
    def spellings(self) -> dict[str, list[str]]:
        return {field: written.split("|") for field in _KINDS if (written := getattr(self, field))}


def mapped(name: str, refine: Refinement | None = None, naming: Naming | None = None, **table: Any) -> Format:
    """A format from the keys of a `FieldMap`. `refine` gives further columns, or better ones."""
    return _format(check_settings({"name": name, **table}, FieldMap), refine, naming)


def _format(table: FieldMap, refine: Refinement | None = None, naming: Naming | None = None) -> Format:
    names, columns, only = table.spellings, table.columns, table.only
    keys = {field: list(dict.fromkeys(map(key_of, spellings))) for field, spellings in names.items()}
    marks = [keys[field] for field in ("src_ip", "dst_ip") if field in keys]
    marks.append([key for field in (*_COUNTS, "start", "end") for key in keys.get(field, ())])
    every_name = [*(name for spellings in names.values() for name in spellings), *only]

    others = [text(key_of(field)).str.to_lowercase() != value.lower() for field, value in only.items()]

    def values_in(header: Header) -> Columns:
        present = {field: [key for key in found if header.has(key)] for field, found in keys.items()}
        return {field: _first(field, found) for field, found in present.items() if found}

    def is_paired(header: Header) -> bool:
        sent, received = (
            any(header.shows(*keys.get(field, ())) for field in _COUNTS[side::2]) for side in (0, 1)
        )
        return (sent and not received) if table.one_way is None else table.one_way

    def record(header: Header, options: ReadOptions) -> Columns:
        values = values_in(header)
        record = (
            _times(values, _PER_SECOND[table.duration_unit]) | _ends(values) | _counts(values, table.bytes)
        )
        record |= _one_way(values, record) if is_paired(header) else _state(values, record, table.states)
        if {"tcp_flags", "protocol"} <= values.keys():
            flags = values["tcp_flags"], values.get("dst_tcp_flags", values["tcp_flags"])
            record["syn"] = opened_by_syn(values["protocol"], *flags)
        if only:
            record["ignore"] = pl.any_horizontal(others)
        return record | refine(header, record) if refine else record

    def named(header: Header) -> list[NameRecords]:
        values = values_in(header)
        ends = _ends_of_names(values | _times(values, _PER_SECOND[table.duration_unit]))
        found = list(naming(header, ends)) if naming else []
        if (name := values.get("server_name")) is not None:
            # Of two one-way records, the server's may have the name too.
            ends = turned(ends, ends["client_port"] < ends["dst_port"]) if is_paired(header) else ends
            where = name.is_not_null() & ~pl.any_horizontal(*others, False).fill_null(False)
            found.append(NameRecords("tls", where, ends | {"name": name}))
        return found

    def unnamed(row: Sequence[str]) -> Sequence[str] | None:
        fits = len(row) == len(columns) or (columns[-1] == MORE and len(row) >= len(columns) - 1)
        ends = [cell for name, cell in zip(columns, row, strict=False) if key_of(name) in marks[0]]
        return columns if fits and any(cell.count(".") == 3 or cell.count(":") > 1 for cell in ends) else None

    return Format(
        table.name,
        lambda header: all(header.shows(*either) for either in marks if either),
        record,
        unnamed=unnamed if columns else None,
        fields=every_name,
        names=named,
        titles=[name for name in every_name if " " in name],
    )


def read_mapping(path: Path) -> Format:
    """A user's mapping. Unlike a built-in one, it expects every field that it names."""
    try:
        table = read_settings(path, FieldMap)
    except OSError as error:
        raise FedidsError(f"{path}: the mapping cannot be read: {error.strerror}.") from None
    format, wanted = _format(table), list(table.spellings.values())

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
        length = (
            pl.when(durations[0].is_between(0, 1e9)).then(durations[0]) if "duration" in values else pl.lit(0)
        )
        before = pl.duration(microseconds=(length.fill_null(0) * 1e6).round().cast(pl.Int64))
        starts.append(values["end"] - before)
    return {name: pl.coalesce(ways) for name, ways in (("start", starts), ("duration", durations)) if ways}


def _ends(values: Columns) -> Columns:
    kept = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid", "label", "sensor", "observer")
    record = {name: values[name] for name in (*kept, "src_mac") if name in values}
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
    counts = {name: values[name] for name in _COUNTS if name in values}
    for size, packets in (("src_bytes", "src_packets"), ("dst_bytes", "dst_packets")):
        if {size, packets} <= counts.keys() and layer == "frames":
            counts[size] = ip_bytes(counts[size], counts[packets])
        elif {size, packets} <= counts.keys() and layer == "payload":
            network = pl.when(values["src_ip"].str.contains(":", literal=True)).then(40).otherwise(20)
            transport = pl.when(values.get("protocol", pl.lit(TCP)) == TCP).then(20).otherwise(8)
            counts[size] = counts[size].fill_null(0) + counts[packets] * (network + transport)
    # A rate of 0 means that the exporter did not report one.
    rate = values["sampling_rate"].fill_null(1).clip(1) if "sampling_rate" in values else 1
    return {name: count * rate for name, count in counts.items()}


def _one_way(values: Columns, record: Columns) -> Columns:
    more = {
        f"dst_{unit}": record.get(f"dst_{unit}", pl.lit(0.0)).fill_null(0)
        for unit in ("packets", "bytes")
        if f"src_{unit}" in record
    }
    more["src_flags"] = values.get("tcp_flags", pl.lit(None, pl.Int64))
    # In a record of both directions, a single set of flags is that of both.
    more["dst_flags"] = values.get("dst_tcp_flags", more["src_flags"])
    return more | ({"sampled": values["sampling_rate"] > 1} if "sampling_rate" in values else {})


def _state(values: Columns, record: Columns, states: Mapping[str, str]) -> Columns:
    ways = [pl.lit(None, pl.String)]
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
