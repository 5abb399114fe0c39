"""The `Format` interface, and the helpers for TCP flags, states and byte counts that formats share."""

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
# These are the IP sizes of packets without data: the range of a SYN with its options, and an IPv4 reset.
BARE_SYN, BARE_RESET = (44, 80), 40
_PADDED_RESET, _IPV6_RESET, _MOST_ATTEMPTS = 46, 60, 5

COUNTS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
JOINING_COLUMNS = (
    *("src_flags", "dst_flags", "sampled", "phase", "totals", "ongoing", "observer", "denied", "fragment"),
    *("client", "interval", "scattered", "scaled", "lacks_acks"),
)
"""The extra columns that records have until they are joined into connections. See `Format.columns`."""
CORRECTED = "corrected_"

Columns = dict[str, pl.Expr]
Client = Literal["time", "port", "order"]

NO_TEXT, NO_NUMBER = pl.lit(None, pl.String), pl.lit(None, pl.Float64)


@dataclass(frozen=True)
class NameRecords:
    """One kind of record from which rows of `NAMES` are made. Cells that the input lacks are null."""

    kind: Literal["dns", "tls", "http", "lease"]
    where: pl.Expr
    """Selects the records of this kind. It should read few cells, since those are cut from every record."""
    columns: Columns
    """The columns of `NAMES`, with `name` and `answers` as the log writes them.

    The following columns control the reading, and are then dropped:

    - `only` is false or null for records that give no row.
    - `nameless` keeps a record without a name, if the log would show any name that the client sent.
    - `transaction` is shared by a DNS query and its answer, where they are separate records.
    - `is_answer` tells such an answer from its query.
    """
    logs_names: bool = True
    """Whether the log is known to have a field for the name.

    If it is not, `nameless` takes effect only after the first name has been seen.
    """


@dataclass(frozen=True)
class Format:
    """Describes how one tool's cells become the common record, whether they are CSV, JSON or key=value."""

    name: str
    recognises: Callable[[Header], bool]
    columns: Callable[[Header, ReadOptions], Columns]
    """Returns an expression for each column of the table. One that reads a missing cell is left out.

    The following columns control the reading, and are then dropped:
    - `ignore` marks lines that are not flow records, and `reject` says why a record is unusable.
    - `ongoing` marks connections that are still open.
    - `ACTIVITY_COLUMNS` are kept only for detection. `sent_bytes` may be null where `src_bytes` is right.
    - `corrected_NAME` replaces `NAME` in a later step. It is separate because detection recognises the
      rows that it has already read by their values as logged.

    Records are joined into connections if they have `src_flags`, a TCP flag mask, or `phase`. Then:
    - `dst_flags` are the flags of the other direction, in a record that counts both.
    - `phase` says that a record begins (B), continues (C) or ends (E) a connection, or is a denial (D).
    - `totals` says that the counts are running totals, and not those of the record's own period.
    - `sampled` says that a record's reply may have gone unseen.
    - `scaled` says that counts without a `sampling_rate` above 1 may have been multiplied by one.
    - `lacks_acks` says that the flags never show an ACK by itself.
    - `observer` tells apart the interfaces of one sensor that may each report the same packets.
    - `denied` says that a filter dropped the packets, and `fragment` that they are later IP fragments.
    """
    categories: Sequence[str] = ()
    """Which of the format's own columns hold text."""
    unnamed: Callable[[Sequence[str]], Sequence[str] | None] | None = None
    """For a file without a header, returns the columns' names if the given row is of this format."""
    fields: Sequence[str] = ()
    """The fields that a JSON or key=value record may leave out. Nested ones are written as `parent.child`."""
    titles: Sequence[str] = ()
    """The column names that contain spaces, for tables whose columns are separated by spaces too."""
    footer: str | None = None
    """A pattern for lines that the tool writes after its records."""
    derived_cells: Callable[[Header], Columns] | None = None
    """Returns cells that are derived from the input's text before any is parsed, such as a port from
    `host:port`.

    The expressions read the input with `cell`.
    """
    day_first: bool | None = None
    clock_from_zero: bool = False
    """Whether a time may be seconds since a capture began, which can look like a spreadsheet's date."""
    client: Client = "time"
    """How to tell the client's one-way record: it is the earlier one, has the higher port, or is written
    first.
    """
    interval: float = 0.0
    """The seconds for which the tool gathers records before it writes them, if that is long."""
    scattered: bool = False
    """Whether all the files of a folder are one log, whatever they are called."""
    names: Callable[[Header], Sequence[NameRecords]] | None = None
    """Returns the kinds of record that hold names."""
    name_fields: Sequence[str] = ()
    """The fields that only `names` reads."""
    variant: Callable[[Header], str] | None = None
    """Returns which build of the tool wrote the input, where builds give one column different meanings."""
    warning: Callable[[Header], str | None] | None = None
    """Returns a warning that the user should see about this input, if there is one."""


