"""What a format must say about itself, and the facts that several formats share."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.record import ReadOptions

FIN, SYN, RST = 1, 2, 4
TCP, UDP = 6, 17
ICMP = [1, 58]
ETHERNET_HEADER = 14


class NotFlowsError(FedidsError):
    """The content is something else than flows. In a folder such a file is passed over."""


def key_of(name: str) -> str:
    """A column's name without regard to case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Header:
    written: Mapping[str, str]
    """Each column's key, in order, and its name as the input writes it."""
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The first rows' cells, by key."""
    title: str = ""
    """What the input calls itself: Zeek's `#path`, or else the file's name."""

    @staticmethod
    def of(names: Iterable[str]) -> "Header":
        written: dict[str, str] = {}
        copies: Counter[str] = Counter()
        for position, name in enumerate(names):
            key = stem = key_of(name) or f"unnamed_{position}"
            while key in written:
                copies[stem] += 1
                key = f"{stem}_{copies[stem]}"
            written[key] = name.strip()
        return Header(written)

    def has(self, *keys: str) -> bool:
        return all(key in self.written for key in keys)

    def first(self, *keys: str) -> str:
        """The first of these spellings that is present, or else the first of all."""
        return next((key for key in keys if key in self.written), keys[0])


Columns = dict[str, pl.Expr]


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Header], bool]
    columns: Callable[[Header, ReadOptions], Columns]
    """The table's columns. One that reads a column which the input lacks is left out.

    The name `ignore` marks lines that are no flow records, and `reject` says why a record is unusable.
    One-way formats give `src_flags`, a TCP flag mask, in place of `state`.
    `ongoing` marks connections that are still open, and `sensor` says which device saw a flow.
    """
    categories: Sequence[str] = ()
    """Which of the format's own columns hold text."""
    unnamed: Callable[[Sequence[str]], Sequence[str] | None] | None = None
    """For files without a header: the columns' names, if this row is of the format."""
    json_fields: Sequence[str] = ()
    """Fields that a JSON record may leave out, as `parent/child` where nested."""
    footer: str | None = None
    """A pattern for lines that the tool writes after its records."""
    day_first: bool | None = None
    clock_from_zero: bool = False
    """Whether a time may be seconds since a capture began, which can look like a spreadsheet's date."""
    one_way: bool = False
    names: Callable[[Header], Columns] | None = None
    """The columns of `NAMES`, with a null `kind` for other records. Cells that the input lacks are null.

    Where a query and its answer are two records, they share a `transaction`, and `is_answer` tells which.
    """
    name_fields: Sequence[str] = ()
    """The JSON fields that only `names` reads."""


def own(format_name: str, columns: Columns) -> Columns:
    return {f"{format_name}.{name}": column for name, column in columns.items()}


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


def flag_mask(letters: pl.Expr) -> pl.Expr:
    """TCP flags written as letters, such as `...AP.SF`."""
    upper = letters.str.to_uppercase()
    seen = [
        upper.str.contains(letter, literal=True).cast(pl.Int64) * (1 << bit)
        for bit, letter in enumerate("FSRPA")
    ]
    return pl.sum_horizontal(seen, ignore_nulls=False)


def ports(
    ip_protocol: pl.Expr, src: pl.Expr, dst: pl.Expr, icmp_type: pl.Expr, icmp_code: pl.Expr
) -> Columns:
    """ICMP has no ports, and its type and code stand in their place, as in Zeek."""
    icmp = ip_protocol.cast(pl.Int64, strict=False).is_in(ICMP)
    return {
        "src_port": pl.when(icmp).then(icmp_type).otherwise(src),
        "dst_port": pl.when(icmp).then(icmp_code).otherwise(dst),
    }
