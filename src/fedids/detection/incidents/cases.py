"""A case is the incidents of one infection: one host's over time, or those of an outbreak."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.core.times import utc
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset, Evidence, Incident
from fedids.detection.incidents.search import CASES_LIKE, ID, is_address
from fedids.detection.incidents.triage.scopes import findings_of
from fedids.detection.store.database import Store, counts_by_severity
from fedids.detection.wording import uncapitalised

# A case's stages are read from this many of its most severe incidents, and as many of its earliest.
_READ = 60
_OF_CASE = "FROM incidents INDEXED BY of_case WHERE case_id = ?"
# Ordinary hosts have low incidents every day, so an infection begins with its first medium one.
_BEGAN = "coalesce(min(first) FILTER (WHERE severity > 0), min(first))"
_SIGNS = "FROM incidents INDEXED BY of_case JOIN signs ON incident = id WHERE case_id = ?"


@dataclass(frozen=True)
class Stage:
    """All of a case's findings of one behaviour. `strongest` is one of them, and is in `incident`."""

    title: str
    first: datetime
    last: datetime
    hosts: int
    peers: tuple[str, ...]
    strongest: Evidence
    incident: Incident


@dataclass(frozen=True)
class Member:
    """A host of a case. `incident` is the id of its most severe incident, and `open` counts the unjudged."""

    address: str
    tenant: str | None
    first: datetime
    last: datetime
    severity: str
    incidents: int
    open: int
    incident: str
    asset: Asset | None


class Case:
    """A stored case. While it has open incidents, its severity and its `leading` incident come from those."""

    def __init__(self, store: Store, id: str) -> None:
        self._store, self.id = store, id
        ((self.incident_count, self.open, true, self.host_count, first, last),) = store.run(
            f"""SELECT count(*), count(*) - count(verdict), sum(verdict IS 'true'), count(DISTINCT host),
            {_BEGAN}, max(last) {_OF_CASE}""",
            id,
        )
        leading = self._incidents(
            "verdict ISNULL DESC, verdict DESC, severity DESC, weight DESC, last DESC", 1
        )
        if not (self.incident_count and leading):
            raise FedidsError(f"{store.folder} has no case {id}")
        self.first, self.last = utc(first), utc(last)
        self.verdict = None if self.open else "true" if true else "false"
        self.is_confirmed, self.leading = bool(true), leading[0]

    @property
    def severity(self) -> str:
        return self.leading.severity

    @property
    def title(self) -> str:
        if self.host_count < 2:
            return self.leading.title
        commonest = self._shared_findings[0] if self._shared_findings else findings_of(self.leading)[0].title
        title = f"Outbreak on {counted(self.host_count, 'host')}: {commonest}"
        if rare := self.rare_findings:
            title += f"; also {rare[0]}"
        if len(rare) > 1:
            title += f", and {len(rare) - 1:,} more"
        return title

    @property
    def rare_findings(self) -> list[str]:
        """An outbreak's open findings that most of its hosts lack, in words.

        They may be another infection.
        """
        others = self._shared_findings[1:] if self.host_count > 1 else []
        return [
            f"{uncapitalised(str(one))} on {counted(one.hosts, 'host')}"
            for one in others
            if 2 * one.hosts <= self.host_count
        ]

    @cached_property
    def incidents(self) -> list[Incident]:
        """Its incidents in order of time. Of a large case, only those that its stages need are read."""
        chosen = [*self._incidents("severity DESC, weight DESC", _READ), *self._incidents("first", _READ)]
        rest = (self._store.incident(id) for _, _, id, *_ in self._signs)
        return sorted(
            {one.id: one for one in (*chosen, *rest) if one}.values(), key=lambda one: (one.first, one.id)
        )

    @cached_property
    def stages(self) -> list[Stage]:
        """What the hosts did, in order of time. What was marked false is left out, unless everything was."""
        found = defaultdict[str, list[tuple[Evidence, Incident]]](list)
        for incident in self.incidents:
            for item in findings_of(incident):
                if self.verdict == "false" or (incident.verdict != "false" and item.excused is None):
                    found[item.title].append((item, incident))
        counts = {title: (hosts, utc(last)) for title, hosts, _, last in self._signs}
        is_whole, stages = len(self.incidents) == self.incident_count, []
        for title, pairs in found.items():
            # A host's harmless pollers are low beacons too, and would blur when its infection began.
            pairs.sort(key=lambda pair: (-int(pair[0].strength), -pair[0].count))
            items = [item for item, _ in pairs if item.strength >= 1 or pairs[0][0].strength < 1]
            hosts, last = len({one.host for _, one in pairs[: len(items)]}), max(item.last for item in items)
            if not is_whole and title in counts:
                hosts, last = counts[title]
            peers = dict.fromkeys(filter(None, (item.name or item.peer for item in items)))
            stages.append(
                Stage(title, min(item.first for item in items), last, hosts, tuple(peers), *pairs[0])
            )
        return sorted(stages, key=lambda stage: stage.first)

    @property
    def mark(self) -> str:
        """A version text that changes when the case gains a new kind of finding, or a verdict."""
        ((signs,),) = self._store.run(f"SELECT count(DISTINCT sign) {_SIGNS}", self.id)
        return f"{signs}-{self.incident_count - self.open}"

    def members(self, limit: int = -1, offset: int = 0) -> list[Member]:
        """List its hosts in the order in which they were infected."""
        rows = self._store.run(
            f"""SELECT host, {_BEGAN}, max(last), max(severity), count(*), count(*) - count(verdict)
            {_OF_CASE} AND host NOTNULL GROUP BY host ORDER BY 2, host LIMIT ? OFFSET ?""",
            *(self.id, limit, offset),
        )
        tenant, members = self.leading.tenant, []
        for host, first, last, severity, count, left in rows:
            ((incident,),) = self._store.run(
                """SELECT id FROM incidents INDEXED BY of_host WHERE host = ? AND case_id = ?
                ORDER BY severity DESC, weight DESC LIMIT 1""",
                *(host, self.id),
            )
            times, asset = (utc(first), utc(last)), self._store.assets.of(host, tenant)
            members.append(Member(host, tenant, *times, SEVERITIES[severity], count, left, incident, asset))
        return members

    def to_dict(self) -> dict[str, object]:
        facts = {
            name: getattr(self, name)
            for name in ("id", "title", "severity", "verdict", "first", "last", "open")
        }
        first_host = next((member.address for member in self.members(1)), None)
        return {**facts, "incidents": self.incident_count, "hosts": self.host_count, "first_host": first_host}

    def ids(self, *, judged: bool, host: str | None = None) -> list[str]:
        """List its incidents that have a verdict, or those that have none, the most severe first."""
        query = f"SELECT id {_OF_CASE} AND (verdict NOTNULL) = ? AND host IS coalesce(?, host)"
        return [
            id
            for (id,) in self._store.run(f"{query} ORDER BY severity DESC, last DESC", self.id, judged, host)
        ]

    @cached_property
    def _signs(self) -> list[Any]:
        """A row for each behaviour of medium strength or above: its title, hosts, one incident and
        its end.
        """
        query = f"SELECT json_extract(sign, '$[0]'), count(DISTINCT host), min(id), max(last) {_SIGNS}"
        return self._store.run(f"{query} AND verdict IS NOT 'false' GROUP BY 1", self.id)

    @cached_property
    def _shared_findings(self) -> list["_SharedFinding"]:
        """List the commonest finding, and after it the others that are still open, the most severe first."""
        rows = self._store.run(
            f"""SELECT json_extract(sign, '$[0]'), json_extract(sign, '$[1]'), count(DISTINCT host),
            max(severity), sum(verdict ISNULL), group_concat(incidents.rowid) {_SIGNS}
            AND verdict IS NOT 'false' GROUP BY sign""",
            self.id,
        )
        found = _without_aliases([_SharedFinding(*row) for row in rows])
        still_open = (one for one in found[1:] if one.open)
        return [*found[:1], *sorted(still_open, key=lambda one: -one.severity)]

    def _incidents(self, order: str, limit: int) -> list[Incident]:
        query = f"SELECT id FROM incidents WHERE rowid IN (SELECT rowid {_OF_CASE} ORDER BY {order} LIMIT ?)"
        return [one for (id,) in self._store.run(query, self.id, limit) if (one := self._store.incident(id))]