def is_joined(columns: Collection[str]) -> bool:
    """Return whether rows with these columns are records that have yet to be joined into connections."""
    return "src_flags" in columns or "phase" in columns


def cell(key: str) -> pl.Expr:
    """Return a cell's text without padding, for use in `Format.derived_cells`."""
    return pl.col(key).cast(pl.String).str.strip_chars()


def own(format_name: str, columns: Columns) -> Columns:
    """Put the format's name before the names of the columns that only this format has."""
    return {f"{format_name}.{name}": column for name, column in columns.items()}


def swapped(columns: Columns, backwards: pl.Expr) -> Columns:
    """Swap the client and the server, in columns of `NAMES`, for the records where `backwards` is true."""
    others = {"src_ip": "dst_ip", "dst_ip": "src_ip", "client_port": "dst_port", "dst_port": "client_port"}
    return columns | {
        name: pl.when(backwards).then(columns[other]).otherwise(columns[name])
        for name, other in others.items()
    }


def ip_bytes(frame_bytes: pl.Expr, packets: pl.Expr) -> pl.Expr:
    """Subtract Ethernet's headers. With VLAN tags, padding or tunnels, the result is a little too large."""
    return frame_bytes - ETHERNET_HEADER * packets


def connection_state(ip_protocol: pl.Expr, dst_packets: pl.Expr, tcp_state: pl.Expr) -> pl.Expr:
    """Return `unanswered` for a flow without a reply, and otherwise `tcp_state` for TCP or `closed`."""
    return (
        pl.when(dst_packets == 0)
        .then(pl.lit("unanswered"))
        .when(ip_protocol == TCP)
        .then(tcp_state)
        .when(dst_packets > 0)
        .then(pl.lit("closed"))
    )


def tcp_state(src_flags: pl.Expr, dst_flags: pl.Expr) -> pl.Expr:
    """Return the state that the union of each side's TCP flags shows, or null if no flags were reported."""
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
    """Return the record's `state`, or `rejected` where each SYN was answered by one packet without data.

    `flags` is the union of both sides' flags. Where there are none, the sizes must show that the answer was a
    reset.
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
    """Return whether the source opened the connection, given the union of each side's TCP flags.

    A SYN with an ACK may be a server's, so it counts only if both sides sent a SYN.
    """
    src, dst = src_flags.cast(pl.Int64, strict=False), dst_flags.cast(pl.Int64, strict=False)
    return (ip_protocol == TCP) & ((src & (SYN | ACK) == SYN) | (src & dst & SYN > 0))


def ports(
    ip_protocol: pl.Expr, src: pl.Expr, dst: pl.Expr, icmp_type: pl.Expr, icmp_code: pl.Expr
) -> Columns:
    """Return the two port columns. For ICMP they hold the type and the code, as in Zeek."""
    icmp = ip_protocol.cast(pl.Int64, strict=False).is_in(ICMP)
    return {
        "src_port": pl.when(icmp).then(icmp_type).otherwise(src),
        "dst_port": pl.when(icmp).then(icmp_code).otherwise(dst),
    }
