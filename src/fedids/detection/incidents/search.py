"""Finding stored incidents, above all by an address, a network or a name at either end."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Literal

from fedids.core.addresses import end_in, number_of, parse_network
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection.incidents.families import KINDS, SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.peers.name_patterns import LISTED_DOMAIN, plain_name

# No address or name has such a key.
_GAIN_KEY = "!gain"
# This matches an id, or enough of its beginning to search for.
ID = re.compile(r"[0-9a-f]{6,32}")
# This query finds the cases whose id matches a pattern, or did before a merge. It takes the pattern twice.
CASES_LIKE = """SELECT case_id FROM incidents WHERE case_id GLOB ?
    UNION SELECT case_id FROM merged_cases WHERE id GLOB ?"""

# A few matches are quickest to list first. With many it is quicker to try each incident.
_AT_AN_END = """CASE WHEN NOT EXISTS (SELECT 1 FROM ends WHERE key BETWEEN ? AND ? LIMIT 1 OFFSET 5000)
    THEN id IN (SELECT incident FROM ends WHERE key BETWEEN ? AND ?)
    ELSE EXISTS (SELECT 1 FROM ends WHERE incident = id AND key BETWEEN ? AND ?) END"""


@dataclass(frozen=True)
class Filter:
    """Which incidents to list. A field that is None does not restrict them."""

    severity: str | None = None
    family: str | None = None
    """The family, as an analyst has corrected it."""
    host: str | None = None
    """An address, a network or a domain at either end, or the host's own name or MAC address."""
    verdict: str | None = None
    """"true", "false", or "open" for none yet."""
    since: datetime | None = None
    """The earliest time at which an incident's last flow may lie."""
    assignee: str | None = None
    """Whom they are assigned to. The empty name stands for nobody."""
    role: Literal["source", "other"] | None = None
    """Whether `host`, or else any single host, must be the one that does the harm, or must not be."""
    after: Incident | None = None
    """An incident after which the list goes on, in its own order."""
    tenant: str | None = None
    """The empty name stands for the sensors that belong to no tenant."""
    gained: bool = False
    """Whether to list only the incidents that the federation has named first, or has lowered."""
    text: str | None = None
    """What a person has typed: anything that `host` takes, a part of a name, an owner, or an id."""
    case: str | None = None

    def where(self) -> tuple[str, list[object]]:
        """Return the filter as an SQL condition and its values."""
        for what, value, known in (("severity", self.severity, SEVERITIES), ("family", self.family, KINDS)):
            if value not in (None, *known):
                raise FedidsError(f"there is no {what} '{value}'. Choose from: {', '.join(known)}")
        single = {
            "severity = ?": SEVERITIES.index(self.severity) if self.severity else None,
            "coalesce(label, family) = ?": self.family,
            "coalesce(verdict, 'open') = ?": self.verdict,
            "last >= ?": self.since.timestamp() if self.since else None,
            "coalesce(assignee, '') = ?": self.assignee,
            "case_id = ?": self.case,
            "coalesce(tenant, '') = ?": self.tenant and printable(self.tenant),
        }
        tests: dict[str, list[object]] = {test: [v] for test, v in single.items() if v is not None}
        if self.host:
            tests[_AT_AN_END] = [*_range_of(self.host)] * 3
        if self.text:
            tests.update([_searching(self.text)])
        if self.gained:
            tests["id IN (SELECT incident FROM ends WHERE key = ?)"] = [_GAIN_KEY]
        if self.role:
            source = f"(role = 'source' AND host {'IS ?' if self.host else 'NOTNULL'})"
            tests[source if self.role == "source" else f"NOT {source}"] = (
                [printable(self.host)] if self.host else []
            )
        if after := self.after:
            place = [-SEVERITIES.index(after.severity), -after.last.timestamp(), after.id]
            tests["(-severity, -last, id) > (?, ?, ?)"] = [*place]
        return " AND ".join(tests) or "1", [value for values in tests.values() for value in values]


