"""A *scope* is what a verdict or suppression covers: one behaviour, towards one peer or range, at about one
size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from ipaddress import ip_network
from typing import Any

from fedids.core.addresses import parse_network
from fedids.detection import wording
from fedids.detection.incidents.families import OF_THE_MODEL, THE_REST
from fedids.detection.incidents.incident import PEERS, Evidence, Incident
from fedids.detection.incidents.search import is_address
from fedids.detection.limits import DAY, FLOWS_TO_A_PEER, MANY_FLOWS
from fedids.detection.peers.name_patterns import NamePattern

# A new model may call the same flows something else, so all of a model's findings are one behaviour.
MODEL = "model"
# Traffic is of about the same size up to this many times. A day's window can hold two nightly backups.
_ALLOWED_RISE = 3
# A count of flows depends on how long a finding had gone on when it was judged, so it may grow more.
_ALLOWED_RISE_OF_FLOWS = 10
# A range that is wider than this, by IP version, is too wide to narrow a scope.
_WIDEST_RANGE = {4: 8, 6: 32}

# These parts of a score, and the strength of the behaviours below, come with time alone.
_OF_TIME = {"same_size", "many_calls", "persistent", "persistent_port", "no_timer", "fast", "relentless"}
_LASTING = (MODEL, THE_REST, "dead-server", "sampled-calls")
# Password guessing has this number once a real session has followed it, and is then a further behaviour.
SESSION = "session_bytes"

SIDES = {True: "home hosts", False: "outside hosts", None: None}
PERIOD, FLOWS = "period_seconds", "flows"
# Evidence has this number too, if its rhythm has been much faster at times.
SHORTEST = "shortest_period_seconds"
# These numbers of evidence can be its size, and each has a unit. The first that it has counts.
_UNITS = {
    PERIOD: "calls a day",
    "bytes": "bytes",
    "packets": "packets",
    "flows_a_minute": "flows a minute",
    "queries": "queries an hour",
    "failures": "failed logins",
    **{name: name for name in ("hosts", "servers", "ports", "names", "domains", "tries", "requests")},
}


@dataclass(frozen=True)
class Size:
    """An amount of one of the `numbers` of evidence, or of flows. A period is given as calls a day."""

    amount: float
    number: str

    def __str__(self) -> str:
        if self.number == "bytes":
            return wording.size(self.amount)
        return f"{self.amount:,.0f} {_UNITS.get(self.number, FLOWS)}"


@dataclass(frozen=True)
class Scope:
    """One finding, as far as it concerns one other end.

    Without `peer` or `name`, it has many ends or none.
    """

    behaviour: str
    title: str
    size: Size
    strength: float
    peer: str | None = None
    name: str | None = None
    port: int | None = None
    range: str | None = None
    to_home: bool | None = None
    about: str | None = None
    signs: frozenset[str] = frozenset()
    """The parts of its score that say more than how long it has gone on."""

    @property
    def limit(self) -> Size:
        """The largest size that is still about this one."""
        if self.size.number != FLOWS:
            return replace(self.size, amount=_ALLOWED_RISE * self.size.amount)
        if self.behaviour != MODEL:
            return Size(_ALLOWED_RISE_OF_FLOWS * max(self.size.amount, MANY_FLOWS), FLOWS)
        # A model's finding rises a step at that many flows, which is news unless it was nearly there.
        if self.size.amount < MANY_FLOWS:
            return Size(max(2 * self.size.amount, MANY_FLOWS - 1), FLOWS)
        return Size(_ALLOWED_RISE_OF_FLOWS * self.size.amount, FLOWS)

    @property
    def pattern(self) -> NamePattern | None:
        """The names that it covers. A finding on many names has their domain as its name."""
        if not (exact := NamePattern.parse(self.name or "")):
            return None
        domain = replace(exact, subdomains=True)
        return exact if domain.is_wide else domain

    @property
    def other_end(self) -> str | None:
        end = self.name or self.peer or self.range or SIDES[self.to_home]
        return " ".join(filter(None, [end, None if self.port is None else f"port {self.port}"])) or None

    @property
    def subject(self) -> str:
        """A phrase such as "beacon with 192.0.2.1 port 443"."""
        joint = "on" if self.other_end and self.other_end.startswith("port") else "with"
        about = None if self.about == self.title else self.about
        what = " ".join(filter(None, [wording.uncapitalised(self.title), about]))
        return f" {joint} ".join(filter(None, [what, self.other_end]))

    def __str__(self) -> str:
        return f"{self.subject}, up to {self.limit}"

    def has_end_of(self, other: "Scope") -> bool:
        """Tell whether the other is towards the same peer or range, on the same port.

        A peer with a name is known by that name, at any address. Another name at its address is a new peer.
        """
        if self.port not in (None, other.port) or self.to_home not in (None, other.to_home):
            return False
        if self.about != other.about:
            return False
        if self.name and other.name:
            return self.name == other.name or bool(self.pattern and self.pattern.matches(other.name))
        if self.peer or self.name or other.name or (other.peer and not other.range):
            return self.peer is not None and self.peer == other.peer
        return self.range is None or _is_within(other.range, self.range)

    def change_in(self, other: "Scope") -> str | None:
        """Say in words how the same behaviour, towards the same end, has outgrown this scope, if it has."""
        if other.size.number == self.size.number and other.size.amount > self.limit.amount:
            return f"it has grown from {self.size} to {str(other.size).removesuffix(' flows')}"
        is_stronger = int(other.strength) > int(self.strength)
        # Traffic that only goes on, or grows a little, also gains strength. That is still what was judged.
        if other.signs or other.size.number != FLOWS or self.behaviour in _LASTING:
            is_stronger = is_stronger and bool(other.signs - self.signs)
        if is_stronger:
            return f"it has stronger evidence: {wording.uncapitalised(other.title)}"
        return None


def behaviour_of(detector: str) -> str:
    return MODEL if detector in OF_THE_MODEL else detector


def amount_of(number: str, value: Any) -> Any:
    """Turn one of the numbers of evidence, or a column of them, into a size."""
    return DAY / value if number == PERIOD else value


def scopes_of(incident: Incident) -> list[Scope]:
    """List all that a verdict on the incident is about."""
    scopes = [scope for item in findings_of(incident) for scope in scopes_in(item)]
    if incident.rest and incident.family == "scan":
        # A scanner tries more ports and hosts than an incident can show, so its range stands for them.
        (rest,) = scopes_in(incident.rest)
        largest = {
            (one.behaviour, one.to_home): one for one in sorted(scopes, key=lambda one: one.size.amount)
        }
        wide = [replace(one, port=None, peer=None, range=rest.range) for one in largest.values()]
        scopes = [*(one for one in wide if one.range or one.to_home is not None), *scopes]
    return list(dict.fromkeys([*scopes, *(scopes_in(incident.rest) if incident.rest else ())]))


def findings_of(incident: Incident) -> tuple[Evidence, ...]:
    """Return the incident's evidence. One of the first release has none, so a model's finding stands in."""
    about = (incident.kind.title, "", 0.0, incident.count, incident.first, incident.last)
    return incident.evidence or (Evidence(OF_THE_MODEL[0], *about, ends=incident.peers),)


def scopes_in(item: Evidence, *, main: bool = False) -> Iterator[Scope]:
    """Yield a finding's scopes. With `main`, yield only those that a verdict must cover to hold for it."""
    number = next((name for name in _UNITS if item.numbers.get(name)), None)
    size = Size(amount_of(number, item.numbers[number]), number) if number else Size(item.count, FLOWS)
    if item.numbers.get(SHORTEST) and not main:
        size = Size(amount_of(PERIOD, item.numbers[SHORTEST]), PERIOD)
    scope = Scope(behaviour_of(item.detector), item.title, size, item.own_strength, about=item.about)
    for port in item.ports or [item.port]:
        yield from _with_ends(
            replace(scope, port=port, signs=frozenset({*item.parts} - _OF_TIME)), item, main
        )


