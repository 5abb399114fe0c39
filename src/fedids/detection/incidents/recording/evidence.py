"""Turning a segment into `Evidence`: its text and numbers, and what is known about its peer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedids.core.text import counted, printable
from fedids.core.times import utc
from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.detectors.behaviours.behaviour import Facts
from fedids.detection.incidents.descriptions import SCORE_LABEL
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import PEERS, Evidence, Incident
from fedids.detection.incidents.recording.samples import Flow
from fedids.detection.incidents.severity import added_up
from fedids.detection.incidents.triage.scopes import PERIOD, SHORTEST
from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.peers.name_patterns import NamePattern
from fedids.detection.peers.vouches import Vouch, Vouches
from fedids.detection.state import marks, services
from fedids.detection.state.conversations import STEPS
from fedids.detection.state.segments import TIMES
from fedids.detection.thresholds import Weights

# A low finding keeps fewer times, since a large site has thousands of such findings each day.
_TIMES_OF_A_LOW_FINDING = 64
DISPUTE = "it claimed to call"
"""These words in a finding's text show that its name was disputed. No stored field says so."""
_PARTS = {name: name.replace("_", " ") for name in Weights.model_fields} | {
    "no_timer": "no round period",
    "persistent_port": "persistent on that port",
    "self_signed": "self-signed certificate",
    "rare_client": "rare TLS client",
    "program": "program downloaded",
    "chain": "began amid other signs",
    "bare_address": "call to a bare address",
    "posted": "data posted unencrypted",
    "address_check": "check of its public address",
    "carries_data": "lookups carry data",
}

Row = Mapping[str, Any]
"""The fields of a segment."""


@dataclass(frozen=True)
class Reputation:
    """What is known of a finding's peer from outside the site. It lowers a finding, and never erases one."""

    vendor: str | None = None
    vouch: Vouch | None = None
    client: Vouch | None = None
    """A vouch for the TLS client. Any program can copy a fingerprint, so it cancels only `rare_client`."""
    rare_client: float = 0.0

    @classmethod
    def of(cls, row: Row, flow: Flow, knowledge: Knowledge, vouches: Vouches | None = None) -> "Reputation":
        if row["context"][-1] & services.WELL_KNOWN:
            return cls("the name is a well-known one")
        if not (row["traits"] & marks.OF_A_SERVICE and flow.dst_ip):
            return cls()
        # The address of a proxy, or of a platform with tenants, says nothing about the peer.
        is_own_address = not flow.signs & (signs.PROXIED | signs.TENANT)
        if is_own_address and (vendor := knowledge.vendor_of(flow.dst_ip)):
            return cls(f"the address is in a service range of {vendor}")
        # A vouch is about regular connections to one peer, and no ordinary software claims a false name for
        # those.
        is_poller = row["traits"] & marks.ONE_PEER and marks.FAMILIES[row["family"]] == "botnet"
        if vouches is None or not is_poller or flow.signs & signs.FALSE_NAME:
            return cls()
        vouch = vouches.of_name(flow.looked_up, row["last"]) if row["looked_up"] else None
        if is_own_address and not flow.signs & signs.UNKNOWN:
            vouch = vouch or vouches.of(flow.dst_ip, flow.dst_port, row["last"])
        if not vouch and (weight := row["parts"].get("rare_client")):
            return cls(client=vouches.of_client(flow.client, row["last"]), rare_client=weight)
        return cls(vouch=vouch)

    @property
    def unvouched(self) -> "Reputation":
        return Reputation(self.vendor)

    def lowered(self, strength: float) -> float:
        """Return a finding's strength in the light of this reputation."""
        if self.vendor:
            return limits.LEAST_STRENGTH
        if self.vouch and strength >= 1:
            return max(min(strength, len(SEVERITIES) - 0.5) - 1, limits.LEAST_STRENGTH)
        if self.client:
            return round(max(strength - self.rare_client, limits.LEAST_STRENGTH), 2)
        return round(strength, 2)

    def notes(self, strength: float) -> list[str]:
        if self.vouch:
            return [
                f"its severity is one step lower because {self.vouch.why}"
                if strength >= 1
                else self.vouch.why
            ]
        if self.client:
            return [f"its TLS client does not count as rare because {self.client.why}"]
        return [self.vendor] if self.vendor else []


