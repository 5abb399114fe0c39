"""An *incident* is the findings on one host, of one family, that lie close together in time.

These classes are stored as JSON and sent in alerts, so their fields keep their names.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

import pydantic_core

from fedids.core.text import counted
from fedids.detection.incidents.families import (
    KINDS,
    OF_SYSTEM_LOGS,
    OF_THE_MODEL,
    SEVERITIES,
    TECHNIQUES,
    Kind,
    Technique,
)

# An incident shows this many flows, and lists this many peers.
SHOWN, PEERS = 5, 20

_REASONS = 4
Role = Literal["source", "target", "many"]
GainSource = Literal["model", "listing", "one-witness", "client"]


class Reported(str):
    """A watchlist's sentence about an entry that the federation has shared, and none of the site's
    feeds has.
    """

    since: float
    """The Unix time at which the entry reached the site."""

    def __new__(cls, text: str, since: float = 0.0) -> Self:
        sentence = super().__new__(cls, text)
        sentence.since = since
        return sentence


@dataclass(frozen=True)
class Driver:
    """A feature that drove an incident, with its value in the strongest flow and the site's usual values."""

    feature: str
    description: str
    observed: str
    normal: str

    def __str__(self) -> str:
        return f"{self.description}: {self.observed} (normal: {self.normal})"


@dataclass(frozen=True)
class Source:
    """One of the addresses that sent most of a flood."""

    address: str
    packets: float


@dataclass(frozen=True)
class Evidence:
    """What one detector found about a host, or about its traffic with one peer, in words and numbers."""

    detector: str
    title: str
    text: str
    strength: float
    count: int
    first: datetime
    last: datetime
    peer: str | None = None
    port: int | None = None
    name: str | None = None
    """The peer's name, from DNS or TLS."""
    users: int = 0
    """How many other home hosts use the peer."""
    completed: bool = False
    """Whether a TCP handshake was completed, so that the flows' source cannot have been forged."""
    numbers: Mapping[str, float] = field(default_factory=dict)
    times: tuple[float, ...] = ()
    """The Unix times at which the latest flows began, for drawing them."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The named signs that add up to the strength, before the site's context changes it."""
    network: str | None = None
    """The owner of the network that the peer is in."""
    sources: tuple[Source, ...] = ()
    """The main sources of a flood, the busiest first."""
    looked_up: str | None = None
    """The peer's exact name, if the host's own lookup of it gave the address. Only such names are shared."""
    client: str | None = None
    """The fingerprint of the host's TLS client."""
    unvouched: float | None = None
    """The strength that it had before other sites' vouches lowered it, if they did."""
    excused: float | None = None
    """The strength that it would have, if an earlier false verdict did not cover it."""
    ends: Mapping[str, int] = field(default_factory=dict)
    """The number of its flows with each of its busiest other ends. It is empty if `peer` is the only one."""
    range: str | None = None
    """The smallest network around its targets, where it has several."""
    to_home: bool | None = None
    """Whether a sweep's targets are home hosts."""
    ports: tuple[int, ...] = ()
    """Its ports, if it has a few and no single `port`."""
    about: str | None = None
    """Anything else that tells it from other findings of its behaviour, such as the account that
    was entered.
    """
    sizes: tuple[int, ...] = ()
    """The bytes that each flow in `times` sent, where those are known."""

    @property
    def own_strength(self) -> float:
        """The strength that it has apart from any false verdict."""
        return self.strength if self.excused is None else self.excused

    @property
    def is_of_model(self) -> bool:
        return self.detector in OF_THE_MODEL

    @property
    def subject(self) -> tuple[str | None, int | None, str | None]:
        return self.peer, self.port, None if self.peer else self.name


@dataclass(frozen=True)
class Gain:
    """A record that the federation found a host before the site's own detectors did.

    `named` is when the federation did, and `own` is when the site's own detectors followed, if they have.
    """

    source: GainSource
    named: datetime
    own: datetime | None = None
    own_incident: str | None = None


@dataclass(frozen=True)
class Asset:
    """What the site's own list says of a machine."""

    name: str | None = None
    owner: str | None = None
    importance: str | None = None
    """One of `SEVERITIES`."""