class _SharedFinding(NamedTuple):
    """One finding towards one peer, over all of a case's incidents that have it."""

    title: str
    peer: str | None
    hosts: int
    severity: int
    open: int
    """How many of the incidents have no verdict."""
    incidents: str
    """The incidents' row numbers, joined by commas."""

    @property
    def is_to_an_address(self) -> bool:
        return is_address(self.peer or "")

    def __str__(self) -> str:
        return f"{self.title} to {self.peer}" if self.peer else self.title


def _without_aliases(findings: list[_SharedFinding]) -> list[_SharedFinding]:
    """Sort the findings, the commonest first, and drop those that only repeat an earlier one.

    A finding is stored under its peer's name and under its address. The one with more hosts is kept, or the
    name if they have as many.
    """
    kept, seen = [], defaultdict[tuple[str, bool], set[str]](set)
    for one in sorted(findings, key=lambda one: (-one.hosts, one.is_to_an_address, -one.severity)):
        incidents = set(one.incidents.split(","))
        if not incidents <= seen[one.title, not one.is_to_an_address]:
            kept.append(one)
        seen[one.title, one.is_to_an_address] |= incidents
    return kept


class Queue:
    """The analysts' queue: the cases that have an open incident, or all cases if `only_open` is false."""

    def __init__(self, store: Store, *, only_open: bool = True) -> None:
        self._store = store
        self._cases = (
            f"incidents INDEXED BY of_case WHERE {'verdict ISNULL' if only_open else 1} GROUP BY case_id"
        )

    def counts(self) -> dict[str, int]:
        """Count the cases by severity, the most severe first."""
        return counts_by_severity(self._store, self._cases)

    def cases(self, limit: int, offset: int = 0) -> list[Case]:
        """Return one page of the cases, which are ranked in the same way as hosts."""
        query = f"""SELECT case_id FROM {self._cases} ORDER BY max(severity) DESC, max(home IS NOT 0) DESC,
            max(importance) DESC, max(weight) DESC, max(last) DESC, case_id LIMIT ? OFFSET ?"""
        found = []
        for (id,) in self._store.run(query, limit, offset):
            with suppress(FedidsError):  # the detector may have merged it meanwhile
                found.append(Case(self._store, id))
        return found


def find(store: Store, text: str) -> Incident | Case:
    """Find the incident or the case that has this id, or the only one whose id begins with this text."""
    id = text.strip().lower()
    if incident := store.incident(id):
        return incident
    incidents, cases = [], []
    if ID.fullmatch(id):
        incidents = [
            store.incident(one) for (one,) in store.run("SELECT id FROM incidents WHERE id GLOB ?", f"{id}*")
        ]
        cases = [Case(store, one) for (one,) in store.run(CASES_LIKE, f"{id}*", f"{id}*")]
    found: list[Incident | Case] = [*filter(None, incidents), *cases]
    if len(found) > 1:
        raise FedidsError(f"several incidents or cases have an id that begins with {id}. Give more of it.")
    if not found:
        raise FedidsError(f"{store.folder} has no incident {text.strip()}, and no case with that id")
    return found[0]