def _searching(text: str) -> tuple[str, list[object]]:
    """Return the SQL condition and the values that search for what a person has typed.

    A part of a name, or a domain above it, counts only if no incident has the name or one under it.
    """
    end = end_in(text)
    bounds = _range_of(end)
    if is_address(end):
        return _AT_AN_END, [*bounds] * 3
    labels = bounds[0][1:-1].split(".")  # a key has them in reverse order
    domains = [f"~{'.'.join(labels[:count])}." for count in range(2, min(len(labels), 10))]
    by_name = f"""CASE WHEN ? OR EXISTS (SELECT 1 FROM ends WHERE key BETWEEN ? AND ?) THEN {_AT_AN_END}
        ELSE id IN (SELECT incident FROM ends WHERE key > '~'
        AND (key GLOB ? OR key IN (SELECT value FROM json_each(?)))) END"""
    by_asset = """id IN (SELECT id FROM incidents WHERE asset NOTNULL
        AND (json_extract(asset, '$[0]') GLOB ? OR json_extract(asset, '$[1]') GLOB ?))"""
    by_id = f"id IN (SELECT id FROM incidents WHERE id GLOB ? OR case_id IN ({CASES_LIKE}))"
    part_of_a_name = f"*{'*.*'.join(map(_in_any_case, labels))}*"
    tests: dict[str, list[object]] = {
        by_name: [end.startswith("*."), *bounds * 4, part_of_a_name, json.dumps(domains)],
        by_asset: [f"*{_in_any_case(printable(text.strip()))}*"] * 2,
    }
    if ID.fullmatch(id := text.strip().lower()):
        tests[by_id] = [f"{id}*"] * 3
    return f"({' OR '.join(tests)})", [value for values in tests.values() for value in values]


def _in_any_case(text: str) -> str:
    """Make a pattern for GLOB. LIKE would ignore the case only of ASCII letters."""
    letters = (f"[{one}{one.swapcase()}]" if one.isalpha() or one in "*?[" else one for one in text[:300])
    return "".join(letters)


def keys_of(incident: Incident) -> list[str]:
    """Return the search keys of all the addresses and names that an incident has kept."""
    texts = {incident.host, incident.host_name, incident.mac, *incident.peers}
    texts.update(text for item in incident.evidence for text in (item.peer, item.name, *item.ends))
    texts.update(text for sample in incident.samples for text in (sample.src_ip, sample.dst_ip))

    # A listed domain is in no field, so it is read from the note, whose first words `LISTED_DOMAIN` fixes.
    listings = (note.removeprefix(LISTED_DOMAIN) for note in incident.notes if note.startswith(LISTED_DOMAIN))
    texts.update(name for listing in listings for name in listing.split()[:1])
    gained = incident.gain or any(item.unvouched for item in incident.evidence)
    return sorted(sort_key(text) for text in texts if text) + ([_GAIN_KEY] if gained else [])


def sort_key(text: str) -> str:
    """Return the key under which an address or a name is found. Addresses sort by their numbers."""
    try:  # Nearly every text is a plain address, which the general parser is slow to read.
        return _key(text)
    except (OSError, ValueError):
        return _range_of(text)[0]


def is_address(text: str) -> bool:
    """Tell whether the text is an address or a network, and so no name."""
    return not _range_of(text)[0].startswith("~")


@lru_cache(maxsize=4096)
def _range_of(text: str) -> tuple[str, str]:
    """Return the first and last key of a network's addresses, or of a domain and the names under it."""
    text = text.strip()
    if network := parse_network(text):
        return _key(str(network[0])), _key(str(network[-1]))
    labels = printable(plain_name(text)).removeprefix("*.").strip(".").split(".")
    key = f"~{'.'.join(reversed(labels))}."
    return key, key + "\U0010ffff"


def _key(address: str) -> str:
    return f"{number_of(address):032x}"
