"""What a format must say about itself, and the facts that several formats share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header

FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
TCP, UDP = 6, 17
ICMP = [1, 58]
ETHERNET_HEADER = 14
# The IP bytes of packets without data: the least and the most of a SYN with its options, and an IPv4 reset.
BARE_SYN, BARE_RESET = (44, 80), 40
_PADDED_RESET, _IPV6_RESET, _MOST_ATTEMPTS = 46, 60, 5

COUNTS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
JOINING_COLUMNS = (
    *("src_flags", "dst_flags", "sampled", "phase", "totals", "ongoing", "observer", "denied", "fragment"),
    *("client", "interval", "scattered", "scaled", "lacks_acks"),
)
"""What records have beyond a connection's columns, until they are joined. See `Format`."""
CORRECTED = "corrected_"

Columns = dict[str, pl.Expr]
Client = Literal["time", "port", "order"]

NO_TEXT, NO_NUMBER = pl.lit(None, pl.String), pl.lit(None, pl.Float64)


@dataclass(frozen=True)
class NameRecords:
    """One kind of record that gives rows of `NAMES`. Cells that the input lacks are null."""

    kind: Literal["dns", "tls", "http", "lease"]
    where: pl.Expr
    """Which records are of this kind. It should read few cells, since those are cut from every record."""
    columns: Columns
    """The columns of `NAMES`, with `name` and `answers` as the log writes them.

    These names are not kept, but steer the reading:
    - `only` is false or null for records that give no row.
    - `nameless` marks records that would show a name if the client had sent one. Others need a name.
    - A query and its answer that are two records share a `transaction`, and `is_answer` tells which is which.
    """
    logs_names: bool = True
    """Whether the log is known to have the name's field. If not, `nameless` counts once a name has come."""


@dataclass(frozen=True)
class Format:
    """How one tool's cells become the common record, in whatever shape they were written."""

    name: str
    recognises: Callable[[Header], bool]
    columns: Callable[[Header, ReadOptions], Columns]
    """The table's columns. One that reads a column which the input lacks is left out.

    These names are not kept, but steer the reading:
    - `ignore` marks lines that are no flow records, and `reject` says why a record is unusable.
    - `ongoing` marks connections that are still open.
    - `ACTIVITY_COLUMNS` are kept only for detection. `sent_bytes` may be null where `src_bytes` is right.
    - `corrected_NAME` replaces `NAME` afterwards. Detection knows the rows that it has read by
      the values as logged.

    Records are joined into connections if they have `src_flags`, a TCP flag mask, or `phase`. Then:
    - `dst_flags` are the flags of the other direction, in a record that counts both.
    - `phase` marks records that tell a connection in parts: B begins it, C continues, E ends, D denies.
    - `totals` says that the counts are running totals, and not those of the record's own period.
    - `sampled` says that a record's reply may have gone unseen.
    - `scaled` says that counts without a `sampling_rate` above 1 may have been multiplied by one.
    - `lacks_acks` says that the flags never show an ACK by itself.
    - `observer` tells apart the places of one sensor that may each report the same packets.
    - `denied` says that a filter dropped the packets, and `fragment` that they are later IP fragments.
    """
    categories: Sequence[str] = ()
    """Which of the format's own columns hold text."""
    unnamed: Callable[[Sequence[str]], Sequence[str] | None] | None = None
    """For files without a header: the columns' names, if this row is of the format."""
    fields: Sequence[str] = ()
    """The fields that a record in JSON or key=value may leave out, as `parent.child` where nested."""
    titles: Sequence[str] = ()
    """The names that have spaces in them, even where spaces separate the columns."""
    footer: str | None = None
    """A pattern for lines that the tool writes after its records."""
    respelled: Callable[[Header], Columns] | None = None
    """Cells made from the input's `cell`s before any is converted, such as a port from `host:port`."""
    day_first: bool | None = None
    clock_from_zero: bool = False
    """Whether a time may be seconds since a capture began, which can look like a spreadsheet's date."""
    client: Client = "time"
    """Which of two one-way records is the client's: the earlier, the higher port's, or the first written."""
    interval: float = 0.0
    """The seconds for which the tool gathers records before it writes them, if that is long."""
    scattered: bool = False
    """Whether all the files of a folder are one log, whatever they are called."""
    names: Callable[[Header], Sequence[NameRecords]] | None = None
    """The kinds of record that hold names."""
    name_fields: Sequence[str] = ()
    """The fields that only `names` reads."""
    edition: Callable[[Header], str] | None = None
    """Which build of the tool wrote this, where builds give one column different meanings."""
    warning: Callable[[Header], str | None] | None = None
    """What the user should know about this input."""


