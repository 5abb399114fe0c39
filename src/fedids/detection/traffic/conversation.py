"""Turning stored rows into a conversation as an analyst reads it, with why it was or was not reported."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fedids.core.addresses import prefix_around
from fedids.core.arrays import gather
from fedids.core.times import utc
from fedids.detection.ingest import ports
from fedids.detection.peers import signs
from fedids.detection.traffic import rows as fields
from fedids.detection.traffic.devices import Device
from fedids.detection.traffic.pages import Manifest, Query
from fedids.detection.wording import uncapitalised

# The bits `FROM_HOME` and `TO_HOME` are an index into this.
DIRECTIONS = ("outside", "outbound", "inbound", "internal")
_LOWERED = {
    fields.POPULAR: "popular here",
    fields.ESTABLISHED: "long in use here",
    fields.GATEWAY: "the host is a gateway",
    fields.ROLE: "the work of the host's role",
}
_PROTOCOLS = {None: None, ports.TCP: "tcp", ports.UDP: "udp", ports.ICMP: "icmp", ports.ICMPV6: "icmp6"}
_MOST_INCIDENTS = 50
# Most of an incident's body is these lists, which take long to parse.
_PLOTS = re.compile(r'"(?:times|sizes)":\[[^]]*]')

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A source's flows to one address and service under one name, or its DNS lookups of one name."""

    host: str
    tenant: str | None
    mac: str | None
    """The MAC address of the source's device, where devices are followed."""
    host_name: str | None
    peer: str | None
    """The destination's address, which is the proxy's if a name was `proxied`. A lookup has none."""
    name: str | None
    disputed_name: str | None
    """A name that the host claimed, and that its lookups or the certificate do not bear out."""
    port: int | None
    protocol: int | None
    direction: str
    proxied: bool
    first: datetime
    last: datetime
    flows: int
    answered: int
    """Where the sensor cannot tell, a flow counts neither as answered nor as failed."""
    failed: int
    lookups: int
    sent: int | None
    """The bytes that the host sent, or None if the logs do not give them."""
    received: int | None
    sensor: str | None
    reason: str
    """One of the words in docs/traffic.md, which `why` puts into a phrase."""
    why: str
    incident: str | None = None
    severity: str | None = None
    rule: int | None = None

    @property
    def service(self) -> str:
        if self.peer is None:
            return "DNS lookup"
        protocol = _PROTOCOLS.get(self.protocol, f"protocol {self.protocol}")
        has_port = self.port is not None and self.protocol not in (ports.ICMP, ports.ICMPV6)
        return "/".join(filter(None, [str(self.port) if has_port else None, protocol]))


class _Reason(NamedTuple):
    reason: str
    why: str
    incident: str | None = None
    severity: str | None = None