@dataclass(frozen=True)
class Sample:
    """One of the flows that an incident shows."""

    start: datetime | None = None
    src_ip: str | None = None
    src_port: int | None = None
    dst_ip: str | None = None
    dst_port: int | None = None
    protocol: int | None = None
    uid: str | None = None
    community_id: str | None = None


@dataclass(frozen=True)
class Incident:
    """One incident or health alert. A health alert has no flows.

    By its `role`, `host` is the flows' source, their target host or prefix, or None for many hosts.
    """

    id: str
    family: str
    host: str | None
    role: Role
    severity: str
    count: int
    first: datetime
    last: datetime
    score: float
    model: str
    drivers: tuple[Driver, ...] = ()
    notes: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()
    peers: Mapping[str, int] = field(default_factory=dict)
    """The number of flows with each of the busiest addresses at the other end."""
    strength: float = 0.0
    """The rank of the model's strongest flow, which goes on rising after `score` has reached 1."""
    revision: int = 1
    """This is 1 until the first alert is delivered, and then rises with each delivery."""
    verdict: str | None = None
    evidence: tuple[Evidence, ...] = ()
    """The findings, the strongest first. Incidents of the first release have none."""
    home: bool | None = None
    """Whether `host` is in the site's own networks, where that is known."""
    sensors: tuple[str, ...] = ()
    weight: float = 0.0
    """The sum of all evidence against the host on that day. It ranks the hosts of one severity."""
    reopened: str | None = None
    """Why a false verdict no longer holds."""
    hosts: tuple[str, ...] = ()
    """The hosts that an outbreak's shared alert lists. A stored incident has none."""
    host_count: int = 0
    """How many hosts share the alert. `hosts` holds fewer only where a receiver limits an alert's size."""
    host_name: str | None = None
    """The name that the host gave itself when it took its DHCP lease."""
    mac: str | None = None
    tenant: str | None = None
    addresses: tuple[str, ...] = ()
    """The addresses that the flows came from, if the device has had any other than `host`."""
    gain: Gain | None = None
    weight_alone: float | None = None
    """What `weight` would be without a model's findings. It is None where they make no difference."""
    case: str | None = field(default=None, compare=False)
    """The id of its case, which changes if that joins an outbreak's. A health alert has none."""
    asset: Asset | None = None
    """What the site's list of assets says of `host`."""
    rest: Evidence | None = None
    """One summary of the findings of medium strength or above that the incident has no room to show."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.family]

    @property
    def technique(self) -> Technique | None:
        leading = self.evidence[0].detector if self.evidence else ""
        return TECHNIQUES.get(leading, self.kind.technique)

    @property
    def strongest(self) -> float:
        return self.evidence[0].strength if self.evidence else 0.0

    @property
    def began(self) -> datetime:
        """The start of its findings of medium strength or above. Weaker ones may be ordinary software."""
        return min((item.first for item in self.evidence if item.strength >= 1), default=self.first)

    @property
    def evidence_alone(self) -> tuple[Evidence, ...]:
        """The evidence that is not a model's opinion."""
        return tuple(item for item in self.evidence if not item.is_of_model)

    @property
    def reasons(self) -> list[str]:
        """The reasons for the incident as sentences, the strongest first."""
        strong = [item for item in self.evidence if item.strength] or self.evidence
        texts = [item.text for item in strong[:_REASONS]]
        if more := len(strong) - len(texts):
            texts.append(f"and {more} more like these")
        if len(self.hosts) < self.host_count:
            texts.insert(
                0, f"this alert has room to list {len(self.hosts):,} of its {self.host_count:,} hosts"
            )
        parts = [
            *filter(None, [self.reopened]),
            *self.notes,
            *texts,
            *map(str, self.drivers),
            *self._of_the_device,
        ]
        return [part[:1].upper() + part[1:].removesuffix(".") + "." for part in parts]

    @property
    def _of_the_device(self) -> list[str]:
        facts = [f"calls itself {self.host_name}"] if self.host_name else []
        if self.addresses:
            now = "has no known address now" if self.host == self.mac else f"was last at {self.host}"
            facts += [f"sent this from {', '.join(self.addresses)}", now]
        if len(facts) > 1:
            facts[-1] = f"and {facts[-1]}"
        return [f"the device {', '.join(facts)}"] if facts else []

    @property
    def title(self) -> str:
        title = self.evidence[0].title if self.evidence else self.kind.title
        if self.host_count:
            return f"{title} from {counted(self.host_count, 'more host')}"
        if self.role == "many":
            return f"{title} from {next(iter(self.peers)) if len(self.peers) == 1 else 'many hosts'}"
        if self.host is None:
            return title
        if self.role == "source":
            return f"{title} from {self.host}"
        return f"{title} {'to' if len(self.peers) == 1 else 'from many hosts to'} {self.host}"

    @property
    def summary(self) -> str:
        """The title, the count and the reasons, as one paragraph."""
        unit = (
            "attempt"
            if self.evidence and all(one.detector in OF_SYSTEM_LOGS for one in self.evidence)
            else "flow"
        )
        flows = f": {counted(self.count, unit)}" if self.count else ""
        return " ".join([f"{self.title}{flows}.", *self.reasons])

    def to_json(self) -> str:
        try:
            return pydantic_core.to_json(self).decode()
        except pydantic_core.PydanticSerializationError:  # a file's name may not be valid Unicode
            return json.dumps(self, default=plain)

    @classmethod
    def from_json(cls, text: str, **overrides: Any) -> Self:
        """Read what `to_json` of this or an earlier release wrote. `overrides` replace its fields."""
        fields = parsed(text)
        for sample in fields["samples"]:
            if sample["start"]:
                sample["start"] = datetime.fromisoformat(sample["start"])
        for item in filter(None, [*fields.get("evidence", ()), fields.get("rest")]):
            item["first"] = datetime.fromisoformat(item["first"])
            item["last"] = datetime.fromisoformat(item["last"])
            item.update((name, tuple(item.get(name, ()))) for name in ("times", "sizes", "ports"))
            item["sources"] = tuple(Source(**source) for source in item.get("sources", ()))
        if gain := fields.get("gain"):
            times = {key: datetime.fromisoformat(gain[key]) for key in ("named", "own") if gain[key]}
            fields["gain"] = Gain(**gain | times)
        if fields.get("rest"):
            fields["rest"] = Evidence(**fields["rest"])
        if fields.get("asset"):
            fields["asset"] = Asset(**fields["asset"])
        fields.update(
            evidence=tuple(Evidence(**item) for item in fields.get("evidence", ())),
            sensors=tuple(fields.get("sensors", ())),
            first=datetime.fromisoformat(fields["first"]),
            last=datetime.fromisoformat(fields["last"]),
            drivers=tuple(Driver(**driver) for driver in fields["drivers"]),
            notes=tuple(fields["notes"]),
            hosts=tuple(fields.get("hosts", ())),
            addresses=tuple(fields.get("addresses", ())),
            samples=tuple(Sample(**sample) for sample in fields["samples"]),
            **overrides,
        )
        return cls(**fields)


