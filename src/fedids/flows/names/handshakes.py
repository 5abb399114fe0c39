"""Checks the certificate of a TLS handshake, for every log that shows one."""

import polars as pl

from fedids.flows.names.hosts import host_name, items

# OpenSSL adds "in certificate chain" where it is the root that signed itself, as every root does.
_SELF_SIGNED = ["self signed certificate", "self-signed certificate"]


def self_signed(subject: pl.Expr, issuer: pl.Expr, validation: pl.Expr | None = None) -> pl.Expr:
    """Return whether the server's own certificate signed itself. `validation` is OpenSSL's verdict on it."""
    same = subject == issuer
    if validation is None:
        return same
    verdict = validation.is_in(_SELF_SIGNED)
    return pl.coalesce(verdict | same, verdict, same)


def is_not_among(server_name: pl.Expr, certified: pl.Expr) -> pl.Expr:
    """Return whether a certificate's list of names lacks the server name. A wildcard stands for one label."""
    name, names = host_name(server_name), items(certified)
    covered = names.list.contains(name) | names.list.contains(name.str.replace(r"^[^.]*", "*"))
    return pl.when(certified.is_not_null() & name.is_not_null()).then(~covered)
