"""Finds the addresses and names in a JSON feed: a STIX bundle, a MISP export or a list of objects."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from fedids.detection.incidents.search import is_address
from fedids.flows.shapes.shape import key_of
from fedids.intelligence.feeds.feed_lines import ADDRESS_COLUMN, NAME_COLUMN, TYPE_COLUMN, URL_COLUMN

_STIX_VALUES = re.compile(
    r"(?:(?:ipv[46]-addr|domain-name):value|_ref(?:s\[(?:\*|\d+)\])?\.value)"
    r"\s*(?:=\s*|ISSUBSET\s*|IN\s*\()((?:\s*'[^']*'\s*,?)+)"
)
_MISP_TYPES = re.compile(r"(ip-src|ip-dst|hostname)(\|port)?|domain(\|ip)?")
_CONTAINERS = ("objects", "response", "Event", "Object", "Attribute")
# Other services put their list of objects under one of these keys.
_LISTS = ("data", "results", "indicators", "items")
_VERDICT = re.compile(r"(?i)success|ok|result|(http|error)?_?(status|code|status_?code)")
_FAILURE = re.compile(r"(?i)false|error|fail(ed|ure)?|[45]\d\d")


class Entry(NamedTuple):
    entry: str | None
    """An address, network or name. It is None for an indicator that gives none of these."""
    note: str | None = None
    starts: float | None = None
    expires: float | None = None


def entries_in_json(text: str) -> tuple[list[Entry], bool]:
    """Return the entries, and whether the document has the form of a feed even if it lists nothing."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        document = [json.loads(line) for line in text.splitlines() if line.strip()]
    if isinstance(document, dict) and _is_failure(document):
        return [], False
    return list(_walk(document, None)), _is_feed(document)


def _is_failure(answer: dict[str, Any]) -> bool:
    """Return whether a server's answer says that the request failed, whatever else it holds."""
    verdicts = (value for key, value in answer.items() if _VERDICT.fullmatch(key))
    return _is_error(answer) or any(_FAILURE.fullmatch(str(value)) for value in verdicts)


def _is_feed(node: Any) -> bool:
    if isinstance(node, list):
        return not node or any(map(_is_feed, node))
    if not isinstance(node, dict) or _is_error(node):
        return False
    # An empty list beside a message is taken for an error, and not for an empty feed.
    has_message = any(node.get(key) for key in ("message", "msg", "detail", "reason"))
    return _is_standard(node) or (not has_message and any(_is_feed(node.get(key)) for key in _CONTAINERS))


def _is_error(node: dict[str, Any]) -> bool:
    return bool(node.get("error") or node.get("errors"))


def _is_standard(node: dict[str, Any]) -> bool:
    """Return whether this is a STIX object, whose id begins with its type, or a MISP attribute."""
    kind = node.get("type")
    return kind == "bundle" or str(node.get("id")).startswith(f"{kind}--") or "to_ids" in node


def _walk(node: Any, event: str | None, in_list: bool = False) -> Iterator[Entry]:
    """Yield the entries at any depth: in a bundle, an event, its objects, or a search's response."""
    if isinstance(node, list):
        for item in _without_observed(_latest_versions(node)):
            if isinstance(item, str):
                yield Entry(item, event)
            else:
                yield from _walk(item, event, in_list=True)
    elif not isinstance(node, dict) or node.get("revoked") or node.get("deleted") in (True, "1"):
        return
    elif node.get("type") == "indicator":
        yield from _of_indicator(node)
    elif node.get("type") == "domain-name":
        yield Entry(node["value"])
    elif node.get("to_ids") in (False, "0", "false"):
        # MISP's analysts mark which attributes are fit for detection. The others are context.
        return
    elif "value" in node and _MISP_TYPES.fullmatch(str(node.get("type"))):
        values = (value for value in node["value"].split("|") if not value.isdigit())
        yield from (Entry(value, event or node.get("comment") or None) for value in values)
    elif keys := [key for key in (*_CONTAINERS, *_LISTS) if isinstance(node.get(key), list | dict)]:
        for key in keys:
            within = _walk(node[key], node.get("info", event))
            # MISP's object for a URL repeats the URL's host and domain as attributes of their own.
            yield from _addresses_only(within) if node.get("name") == "url" else within
    elif _is_standard(node):
        if "value" in node:
            yield Entry(None)
    elif in_list and not _is_error(node):
        yield Entry(_of_object(node))


def _of_indicator(node: dict[str, Any]) -> Iterator[Entry]:
    # STIX 2.0 keeps an indicator's types in its labels.
    if "benign" in (node.get("indicator_types") or node.get("labels") or ()):
        return
    pattern, validity = node.get("pattern", ""), (node.get("valid_from"), node.get("valid_until"))
    values = (value for some in _STIX_VALUES.findall(pattern) for value in re.findall("'([^']*)'", some))
    entries = (Entry(value, node.get("name"), *map(_seconds, validity)) for value in values)
    is_url = "AND" in pattern and re.search("url:value|request_value", pattern)
    yield from list(_addresses_only(entries) if is_url else entries) or [Entry(None)]


def _of_object(node: dict[str, Any]) -> str | None:
    """Read an object as a table's row. A name beside an address is only that address's reverse name."""

    def field(column: str) -> str:
        texts = (value for key, value in node.items() if re.match(column, key_of(key)))
        return next((value for value in texts if isinstance(value, str)), "")

    address = re.sub(r"^([\d.]+):\d+$", r"\1", field(ADDRESS_COLUMN))
    if is_address(address.partition("/")[0]):
        return address
    is_name = re.search(r"(?i)domain|host|fqdn|^$", field(TYPE_COLUMN)) and not field(URL_COLUMN)
    return field(NAME_COLUMN) if is_name else None


def _seconds(text: str | None) -> float | None:
    if not text:
        return None
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _addresses_only(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (one for one in entries if one.entry and is_address(one.entry))


def _latest_versions(items: list[Any]) -> list[Any]:
    """Keep one version of each STIX indicator: a revoked one, since that is final, or else the newest."""
    versions: dict[Any, list[Any]] = {}
    for at, item in enumerate(items):
        is_indicator = isinstance(item, dict) and item.get("type") == "indicator" and "modified" in item
        versions.setdefault(item.get("id", at) if is_indicator else at, []).append(item)
    return [
        max(same, key=lambda one: (bool(one.get("revoked")), _seconds(one["modified"])))
        if same[1:]
        else same[0]
        for same in versions.values()
    ]


def _without_observed(items: list[Any]) -> list[Any]:
    """Leave out the STIX domain objects that were merely observed, or that an indicator already covers."""
    objects = [item for item in items if isinstance(item, dict)]
    if not any(item.get("type") == "domain-name" for item in objects):
        return items
    patterns = (item.get("pattern", "") for item in objects if item.get("type") == "indicator")
    mentioned = {word for pattern in patterns for word in re.findall(r"[\w.-]+", pattern)}
    observations = (item for item in objects if item.get("type") == "observed-data")
    mentioned |= {id for item in observations for id in item.get("object_refs", ())}
    return [
        item
        for item in objects
        if item.get("type") != "domain-name" or mentioned.isdisjoint((item["value"], item.get("id")))
    ]
