"""Reading a threat intelligence file: a plain list, a CSV table, a STIX bundle or a MISP export."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.addresses import IPV4
from fedids.core.errors import FedidsError
from fedids.detection.ingest.addresses import ranges_of

MOST_BYTES = 512 << 20
# A shorter prefix is a list of unassigned space, or a slip of the hand that would match half the Internet.
_SHORTEST_IPV4, _SHORTEST_IPV6 = 8, 16
_COLUMNS = {"entry": pl.String(), "note": pl.String(), "expires": pl.Float64()}

_ADDRESS_COLUMN = (
    r"(?i)^(dst|dest|destination|c2|remote)?[-_ ]?"
    r"(ip|ipv4|ipv6|(ip[-_ ]?)?addr(ess)?|network|cidr|indicator|ioc|(ioc[-_ ])?value)$"
)
_STIX_ADDRESS = re.compile(
    r"(?:ipv[46]-addr:value|_ref\.value)\s*(?:=\s*|ISSUBSET\s*|IN\s*\()((?:\s*'[^']*'\s*,?)+)"
)
_MISP_TYPES = {"ip-src": 0, "ip-dst": 0, "ip-src|port": 0, "ip-dst|port": 0, "domain|ip": 1}

Entry = tuple[str, str | None, float | None]


def read_feed(path: Path) -> pl.DataFrame:
    """The `low` and `high` number of each entry, with the feed's `note` on it and when it `expires`."""
    if path.stat().st_size > MOST_BYTES:
        raise FedidsError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a feed. Split it.")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    is_json = re.match(r'\s*(\{|\[\s*[{"\]])', text)
    entries = pl.DataFrame(list(_in_json(path, text)), _COLUMNS, orient="row") if is_json else _in_lines(text)
    found = entries.hstack(ranges_of(entries["entry"])).drop_nulls("low").drop("entry")
    bits = (
        pl.when(pl.col("low") // (1 << 32) == IPV4 >> 32)
        .then(32 - _SHORTEST_IPV4)
        .otherwise(128 - _SHORTEST_IPV6)
    )
    found = found.filter(pl.col("high") - pl.col("low") < pl.lit(2, pl.UInt128).pow(bits.cast(pl.UInt32)))
    if found.is_empty() and not is_json and re.search(r"(?m)^\s*[^#;\s].*\n\s*[^#;\s]", text):
        raise FedidsError(f"{path} has no IP address or network. A feed is a list, CSV, STIX or MISP file.")
    return found


def _in_lines(text: str) -> pl.DataFrame:
    """A line's entry is in the column that a header names, or else is its first address."""
    lines = pl.Series("line", text.splitlines(), pl.String).str.strip_chars()
    line = pl.col("line")
    rows = lines.to_frame().remove(line.str.contains(r"^([#;]|//|$)"))
    # Reports write 192.0.2[.]1, so that nobody follows it by mistake.
    cells = line.str.replace_many(["[.]", "[:]"], [".", ":"]).str.replace(r"\s[#;].*", "")
    if column := _named_column(lines.head(50).to_list()):
        separator, at = column
        cells = cells.str.extract(rf'^(?:(?:"[^"]*"|[^{separator}])*[{separator}]){{{at}}}([^{separator}]*)')
    four = r"(?:\d{1,3}\.){3}\d{1,3}"
    # A time of day has colons too, but neither a pair of them nor seven.
    six = r"(?:[0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|[0-9A-Fa-f:]*::[0-9A-Fa-f:.]*"
    entry = cells.str.extract(rf"""(?:^|[\s,;|"'\[])((?:{six}|{four})(?:/\d+)?)(?:$|[\s,;|"'\]:])""")
    return rows.select(entry=entry, note=None, expires=None).cast(_COLUMNS)  # type: ignore[arg-type]


def _named_column(lines: list[str]) -> tuple[str, int] | None:
    for line in lines:
        for separator in ",;\t":
            names = [cell.strip("#\"' ") for cell in line.split(separator)]
            found = [at for at, name in enumerate(names) if re.match(_ADDRESS_COLUMN, name)]
            if found and len(names) > 1:
                return separator, found[0]
    return None


def _in_json(path: Path, text: str) -> Iterator[Entry]:
    try:
        yield from _walk(json.loads(text), None)
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise FedidsError(f"{path} is not a whole STIX bundle or MISP export: {error}") from None


def _walk(node: Any, event: str | None) -> Iterator[Entry]:
    """Indicators lie at several depths: in a bundle, an event, its objects, or a search's response."""
    if isinstance(node, list):
        for item in node:
            yield from [(item, event, None)] if isinstance(item, str) else _walk(item, event)
    elif not isinstance(node, dict) or node.get("revoked") or node.get("deleted") in (True, "1"):
        return
    elif node.get("type") == "indicator":
        pattern, until = node.get("pattern", ""), node.get("valid_until")
        expires = until and datetime.fromisoformat(until).astimezone(UTC).timestamp()
        for values in _STIX_ADDRESS.findall(pattern):
            yield from ((value, node.get("name"), expires) for value in re.findall("'([^']*)'", values))
    elif node.get("type") in _MISP_TYPES:
        # MISP's analysts mark which attributes are fit for detection. The others are context.
        if node.get("to_ids") not in (False, "0"):
            yield (
                node["value"].split("|")[_MISP_TYPES[node["type"]]],
                event or node.get("comment") or None,
                None,
            )
    else:
        for key in ("objects", "response", "Event", "Object", "Attribute"):
            yield from _walk(node.get(key), node.get("info", event))
