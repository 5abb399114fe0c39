"""Turns the collector's text into flows, each with its exporter, its corrected times and its
sampling rate.
"""

from dataclasses import replace
from typing import Any

import polars as pl

from fedids.flows import Flows, ReadCounts, ReadOptions
from fedids.flows.assembler import Assembler
from fedids.flows.field_map import mapped
from fedids.flows.format import Columns
from fedids.flows.shapes.shape import Cells, Header
from fedids.listening.backlog import SEQUENCE_NUMBERS, Origin
from fedids.listening.ports import Exporters, Port

_SHARED: dict[str, Any] = {
    **{name: name for name in ("start", "src_ip", "dst_ip", "src_port", "dst_port", "protocol")},
    **{name: name for name in ("tcp_flags", "icmp_type", "icmp_code", "sampling_rate")},
    "sensor": "exporter",
    "src_packets": "packets",
    "src_bytes": "bytes",
    "one_way": True,
}
_NETFLOW = mapped(
    "netflow",
    end="end",
    dst_packets="reverse_packets",
    dst_bytes="reverse_bytes",
    dst_tcp_flags="reverse_flags",
    nat_dst_ip="post_nat_dst_ip",
    nat_dst_port="post_nat_dst_port",
    observer="in_iface",
    observed_direction="direction",
    **_SHARED,
)
_SFLOW = mapped("sflow", bytes="frames", sampled=True, **_SHARED)
_FRAME_CHECK_BYTES = 4
_ORIGINS = dict.fromkeys(Origin._fields, pl.Float64) | {"exporter": pl.String}
# A router's uptime wraps to 0 after _UPTIME_WRAPS seconds. A record may end _LATEST_END after its export.
_UPTIME_WRAPS, _LATEST_END = 2**32 / 1000, 60


class RecordReader:
    def __init__(self, port: Port, exporters: Exporters, options: ReadOptions) -> None:
        self._port, self._exporters = port, exporters
        self._options = ReadOptions(activity=options.activity)
        self._assembler: Assembler | None = None

    def read(self, datagrams: list[Origin], first: int, text: bytes) -> Flows:
        """Return the flows in the collector's text, where `datagrams[0]` has the sequence number `first`."""
        records, undecoded = self._records(datagrams, first, text)
        if self._assembler is None:
            header = replace(Header.of(records.columns), sample=records.clear())
            format = _SFLOW if self._port.is_sflow else _NETFLOW
            self._assembler = Assembler(format, header, self._options, str(self._port))
        flows = self._assembler.add(replace(Cells.all_valid(records), trimmed=True))
        counts = flows.counts + ReadCounts(reasons={"record that pmacct could not decode": undecoded})
        return replace(flows, counts=counts, forgeable=True)

    def overdue(self) -> list[Flows]:
        """Return the connections that have waited long enough for more records."""
        flows = self._assembler.overdue() if self._assembler else None
        return [replace(flows, forgeable=True)] if flows and flows.table.height else []

    def flush(self) -> list[Flows]:
        return [replace(self._assembler.flush(), forgeable=True)] if self._assembler else []

    def _records(self, datagrams: list[Origin], first: int, text: bytes) -> tuple[pl.DataFrame, int]:
        """Return the records of IP traffic in the order of their datagrams, and how many pmacct left out."""
        origins = pl.DataFrame(datagrams, _ORIGINS, orient="row")
        rates = {name: self._exporters.rate_of(name) for name in origins["exporter"].unique()}
        origins = origins.with_columns(given_rate=pl.col("exporter").replace_strict(rates))
        number = pl.col("export_proto_seqno")
        records = _table(text).with_columns(datagram=(number - first) % SEQUENCE_NUMBERS)
        records = records.filter(number > 0, pl.col("datagram") < origins.height)
        undecoded = max(0, int(origins["records"].sum()) - int(records["flows"].sum()))
        records = records.hstack(origins[records["datagram"]])
        announced = pl.col("sampling_rate")
        traffic = (
            # A switch samples ARP too, and a firewall logs events that count no traffic.
            records.lazy()
            .filter(pl.col("src_ip").is_not_null() & (pl.col("packets") + pl.col("bytes") > 0))
            .with_columns(
                sampling_rate=pl.when(announced > 1).then(announced).otherwise("given_rate"),
                **_sflow_columns() if self._port.is_sflow else _netflow_columns(),
            )
            .sort("datagram", "start", maintain_order=True)
        )
        return traffic.collect(engine="in-memory"), undecoded


def _table(text: bytes) -> pl.DataFrame:
    def kind(name: str) -> type[pl.DataType]:
        if name.endswith("_ip") or name.startswith("reverse_"):
            return pl.String
        return pl.Float64 if name.startswith("timestamp_") or name in ("packets", "bytes") else pl.Int64

    schema = {name: kind(name.lower()) for name in text[: text.index(b"\n")].decode().split(",")}
    return pl.read_csv(text, schema=schema, quote_char=None, ignore_errors=True).rename(str.lower)


def _sflow_columns() -> Columns:
    """Date each sample by its arrival, and subtract the frame check sequence from its length."""
    return {
        "start": _time(pl.col("arrived")),
        "bytes": pl.col("bytes") - _FRAME_CHECK_BYTES * pl.col("packets"),
        **_icmp(pl.col("icmp")),
    }


def _netflow_columns() -> Columns:
    def when(stamp: str, uptime: str) -> pl.Expr:
        # pmacct rounds an uptime to seconds, and in IPFIX it does not read one.
        age = ((pl.col("uptime") - pl.col(uptime)) / 1000 + _LATEST_END) % _UPTIME_WRAPS - _LATEST_END
        by_uptime = pl.when(pl.col("last_uptime") > 0).then(pl.col("exported") - age)
        wrapped = (pl.col("exported") - pl.col(stamp)).is_between(_UPTIME_WRAPS - _LATEST_END, _UPTIME_WRAPS)
        stamped = pl.when(pl.col(stamp) != 0).then(pl.col(stamp) + wrapped * _UPTIME_WRAPS)
        return pl.coalesce(by_uptime, stamped) + pl.col("correction")

    def unpacked(name: str) -> pl.Expr:
        digits = pl.col(name).str.replace_all("-", "", literal=True)
        return digits.str.to_integer(base=16, strict=False)

    start, end = when("timestamp_start", "first_uptime"), when("timestamp_end", "last_uptime")
    return {
        "start": _time(pl.coalesce(start, end, "arrived")),
        "end": _time(pl.coalesce(end, start, "arrived")),
        "reverse_packets": unpacked("reverse_packets"),
        "reverse_bytes": unpacked("reverse_bytes"),
        "reverse_flags": unpacked("reverse_flags").fill_null(pl.col("tcp_flags")),
        **_icmp(pl.max_horizontal("icmp", pl.col("icmp_type") * 256)),
    }


def _icmp(packed: pl.Expr) -> Columns:
    return {"icmp_type": packed // 256, "icmp_code": packed % 256}


def _time(seconds: pl.Expr) -> pl.Expr:
    return (seconds * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Datetime("us", "UTC"))