def of_behaviour(row: Row, flow: Flow, reputation: Reputation, shared: bool) -> Evidence:
    """Describe all the flows of a behaviour's segment. `shared` says that its source has no own incident."""
    behaviour = BEHAVIOURS[row["detector"]]
    many_names = flow.signs & signs.MANY_NAMES and flow.dst_ip
    name = flow.domain if many_names else flow.trusted_name
    facts = Facts(
        flows=row["flows"],
        seconds=row["last_start"] - row["first"],
        lasted=row["last"] - row["first"],
        figures=row["figures"],
        judged_flows=row["judged_flows"],
        dst_ip=flow.dst_ip or "",
        port=flow.dst_port,
        protocol=flow.protocol,
        to_home=flow.to_home,
        name=name,
        domain=flow.domain,
        proxied=flow.signs & signs.PROXIED > 0,
        sampled=flow.sampling > 1,
        example=printable(flow.example or ""),
    )
    said = behaviour.describe(facts)
    text = "; ".join(
        [
            said.text,
            *([f"seen in a sample of 1 packet in {flow.sampling:,}"] if flow.sampling > 1 else []),
            *_name_notes(flow),
            *_score(row, reputation),
            *_context_notes(row),
            *reputation.notes(row["weighed"]),
        ]
    )
    of_one_peer = not shared and (said.peer or facts.proxied)
    strength, unvouched = reputation.lowered(row["weighed"]), reputation.unvouched.lowered(row["weighed"])
    varies = 0 < 2 * row["least"] < said.numbers.get(PERIOD, 0)
    times, sizes = _latest(row, TIMES if row["weighed"] >= 1 else _TIMES_OF_A_LOW_FINDING)
    return Evidence(
        detector=behaviour.name,
        title=said.title or behaviour.title,
        text=f"from {flow.src_ip}, {text}" if shared else text,
        strength=strength,
        count=row["flows"],
        first=utc(row["first"]),
        last=utc(row["last"]),
        peer=flow.src_ip if shared else said.peer,
        port=None if facts.proxied else said.port,
        name=name if of_one_peer else said.name,
        users=round(row["context"][0]),
        completed=2 * row["completed"] > row["flows"],
        numbers={**said.numbers, SHORTEST: round(row["least"], 1)} if varies else said.numbers,
        times=times,
        parts=row["parts"],
        looked_up=flow.looked_up if of_one_peer and not many_names else None,
        client=flow.client if of_one_peer else None,
        unvouched=unvouched if unvouched > strength else None,
        to_home=None if shared else said.to_home,
        ports=said.ports,
        about=said.about,
        sizes=sizes if row["traits"] & marks.OF_A_SERVICE and row["weighed"] >= 1 else (),
    )


def _name_notes(flow: Flow) -> list[str]:
    if flow.signs & signs.DISPUTED and flow.name:
        by = (
            "the certificate"
            if flow.signs & (signs.SELF_SIGNED | signs.WRONG_CERTIFICATE)
            else "the host's DNS"
        )
        return [f"{DISPUTE} {flow.name}, which {by} does not bear out"]
    return ["anybody can get a name on that platform"] if flow.signs & signs.TENANT else []


def _score(row: Row, reputation: Reputation) -> list[str]:
    """List the parts of a score, unless the finding is low whatever its score."""
    if not row["parts"] or reputation.vendor:
        return []
    return [SCORE_LABEL + ", ".join(f"{_PARTS[name]} {weight:g}" for name, weight in row["parts"].items())]


