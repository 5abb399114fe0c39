"""Reading a threat intelligence file: a plain list, a CSV table, a STIX bundle or a MISP export."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.addresses import IPV4
from fedids.core.errors import FedidsError
from fedids.detection.incidents.name_patterns import domains_in
from fedids.detection.incidents.search import is_address
from fedids.detection.ingest.addresses import ranges_of
from fedids.intelligence.feed_lines import entries_in

MOST_BYTES = 512 << 20
# A shorter prefix is a list of unassigned space, or a slip of the hand that would match half the Internet.
_SHORTEST_IPV4, _SHORTEST_IPV6 = 8, 16
_COLUMNS = {"entry": pl.String(), "note": pl.String(), "expires": pl.Float64()}

_STIX_VALUES = re.compile(
    r"(?:(?:ipv[46]-addr|domain-name):value|_ref\.value)\s*(?:=\s*|ISSUBSET\s*|IN\s*\()((?:\s*'[^']*'\s*,?)+)"
)
_MISP_TYPES = (
    "ip-src",
    "ip-dst",
    "ip-src|port",
    "ip-dst|port",
    "domain",
    "domain|ip",
    "hostname",
    "hostname|port",
)

Entry = tuple[str, str | None, float | None]


def read_feed(path: Path) -> pl.DataFrame:
    """Give each entry with the feed's `note` on it and when it `expires`.

    A network has a `low` and a `high` number. A domain has a `name`, and may cover its `subdomains`.
    """
    if path.stat().st_size > MOST_BYTES:
        raise FedidsError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a feed. Split it.")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    is_json = re.match(r'\s*(\{|\[\s*[{"\]])', text)
    if is_json:
        entries = pl.DataFrame(list(_in_json(path, text)), _COLUMNS, orient="row")
    else:
        entries = entries_in(text).to_frame().match_to_schema(_COLUMNS, missing_columns="insert")
    numeric = entries["entry"].str.contains(r"^[\d./]+$|:")
    addresses, names = entries.filter(numeric), entries.filter(~numeric)
    found = addresses.hstack(ranges_of(addresses["entry"])).drop_nulls("low")
    bits = (
        pl.when(pl.col("low") // (1 << 32) == IPV4 >> 32)
        .then(32 - _SHORTEST_IPV4)
        .otherwise(128 - _SHORTEST_IPV6)
    )
    found = found.filter(pl.col("high") - pl.col("low") < pl.lit(2, pl.UInt128).pow(bits.cast(pl.UInt32)))
    names = names.hstack(domains_in(names["entry"])).drop_nulls("name")
    found = pl.concat([found, names], how="diagonal").drop("entry")
    if found.is_empty() and not is_json and re.search(r"(?m)^\s*[^#;\s].*\n\s*[^#;\s]", text):
        raise FedidsError(
            f"{path} has no IP address, network or domain. A feed is a list, CSV, STIX or MISP file."
        )
    return found


def _in_json(path: Path, text: str) -> Iterator[Entry]:
    try:
        yield from _walk(json.loads(text), None)
    except (ValueError, RecursionError, TypeError, AttributeError, KeyError) as error:
        raise FedidsError(f"{path} is not a whole STIX bundle or MISP export: {error}") from None


def _walk(node: Any, event: str | None) -> Iterator[Entry]:
    """Indicators lie at several depths: in a bundle, an event, its objects, or a search's response."""
    if isinstance(node, list):
        for item in _without_observed(node):
            yield from [(item, event, None)] if isinstance(item, str) else _walk(item, event)
    elif not isinstance(node, dict) or node.get("revoked") or node.get("deleted") in (True, "1"):
        return
    elif node.get("type") == "indicator":
        pattern, until = node.get("pattern", ""), node.get("valid_until")
        expires = until and datetime.fromisoformat(until).astimezone(UTC).timestamp()
        values = (value for some in _STIX_VALUES.findall(pattern) for value in re.findall("'([^']*)'", some))
        entries = ((value, node.get("name"), expires) for value in values)
        is_url = "AND" in pattern and re.search("url:value|request_value", pattern)
        yield from _addresses_only(entries) if is_url else entries
    elif node.get("type") == "domain-name":
        yield node["value"], None, None
    elif node.get("type") in _MISP_TYPES:
        # MISP's analysts mark which attributes are fit for detection. The others are context.
        if node.get("to_ids") not in (False, "0"):
            yield from (
                (value, event or node.get("comment") or None, None) for value in node["value"].split("|")
            )
    else:
        for key in ("objects", "response", "Event", "Object", "Attribute"):
            within = _walk(node.get(key), node.get("info", event))
            # MISP's object for a URL repeats the URL's host and domain as attributes of their own.
            yield from _addresses_only(within) if node.get("name") == "url" else within


def _addresses_only(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if is_address(entry[0]))


def _without_observed(items: list[Any]) -> list[Any]:
    """Leave out the STIX domain objects that an indicator beside them mentions. That indicator decides."""
    objects = [item for item in items if isinstance(item, dict)]
    if not any(item.get("type") == "domain-name" for item in objects):
        return items
    patterns = (item.get("pattern", "") for item in objects if item.get("type") == "indicator")
    mentioned = {word for pattern in patterns for word in re.findall(r"[\w.-]+", pattern)}
    return [item for item in objects if item.get("type") != "domain-name" or item["value"] not in mentioned]