def _with_ends(scope: Scope, item: Evidence, main: bool) -> Iterator[Scope]:
    if item.name or (item.peer and not item.ends):
        # The hosts that a scanner tries are covered by a verdict on their range too.
        scanned = item.peer if main and item.detector == "port-scan" and is_address(item.peer or "") else None
        yield (scope := replace(scope, peer=item.peer, name=item.name, range=scanned))
        if SESSION in item.numbers:
            yield replace(scope, behaviour=SESSION, title="A session after the guesses")
        return
    # A model errs on single flows all day, so only its busy peers must be the same.
    ends, is_lenient = item.ends, main and item.is_of_model
    if is_lenient:
        busy = {end: flows for end, flows in ends.items() if flows >= FLOWS_TO_A_PEER}
        ends = busy or (ends if len(ends) < PEERS else {})
    for end, flows in ends.items():
        stray = end if is_lenient and flows < FLOWS_TO_A_PEER and is_address(end) else None
        yield replace(scope, name=end) if NamePattern.parse(end) else replace(scope, peer=end, range=stray)
    is_a_place = item.range and (one := ip_network(item.range)).prefixlen >= _WIDEST_RANGE[one.version]
    if not ends or (
        len(ends) >= PEERS and (item.is_of_model or (is_a_place and item.detector != "rotation"))
    ):
        yield replace(scope, range=item.range if is_a_place else None, to_home=item.to_home)


def _is_within(inner: str | None, outer: str) -> bool:
    network = parse_network(inner)
    return network is not None and all(network[end] in ip_network(outer) for end in (0, -1))
