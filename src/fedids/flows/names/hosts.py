"""Normalises host names, and the addresses in DNS answers."""

import polars as pl

from fedids.flows.values.cells import shortened

LONGEST_NAME = 253

_BYTE = r"(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
_ADDRESS = rf"^({_BYTE}(\.{_BYTE}){{3}}|[0-9a-f]{{0,4}}(:[0-9a-f]{{0,4}}){{2,7}})$"
# A client takes a host whose last label is a number for an address, as in 3221225985 or 0xc0.0.2.1.
_NO_NAME = r"(^|\.)([0-9]+|0x[0-9a-f]*)$|^$"
_BEFORE_PORT = r"^([^:]*):[^:]*$"
_LIST_MARKS = '[]" '
_ADDRESS_TYPES = ["A", "AAAA", "ANY", "*"]


def domain_name(written: pl.Expr) -> pl.Expr:
    """Return the name in lower case and without a final dot. A name that is too long keeps its tail."""
    name = written.str.to_lowercase().str.strip_chars_end(".")
    return pl.when(name.str.len_bytes() > LONGEST_NAME).then(name.str.tail(LONGEST_NAME)).otherwise(name)


def host_name(written: pl.Expr) -> pl.Expr:
    """Return the `domain_name` in a Host header or a TLS server name, without any port.

    An address gives null.
    """
    has_port = written.str.contains(":", literal=True)
    host = pl.when(has_port).then(written.str.extract(_BEFORE_PORT)).otherwise(written)
    name = domain_name(host.str.strip_chars("[]. \t"))
    return pl.when(~name.str.contains(_NO_NAME)).then(name)


def proxied_address(written: pl.Expr) -> pl.Expr:
    """Return the address that a request asks a proxy for, without any port and brackets, or null."""
    host = written.str.to_lowercase().str.extract(r"^\[?(.*?)(\](:\d*)?|:\d*)?$")
    return pl.when(host.str.contains(_ADDRESS)).then(host)


def items(written: pl.Expr) -> pl.Expr:
    """Return, in lower case, the items of a list that is written with commas or in JSON."""
    return written.str.to_lowercase().str.split(",").list.eval(pl.element().str.strip_chars(_LIST_MARKS))


def answered_addresses(answers: pl.Series, query_types: pl.Series) -> pl.Series:
    """Return the addresses among each lookup's answers, in the same form as those of flows.

    Only a query for addresses has any, since a text record may hold whatever its owner likes.
    """
    wanted = query_types.is_in(_ADDRESS_TYPES).fill_null(True)
    listed = items(pl.when(wanted).then(pl.first())).list.filter(pl.element().str.contains(_ADDRESS))
    addresses = answers.to_frame().select(listed.fill_null([])).to_series()
    every = addresses.explode()
    if shorter := shortened(every.filter(every.str.contains(":", literal=True))):
        return addresses.list.eval(pl.element().replace(shorter))
    return addresses
