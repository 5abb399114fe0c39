"""Converts cells to typed values.

A format refers to a typed value with an expression such as `number("dur")` or `time("ts")`, which reads a
column named "number:dur" or "time:ts". `convert_cells` makes those columns from whatever the input holds:
text, JSON values or a data frame's own types.
"""

import ipaddress
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from fedids.flows.labels import tidying
from fedids.flows.shapes.shape import EMPTY
from fedids.flows.values.numbers import parse_numbers
from fedids.flows.values.times import parse_times

NO_VALUE = ["?", "na", "n/a", "#n/a", "null", "none", "nan", "#div/0!", "#value!"]

_FEW_VALUES = 5
_TRUTHS = {"t": True, "true": True, "f": False, "false": False}
_MAC = r'^[\["\s]*' + "[:.-]?".join(["([0-9a-f]{2})"] * 6) + r'(?:["\],\s].*)?$'
_NO_DEVICE = ["00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff"]
_PROTOCOLS = {
    "icmp": 1,
    "igmp": 2,
    "ipip": 4,
    "tcp": 6,
    "egp": 8,
    "udp": 17,
    "rtp": 17,  # Argus names what it recognises inside UDP.
    "rtcp": 17,
    "udt": 17,
    "ipv6": 41,
    "rsvp": 46,
    "gre": 47,
    "esp": 50,
    "ah": 51,
    "icmp6": 58,
    "ipv6_icmp": 58,
    "icmpv6": 58,
    "ipv6-icmp": 58,
    "eigrp": 88,
    "ospf": 89,
    "ospfigp": 89,
    "pim": 103,
    "vrrp": 112,
    "l2tp": 115,
    "sctp": 132,
}


@dataclass(frozen=True)
class Locale:
    """How one input writes its numbers and times."""

    decimal_comma: bool = False
    day_first: bool | None = None
    timezone: str = "UTC"


def text(name: str) -> pl.Expr:
    return pl.col(f"text:{name}")


def number(name: str) -> pl.Expr:
    return pl.col(f"number:{name}")


def time(name: str) -> pl.Expr:
    return pl.col(f"time:{name}")


def address(name: str) -> pl.Expr:
    return pl.col(f"address:{name}")


def mac(name: str) -> pl.Expr:
    return pl.col(f"mac:{name}")


def truth(name: str) -> pl.Expr:
    return pl.col(f"truth:{name}")


def protocol(name: str) -> pl.Expr:
    return pl.col(f"protocol:{name}")


def flags(name: str) -> pl.Expr:
    return pl.col(f"flags:{name}")


def label(name: str) -> pl.Expr:
    return pl.col(f"label:{name}")


def inputs_of(expressions: Iterable[pl.Expr]) -> list[tuple[str, str]]:
    """Return the (kind, key) pairs of the cells that these expressions read."""
    names = dict.fromkeys(name for expression in expressions for name in expression.meta.root_names())
    return [(kind, column) for kind, _, column in (name.partition(":") for name in names)]


def convert_cells(
    cells: pl.DataFrame, inputs: list[tuple[str, str]], locale: Locale, is_trimmed: bool
) -> pl.DataFrame:
    def plain(values: pl.Series) -> pl.Series:
        return values if is_trimmed else trimmed(values)

    converters: dict[str, Callable[[pl.Series], pl.Series]] = {
        "time": lambda values: parse_times(values, locale.day_first, locale.timezone),
        "address": lambda values: _addresses(plain(values)),
        "mac": lambda values: _by_value(values, _mac),
        "truth": lambda values: _by_value(values, _truth),
        "protocol": lambda values: _by_value(values, _protocol),
        "flags": lambda values: _by_value(values, flag_mask),
        "label": lambda values: _by_value(values, tidying.tidy),
        "text": plain,
    }
    numeric = cells.select(column for kind, column in inputs if kind == "number")
    columns = [
        values.alias(f"number:{values.name}") for values in parse_numbers(numeric, locale.decimal_comma)
    ]
    columns += [
        converters[kind](cells[column]).alias(f"{kind}:{column}")
        for kind, column in inputs
        if kind != "number"
    ]
    return pl.DataFrame(columns)