def is_joined(columns: Collection[str]) -> bool:
    """Whether rows with these columns are records that have yet to be joined into connections."""
    return "src_flags" in columns or "phase" in columns


def cell(key: str) -> pl.Expr:
    """For `Format.respelled`."""
    return pl.col(key).cast(pl.String).str.strip_chars()


def own(format_name: str, columns: Columns) -> Columns:
    return {f"{format_name}.{name}": column for name, column in columns.items()}


def turned(columns: Columns, backwards: pl.Expr) -> Columns:
    """The columns of `NAMES`, with the two ends swapped in the records that run from the server."""
    others = {"src_ip": "dst_ip", "dst_ip": "src_ip", "client_port": "dst_port", "dst_port": "client_port"}
    return columns | {
        name: pl.when(backwards).then(columns[other]).otherwise(columns[name])
        for name, other in others.items()
    }


def ip_bytes(frame_bytes: pl.Expr, packets: pl.Expr) -> pl.Expr:
    """Exact for plain Ethernet. VLAN tags, padding and tunnels make it a little too large."""
    return frame_bytes - ETHERNET_HEADER * packets


def connection_state(ip_protocol: pl.Expr, dst_packets: pl.Expr, tcp_state: pl.Expr) -> pl.Expr:
    """Without a reply a flow is unanswered. With one, only TCP can be anything but closed."""
    return (
        pl.when(dst_packets == 0)
        .then(pl.lit("unanswered"))
        .when(ip_protocol == TCP)
        .then(tcp_state)
        .when(dst_packets > 0)
        .then(pl.lit("closed"))
    )


def tcp_state(src_flags: pl.Expr, dst_flags: pl.Expr) -> pl.Expr:
    """From the union of the TCP flags that each side sent. Exporters that report no flags give null."""
    src, dst = src_flags.cast(pl.Int64, strict=False), dst_flags.cast(pl.Int64, strict=False)
    return (
        pl.when((src & SYN > 0) & (dst & (SYN | RST) == RST))
        .then(pl.lit("rejected"))
        .when((src | dst) & RST > 0)
        .then(pl.lit("reset"))
        .when(src & dst & FIN > 0)
        .then(pl.lit("closed"))
        .when(src | dst > 0)
        .then(pl.lit("open"))
    )


def with_refusals(record: Columns, flags: pl.Expr) -> pl.Expr:
    """The record's `state`, or `rejected` where each SYN was answered by one bare packet.

    `flags` is the union of both sides'. Without any, only the sizes can show that the answer was a reset.
    """
    sent, received, size, answer = (record[name] for name in COUNTS)
    flags, is_ipv6 = flags.fill_null(0), record["src_ip"].str.contains(":", literal=True)
    bare = (answer / received).is_in([float(BARE_RESET), float(_PADDED_RESET)]) | (
        is_ipv6 & (answer == _IPV6_RESET * received)
    )
    by_sizes = (bare & (size >= BARE_SYN[0] * sent)) | (record["state"] == "reset")
    is_reset = pl.when(flags > 0).then(flags & (FIN | SYN | RST | PSH) == SYN | RST).otherwise(by_sizes)
    is_small = pl.max_horizontal(size, answer) <= BARE_SYN[1] * sent
    refused = (record["protocol"] == TCP) & (sent == received) & sent.is_between(1, _MOST_ATTEMPTS) & is_small
    return pl.when(refused & is_reset).then(pl.lit("rejected")).otherwise(record["state"])


def opened_by_syn(ip_protocol: pl.Expr, src_flags: pl.Expr, dst_flags: pl.Expr) -> pl.Expr:
    """From the union of each side's TCP flags. A SYN with an ACK may be a server's, unless both sent one."""
    src, dst = src_flags.cast(pl.Int64, strict=False), dst_flags.cast(pl.Int64, strict=False)
    return (ip_protocol == TCP) & ((src & (SYN | ACK) == SYN) | (src & dst & SYN > 0))


def ports(
    ip_protocol: pl.Expr, src: pl.Expr, dst: pl.Expr, icmp_type: pl.Expr, icmp_code: pl.Expr
) -> Columns:
    """ICMP has no ports, and its type and code stand in their place, as in Zeek."""
    icmp = ip_protocol.cast(pl.Int64, strict=False).is_in(ICMP)
    return {
        "src_port": pl.when(icmp).then(icmp_type).otherwise(src),
        "dst_port": pl.when(icmp).then(icmp_code).otherwise(dst),
    }