def _context_notes(row: Row) -> list[str]:
    users, accomplices, age, flags = row["context"]
    users, accomplices, notes = round(users), round(accomplices), []
    what = "that domain" if flags & services.OF_A_DOMAIN else "that network"
    if row["first"] - row["since"] >= limits.DAY / 2 or flags & services.CHRONIC:
        notes.append(f"it has gone on for {wording.span(row['last'] - row['since'])}")
    if accomplices:
        verb = "has" if accomplices == 1 else "have"
        notes.append(f"{counted(accomplices, 'other host')} here {verb} a finding on {what} too")
    if users:
        notes.append(f"{counted(users, 'other host')} here also {'uses' if users == 1 else 'use'} {what}")
    elif flags & services.AMONG_OTHERS and not accomplices:
        notes.append("no other host here uses it")
    if flags & services.ESTABLISHED:
        notes.append(f"it has been used here for {wording.span(age)}")
    elif flags & services.NEW:
        notes.append("it had not been used here before")
    if flags & services.OPEN_SITE:
        notes.append("the site is well known, but anybody can keep files there")
    if flags & services.GATEWAY:
        notes.append("the source acts as a gateway, so look behind it")
    return notes


def of_flows(
    row: Row, finding: Finding, incident: Incident, old: Evidence | None, ends: Mapping[str, int]
) -> Evidence:
    """Add a segment of flows that were scored alone to the `old` evidence. `ends` counts all by peer."""
    name = finding.name
    count = row["unrecorded"] + (old.count if old else 0)
    completed = row["unrecorded_completed"] + (old.numbers.get("completed", 0) if old else 0)
    earlier = old.numbers.get("afterwards", 0) if old else 0
    afterwards = earlier + row["unrecorded"] * finding.numbers.get("afterwards", 0)
    first, last = utc(row["first"]), utc(row["last"])
    if old:
        first, last = min(first, old.first), max(last, old.last)
    if finding.least_flows is None:  # a plug-in has put it in its own words
        text, strength, peer, port = finding.text, finding.strength, finding.peer, finding.port
    else:
        port = row["low_port"] if row["low_port"] == row["high_port"] >= 0 else None
        port = None if old and old.port != port else port
        text = f"{counted(count, 'flow')}{_where(incident, ends, port)} {finding.text}"
        # The incident's peers are those of all its evidence, of which these flows are a share.
        own = round(max(incident.peers.values(), default=count) * min(count / max(incident.count, 1), 1))
        # Flows that were found afterwards may span a week, and must weigh no more than they would have live.
        a_day = round(count / max((last - first).total_seconds() / limits.DAY, 1)) if afterwards else count
        strength = max(
            added_up(finding.strength, finding.least_flows, a_day, own), old.strength if old else 0
        )
        peer = next((end for end, flows in ends.items() if 2 * flows > count), None)
        if peer and NamePattern.parse(peer):  # it was reached through a proxy, whose port says nothing
            peer, port, name = None, None, peer
    numbers = {**finding.numbers, "completed": completed}
    if afterwards:
        found = "found" if afterwards == count else f"{afterwards:,} of them were found"
        text = f"{text.removesuffix('.')}; {found} afterwards, in the remembered traffic, once it was listed"
        numbers["afterwards"] = afterwards
    return Evidence(
        detector=finding.detector,
        title=finding.title,
        text=text,
        strength=round(strength, 2),
        count=count,
        first=first,
        last=last,
        peer=peer,
        port=port,
        name=name,
        users=finding.users,
        completed=2 * completed > count,
        numbers=numbers,
        times=(*(old.times if old else ()), *_latest(row, row["unrecorded"])[0])[-TIMES:],
    )


def _where(incident: Incident, ends: Mapping[str, int], port: int | None) -> str:
    if not ends:
        return ""
    outward = incident.role == "source"
    if len(ends) == 1:
        (peer,) = ends
        return f" to {wording.service(peer, port)}" if outward else f" from {peer}"
    hosts = f"{len(ends)} or more" if len(ends) == PEERS else len(ends)
    return f" {'to' if outward else 'from'} {hosts} hosts{f' on port {port}' if port else ''}"


def _latest(row: Row, most: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return the starts of the segment's latest marks, as many as its ring holds, and the bytes of each."""
    places = np.arange(row["marks"] - min(most, row["marks"], TIMES), row["marks"]) % TIMES
    places = places[np.argsort(row["times"][places])]
    codes = row["sizes"][places]
    sizes = np.exp2(codes / STEPS).round().astype(int).tolist() if codes.all() else ()
    return tuple(row["times"][places].tolist()), tuple(sizes)