class Reasons:
    """Explains rows by what the engine noted in them, and by their incidents and rules as they stand."""

    def __init__(
        self,
        query: Query,
        texts: Mapping[int, str],
        manifest: Manifest,
        devices: Mapping[int, Device],
    ) -> None:
        self._query, self._texts, self._manifest, self._devices = query, texts, manifest, devices
        self._incident, self._evidence_on = cache(self._read_incident), cache(self._read_evidence_on)

    def explain(self, keys: np.ndarray, rows: np.ndarray) -> list[Conversation]:
        """Add up the rows of the conversations that have these keys, and return those in the keys' order."""
        # Each day may have its own incident, and the latest one stands for the conversation.
        found = gather(rows, rows["finding"] != 0)
        found = gather(found, np.lexsort((found["finding"], found["part"] // fields.PARTS_A_DAY)))
        latest = dict(found[["conversation", "finding"]].tolist())
        totals = (
            dict(zip(fields.FIELDS, row, strict=True)) for row in fields.merged(rows, by_part=False).tolist()
        )
        by_key = {
            row["conversation"]: row | {"finding": latest.get(row["conversation"], 0)} for row in totals
        }
        return [self._conversation(by_key[key]) for key in keys.tolist()]

    def _conversation(self, row: Row) -> Conversation:
        facts, device, name = row["facts"], self._devices.get(row["device"]), self._texts.get(row["name"])
        host = fields.address_text(row["host_top"], row["host"], self._texts)
        peer = (
            None if facts & fields.LOOKUP else fields.address_text(row["peer_top"], row["peer"], self._texts)
        )
        tenant, is_disputed = self._manifest.tenants[row["tenant"]], row["signs"] & signs.DISPUTED
        # An incident stands at the address that its device has now.
        source = (device.address or device.mac or host) if device else host
        reason = self._finding(row, source, peer, tenant) or self._suppression(row) or _unreported(row)
        return Conversation(
            host=host,
            tenant=tenant,
            mac=device.mac if device else None,
            host_name=device.name if device else None,
            peer=peer,
            name=None if is_disputed else name,
            disputed_name=name if is_disputed else None,
            port=row["port"] if row["port"] >= 0 else None,
            protocol=row["protocol"] if row["protocol"] >= 0 else None,
            direction=DIRECTIONS[facts & (fields.FROM_HOME | fields.TO_HOME)],
            proxied=row["signs"] & signs.PROXIED > 0,
            first=utc(row["first"]),
            last=utc(row["last"]),
            flows=0 if facts & (fields.LOOKUP | fields.LATE_NAME) else row["count"],
            answered=row["answered"],
            failed=row["failed"],
            lookups=row["count"] if facts & fields.LOOKUP else 0,
            sent=row["sent"] if facts & fields.KNOWS_SENT else None,
            received=row["received"] if facts & fields.KNOWS_RECEIVED else None,
            sensor=self._texts.get(row["sensor"]),
            rule=row["rule"] or None,
            **reason._asdict(),
        )

    def _finding(self, row: Row, host: str, peer: str | None, tenant: str | None) -> _Reason | None:
        """Find the conversation's incident, and the evidence in that which speaks of it."""
        name = self._texts.get(row["name"])

        def is_about(item: Row) -> bool:
            is_peer = (item["peer"] and item["peer"] in (host, peer)) or (name and item["name"] == name)
            return bool(is_peer and item["port"] in (None, row["port"]) and _overlaps(item, row))

        if row["finding"]:
            query = "SELECT incident FROM segments WHERE key BETWEEN ? AND ?"
            if not (ids := self._query(query, *fields.segments_of(row["finding"]))):
                return _Reason("reported", "flagged, but its incident is no longer kept")
            incident = self._incident(ids[0][0])
            detector, title = self._manifest.behaviours.get(fields.topic_of(row["finding"]), (None, None))
            own = [item for item in incident["evidence"] if detector in (None, item["detector"])]
            of_many = (item for item in own if not item["peer"] and _overlaps(item, row))
            strength = float(fields.strengths_of(np.array(row["finding"])))
            unlisted = {"title": title or "a further finding", "strength": strength}
            return _reported(row, incident, next(chain(filter(is_about, own), of_many), unlisted))
        if row["rule"]:
            return None
        # A finding also covers the calls that led up to it, which may have gone to another address.
        evidence = self._evidence_on(host, tenant, "source")
        if found := next((pair for pair in evidence if is_about(pair[1])), None):
            return _reported(row, *found)
        # Which flows led up to a sweep or a flood is not known, but only which went on at that time.
        during = [pair for pair in evidence if not pair[1]["peer"] and pair[1]["port"] == row["port"]]
        if peer and row["facts"] & (fields.TO_HOME | fields.FLOOD):
            on_target = (pair for one in _around(peer) for pair in self._evidence_on(one, tenant, "target"))
            during += [pair for pair in on_target if pair[0]["family"] == "dos"]
        for incident, item in (pair for pair in during if _overlaps(pair[1], row)):
            if row["facts"] & fields.FLOOD and incident["family"] == "dos":
                return _reported(row, incident, item)
            why = f"not flagged itself, but at the time of a finding: {uncapitalised(item['title'])}"
            return _Reason("during", why, incident["id"], incident["severity"])
        return None

    def _suppression(self, row: Row) -> _Reason | None:
        if not row["rule"]:
            return None
        reasons = self._query("SELECT reason FROM suppressions WHERE id = ?", row["rule"])
        about = f": {reasons[0][0]}" if reasons else ", which has been removed"
        return _Reason("suppressed", f"suppressed by rule {row['rule']}{about}")

    def _read_incident(self, id: str) -> Row:
        ((body, verdict),) = self._query("SELECT body, verdict FROM incidents WHERE id = ?", id)
        return {"evidence": [], **json.loads(_PLOTS.sub('"plot":0', body)), "verdict": verdict}

    def _read_evidence_on(self, host: str, tenant: str | None, role: str) -> list[tuple[Row, Row]]:
        """List each piece of evidence in the host's latest incidents, after its incident."""
        query = """SELECT id FROM incidents WHERE host = ? AND tenant IS ? AND role = ?
            ORDER BY last DESC LIMIT ?"""
        incidents = (self._incident(id) for (id,) in self._query(query, host, tenant, role, _MOST_INCIDENTS))
        return [(incident, item) for incident in incidents for item in incident["evidence"]]


def _overlaps(item: Row, row: Row) -> bool:
    first, last = (datetime.fromisoformat(item[end]).timestamp() for end in ("first", "last"))
    return bool(first - 1 <= row["last"] and row["first"] <= last + 1)


@lru_cache(maxsize=1024)
def _around(address: str) -> list[str]:
    """Return the address, and the prefixes around it that a flood's incident may name."""
    prefix = prefix_around(address)
    return [address, *_around(prefix)] if prefix else [address]


def _reported(row: Row, incident: Row, item: Row) -> _Reason:
    """Give the reason for a conversation that is in an incident. `item` is the evidence on it."""
    about, title = (incident["id"], incident["severity"]), uncapitalised(item["title"])
    also = f"; rule {row['rule']} suppressed some of it" if row["rule"] else ""
    if incident["verdict"] == "false" or item.get("excused"):
        return _Reason("judged-false", f"judged false: {title}{also}", *about)
    if item["strength"] >= 1:
        return _Reason("reported", f"reported: {title}{also}", *about)
    causes = [*_reputation_of(row), *(text for bit, text in _LOWERED.items() if row["facts"] & bit)]
    if item.get("unvouched"):
        causes.append("other sites vouch for it")
    return _Reason("low", "; ".join([f"reported as low: {title}", *causes]) + also, *about)


def _reputation_of(row: Row) -> list[str]:
    if row["signs"] & signs.WELL_KNOWN:
        return ["a well-known name"]
    return ["a vendor's or a public resolver's address"] if row["signs"] & signs.VENDOR else []


def _unreported(row: Row) -> _Reason:
    """Give as the reason the first step of the engine that set the conversation aside, or what it showed."""
    facts, direction = row["facts"], DIRECTIONS[row["facts"] & (fields.FROM_HOME | fields.TO_HOME)]
    causes = (
        (facts & fields.BROADCAST, "not-judged", "broadcast or multicast, which no behaviour judges"),
        (facts & fields.FLOOD, "flood", "counted with a flood, and not judged alone"),
        (row["signs"] & signs.RELAYED, "relayed", "relayed for a client, who is judged instead"),
        (facts & fields.LOOKUP, "no-finding", "lookups without a finding"),
        (
            facts & fields.LATE_NAME,
            "late-name",
            "the name was read after its flows, which count under the address",
        ),
        (direction == "inbound", "no-finding", "inbound, without a finding"),
        (direction == "internal", "no-finding", "between home hosts, without a finding"),
        (not row["count"], "no-finding", "still open, without a finding"),
        (not facts & fields.REQUEST, "not-judged", "no request, so its timing is not judged"),
        (facts & fields.ROUTINE, "routine", "a routine service, whose timing is not judged"),
        (facts & fields.REGULAR, "too-weak", "regular, but with too little else against it"),
        (row["failed"] == row["count"], "unanswered", "never answered, without a finding"),
        (facts & fields.MANY_CALLS, "not-regular", "not regular"),
        (facts & fields.BARELY_SAMPLED, "sampled", "too little of it was sampled to show a rhythm"),
        (True, "too-few-calls", "too few calls to show a rhythm"),
    )
    reason, why = next((reason, why) for holds, reason, why in causes if holds)
    return _Reason(reason, "; ".join([why, *_reputation_of(row)]))