def describe_unreadable(written: pl.Series, values: pl.Series, name: str) -> str | None:
    """Describe the first cell that is not empty but could not be parsed, if there is one."""
    if written.dtype != pl.String or values.null_count() == written.null_count():
        return None
    lost = trimmed(written.filter(values.is_null())).drop_nulls()
    lost = lost.filter(~lost.str.to_lowercase().is_in(NO_VALUE) & ~lost.str.starts_with("0000-00-00"))
    kind = "date and time" if values.dtype.is_temporal() else "number"
    return f"{lost[0][:40]!r} in column {name!r} is not a {kind}" if len(lost) else None


def flag_mask(cell: pl.Expr) -> pl.Expr:
    """Parse TCP flags that are written as a number, as letters (`...AP.SF`) or as words (`SYN,ACK`)."""
    upper = cell.str.strip_chars().str.to_uppercase()
    letters = upper.str.replace_all("(F)IN|(S)YN|(R)ST|(P)SH|(A)CK|URG|CWR", "$1$2$3$4$5")
    seen = [letters.str.contains(letter).cast(pl.Int64) * (1 << bit) for bit, letter in enumerate("FSRPA")]
    return pl.coalesce(
        upper.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False),
        upper.str.extract("^0X([0-9A-F]+)$").str.to_integer(base=16, strict=False),
        pl.sum_horizontal(seen, ignore_nulls=False),
    )


def trimmed(values: pl.Series) -> pl.Series:
    if not values.count():
        return values.cast(pl.String)
    stripped = values.cast(pl.String).str.strip_chars()
    empty = (stripped == EMPTY[0]) | (stripped == EMPTY[1])
    return (
        stripped.to_frame().select(pl.when(~empty).then(pl.first())).to_series() if empty.any() else stripped
    )


def _by_value(values: pl.Series, convert: Callable[[pl.Expr], pl.Expr]) -> pl.Series:
    """Convert each distinct value once, which is much faster for a column with few of them."""
    values = values.cast(pl.String)
    distinct = values.unique()
    if len(distinct) <= _FEW_VALUES:
        return values.to_frame().select(_choice(convert, frozenset(distinct)).alias(values.name)).to_series()
    converted = distinct.to_frame().select(convert(pl.first())).to_series()
    return values.replace_strict(distinct, converted, default=None, return_dtype=converted.dtype)


@lru_cache(256)
def _choice(convert: Callable[[pl.Expr], pl.Expr], texts: frozenset[str | None]) -> pl.Expr:
    """Return a chain of comparisons that converts these texts.

    For a few texts, it is faster than a lookup.
    """
    cells = pl.Series([None, *texts], dtype=pl.String)
    converted = cells.to_frame().select(convert(pl.first())).to_series()
    choice = pl.lit(None, converted.dtype)
    for cell, value in zip(cells, converted, strict=True):
        matches = pl.first().is_null() if cell is None else pl.first() == cell
        choice = pl.when(matches).then(pl.lit(value, converted.dtype)).otherwise(choice)
    return choice


def _protocol(cell: pl.Expr) -> pl.Expr:
    name = cell.str.normalize("NFKC").str.strip_chars().str.strip_suffix(".").str.to_lowercase()
    return name.replace_strict(
        _PROTOCOLS, default=name.cast(pl.Float64, strict=False), return_dtype=pl.Float64
    )


def _truth(cell: pl.Expr) -> pl.Expr:
    return cell.str.strip_chars().str.to_lowercase().replace_strict(_TRUTHS, default=None)


def _mac(cell: pl.Expr) -> pl.Expr:
    """Return a MAC address in lower case with colons. If the cell is a list, its first address is used."""
    lower = cell.str.to_lowercase()
    formatted = pl.when(lower.str.contains(_MAC)).then(lower.str.replace(_MAC, "$1:$2:$3:$4:$5:$6"))
    return pl.when(~formatted.is_in(_NO_DEVICE)).then(formatted)


def _addresses(values: pl.Series) -> pl.Series:
    """Return each address in its shortest form, so that one host is one string whichever tool wrote it."""
    shorter = shortened(values)
    return values.replace(shorter) if shorter else values


def shortened(addresses: pl.Series) -> dict[str, str]:
    """Map each address that is not written in its shortest form to that form."""
    long = addresses.filter(addresses.str.contains(r"(^|[:.])0\w|:0|^0:|[A-F]|^\d{8,10}$")).unique()
    return {value: short for value in long if (short := _shortest(value)) != value}


def _shortest(value: str) -> str:
    try:
        if value.isdigit():
            return str(ipaddress.IPv4Address(int(value)))
        return str(ipaddress.ip_address(value if ":" in value else re.sub(r"\b0+\B", "", value)))
    except ValueError:
        return value
