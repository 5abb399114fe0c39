"""Putting each incident into a case: that of its host, or that of an outbreak which its host is a part of."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fedids.detection.incidents.incident import Incident, id_from
from fedids.detection.limits import DAY

# A case ends after this long without an incident of medium severity or above.
_LONGEST_PAUSE = 7 * DAY
# A finding towards one peer is an outbreak from the first number of hosts, and any other from the second.
_WITH_A_PEER, _WITHOUT = 2, 3


class Sign(NamedTuple):
    """What the hosts of an outbreak have in common in a finding. It is stored in the table `signs`."""

    title: str
    peer: str | None
    port: int | None
    """The port. It and `to_home` are set only for a finding without a peer."""
    to_home: bool | None
    tenant: str | None


class CaseLinks:
    """Assigns incidents to cases, in the caller's transaction. `run` runs a query in the store."""

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run
        self._new_signs: dict[Sign, float] = {}

    def case_for(self, incident: Incident, key: int | None = None) -> str:
        """Find or open the case of an incident that has none. False incidents have cases of their own.

        A new id comes from the host's `key`, if that is known, since a device keeps it at every address.
        """
        is_false = incident.verdict == "false"
        first = incident.first.timestamp()
        last = incident.last.timestamp()
        # A host's low incidents may never end, so they keep only a case of low incidents going.
        found = self._run(
            """SELECT case_id FROM incidents WHERE host IS ?1 AND tenant IS ?2 AND role = ?3
            AND (?1 NOTNULL OR family = ?4) AND (verdict IS 'false') = ?5 AND case_id NOTNULL
            AND last >= ?6 - 180 * 86400 GROUP BY case_id
            HAVING coalesce(max(last) FILTER (WHERE severity > 0), max(last)) >= ?6 AND min(first) <= ?7
            ORDER BY max(last) DESC LIMIT 1""",
            *(incident.host, incident.tenant, incident.role, incident.family, is_false),
            *(first - _LONGEST_PAUSE, last + _LONGEST_PAUSE),
        )
        if found:
            return str(found[0][0])
        about = [
            incident.role,
            key or incident.host or incident.family,
            incident.tenant,
            is_false,
            first // DAY,
        ]
        return self.current(id_from(f"case {json.dumps(about)}"))

    def current(self, id: str) -> str:
        """Return the id that a case has now. It has another if it was merged into an outbreak's case."""
        return str(next(iter(self._run("SELECT case_id FROM merged_cases WHERE id = ?", id)), (id,))[0])

    def note_signs(self, incident: Incident) -> None:
        """Keep what a saved incident may have in common with other hosts', for `join_outbreaks`."""
        for sign in _signs_of(incident):
            if self._run(
                "INSERT OR IGNORE INTO signs VALUES (?, ?) RETURNING 1", json.dumps(sign), incident.id
            ):
                time = incident.last.timestamp()
                self._new_signs[sign] = min(time, self._new_signs.get(sign, time))

    def join_outbreaks(self) -> None:
        """Merge the cases that have one of the newly noted signs in common.

        A case is merged only if most of its hosts show the sign. One host with two infections would otherwise
        tie two outbreaks together.
        """
        signs, self._new_signs = self._new_signs, {}
        for sign, time in signs.items():
            showing = self._run(
                """SELECT case_id, count(DISTINCT host) FROM signs JOIN incidents ON id = incident
                WHERE sign = ? AND last >= ? AND verdict IS NOT 'false'
                GROUP BY 1 ORDER BY 2 DESC, min(first), 1""",
                *(json.dumps(sign), time - _LONGEST_PAUSE),
            )
            if len(showing) > 1:
                typical = {case: hosts for case, hosts in showing if 2 * hosts > self._hosts_in(case)}
                if sum(typical.values()) >= (_WITH_A_PEER if sign.peer else _WITHOUT):
                    self._merge(*typical)

    def _hosts_in(self, case: str) -> int:
        return int(self._run("SELECT count(DISTINCT host) FROM incidents WHERE case_id = ?", case)[0][0])

    def _merge(self, kept: str, *others: str) -> None:
        listed = "IN (SELECT value FROM json_each(?2))"
        for statement in (
            f"UPDATE incidents SET case_id = ?1 WHERE case_id {listed}",
            f"UPDATE merged_cases SET case_id = ?1 WHERE case_id {listed}",
            "REPLACE INTO merged_cases SELECT value, ?1 FROM json_each(?2)",
        ):
            self._run(statement, kept, json.dumps(others))


def _signs_of(incident: Incident) -> Iterator[Sign]:
    if incident.role == "source" and incident.home and incident.verdict != "false":
        for item in incident.evidence:
            if item.strength >= 1:
                # Hosts may know one server by different names, and one name at different addresses.
                for peer in filter(None, [item.name, item.peer]):
                    yield Sign(item.title, peer, None, None, incident.tenant)
                if not (item.name or item.peer):
                    yield Sign(item.title, None, item.port, item.to_home, incident.tenant)
