"""Reads a threat intelligence file: a plain list, a CSV table, a STIX bundle or a MISP export."""

import json
import logging
import re
from ipaddress import IPv6Address, summarize_address_range
from pathlib import Path

import polars as pl

from fedids.core.addresses import IPV4
from fedids.core.errors import FedidsError
from fedids.detection.ingest.addresses import ranges_of
from fedids.detection.peers.name_patterns import domains_in
from fedids.intelligence.feeds.feed_json import entries_in_json
from fedids.intelligence.feeds.feed_lines import entries_in, is_message

MOST_BYTES = 512 << 20
# A shorter prefix is a list of unassigned space, or a slip of the hand that would match half the Internet.
_SHORTEST_IPV4, _SHORTEST_IPV6 = 8, 16
_COLUMNS = {"entry": pl.String(), "note": pl.String(), "starts": pl.Float64(), "expires": pl.Float64()}
_KINDS = "A feed is a list, CSV, STIX or MISP file."

_log = logging.getLogger("fedids")


def read_feed(path: Path) -> pl.DataFrame:
    """Return each entry with the feed's `note` on it, and when it `starts` and `expires`.

    A network has a `low` and a `high` number. A domain has a `name`, and may cover its `subdomains`.
    Anything that a server may have sent in place of a feed is an error.
    """
    if path.stat().st_size > MOST_BYTES:
        raise FedidsError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a feed. Split it.")
    content = path.read_bytes()
    entries, may_be_empty = _entries(path, content.decode(json.detect_encoding(content), "replace"))
    numeric = entries["entry"].str.contains(r"^[\d./ -]+$|:")
    names = entries.filter(~numeric)
    names = names.hstack(domains_in(names["entry"])).drop_nulls("name")
    found = pl.concat([_networks(entries.filter(numeric)), names], how="diagonal")
    if found.is_empty() and not may_be_empty:
        raise FedidsError(f"{path} has no IP address, network or domain. {_KINDS}")
    if unread := entries["item"].n_unique() - found["item"].n_unique():
        _log.warning("%s: entries skipped for lack of a usable address or domain: %d", path, unread)
    return found.drop("entry", "item")


def _entries(path: Path, text: str) -> tuple[pl.DataFrame, bool]:
    """Return the entries, each with the feed's `item` that it came from, and whether the feed may
    be empty.
    """
    if re.match(r'\s*(\{|\[\s*[{"\]])', text):
        try:
            entries, is_feed = entries_in_json(text)
            return pl.DataFrame(entries, _COLUMNS, orient="row").with_row_index("item"), is_feed
        except (ValueError, RecursionError, TypeError, AttributeError, KeyError) as error:
            raise FedidsError(f"{path} is not a whole STIX bundle or MISP export: {error}") from None
    lines = entries_in(text)
    if is_message(text, lines["entry"]):
        raise FedidsError(f"{path} is a web page or an error message. {_KINDS}")
    table = lines.match_to_schema({"item": pl.UInt32(), **_COLUMNS}, missing_columns="insert")
    return table, lines.is_empty()


def _networks(entries: pl.DataFrame) -> pl.DataFrame:
    """Read addresses, networks and ranges. A range becomes the networks that it consists of."""
    low, high = pl.col("low"), pl.col("high")
    ends = entries["entry"].str.splitn("-", 2).struct.unnest().select(pl.all().str.strip_chars())
    first, last = map(ranges_of, ends)
    is_range = ends.to_series(1).is_not_null()
    found = entries.with_columns(
        low=first["low"],
        high=pl.when(is_range).then(last["high"]).otherwise(first["high"]),
        is_range=is_range,
    )
    bits = pl.when(low // (1 << 32) == IPV4 >> 32).then(32 - _SHORTEST_IPV4).otherwise(128 - _SHORTEST_IPV6)
    found = found.filter(low <= high).filter(high - low < pl.lit(2, pl.UInt128).pow(bits.cast(pl.UInt32)))
    parts = [
        {**row, "low": int(network[0]), "high": int(network[-1])}
        for row in found.filter("is_range").iter_rows(named=True)
        for network in summarize_address_range(IPv6Address(row["low"]), IPv6Address(row["high"]))
    ]
    return pl.concat([found.remove("is_range"), pl.DataFrame(parts, found.schema)]).drop("is_range")