def parsed(text: str) -> Any:
    """Parse what `Incident.to_json` wrote. Invalid Unicode falls back on the slower standard parser."""
    try:
        return pydantic_core.from_json(text)
    except ValueError:
        return json.loads(text)


def plain(value: object) -> Any:
    """Serialise a time or a dataclass. Pass this as the `default` of `json.dumps`."""
    return value.isoformat() if isinstance(value, datetime) else vars(value)


def is_news(before: Incident | None, after: Incident) -> bool:
    """Tell whether an incident has changed enough for another alert.

    It has if it is new or reopened, has a new severity or listing, or reaches 100, 10,000 or a million flows
    and so on. So it has with each flood that follows a pause, and each severity that it reaches without a
    model's help.
    """

    def level(incident: Incident) -> tuple[object, ...]:
        size = (len(str(incident.count)) - 1) // 2
        floods = sum(item.numbers.get("floods", 0) for item in incident.evidence)
        return incident.verdict, incident.severity, bool(incident.notes), size, floods

    def level_alone(incident: Incident) -> int:
        weight = incident.weight if incident.weight_alone is None else incident.weight_alone
        return min(int(weight), len(SEVERITIES) - 1) if incident.evidence_alone else -1

    if before is None or level(before) != level(after):
        return True
    return after.weight_alone is not None and level_alone(after) > level_alone(before)


def id_from(text: str) -> str:
    """Return the id of an incident, case or outbreak. The same description always gives the same id."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
