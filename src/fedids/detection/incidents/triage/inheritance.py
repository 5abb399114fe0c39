"""How a false verdict passes to the incidents of later days, and how it ends."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from fedids.core.authors import PROGRAM
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.triage.scopes import findings_of

_HEIRS = "UNION SELECT subject FROM history, related WHERE event = 'inherited' AND text = related.id"
_PRECEDENTS = "UNION SELECT text FROM history, related WHERE event = 'inherited' AND subject = related.id"


class FalseVerdicts:
    """The false verdicts in a store. `run` runs a query there, and `record` adds to its history."""

    def __init__(self, run: Callable[..., list[Any]], record: Callable[..., None]) -> None:
        self._run, self._record = run, record

    def on(self, incident: Incident, since: datetime) -> list[Incident]:
        """List the incidents that were marked false at this incident's host, as they were then, latest first.

        Each has the id of the incident that holds the verdict. A reopened incident still holds it for what
        was judged.
        """
        rows = self._run(
            """SELECT id, judged FROM incidents WHERE host IS ?1 AND tenant IS ?2 AND last >= ?3 AND role = ?4
            AND (?1 NOTNULL OR family = ?5) AND judged NOTNULL AND verdict IS NOT 'true'
            ORDER BY last DESC, id LIMIT 200""",
            *(incident.host, incident.tenant, since.timestamp(), incident.role, incident.family),
        )
        return [Incident.from_json(judged, id=id) for id, judged in rows]

    def inherit(self, incident: Incident, precedents: Sequence[Incident]) -> None:
        """Store that a saved incident continues the traffic of `precedents`, and so shares their verdict."""
        evidence: list[Evidence] = []
        for one in precedents:
            evidence += [item for item in findings_of(one) if item not in evidence]
            self._record(PROGRAM, "inherited", incident.id, one.id)
        rest = next(filter(None, (one.rest for one in precedents)), None)
        judged = replace(precedents[0], evidence=tuple(evidence), rest=rest).to_json()
        self._run(
            "UPDATE incidents SET verdict = ?, judged = ? WHERE id = ?", incident.verdict, judged, incident.id
        )

    def reopen(self, id: str) -> None:
        """Take the verdict from an incident that has changed, since it needs a new one."""
        self._run("UPDATE incidents SET verdict = NULL WHERE id = ?", id)
        self._record(PROGRAM, "reopened", id)

    def revoke(self, id: str) -> None:
        """End a verdict on all the days that share it, and reopen those that only inherited it."""
        related = self._run(
            f"WITH related (id) AS (SELECT ? {_HEIRS} {_PRECEDENTS}) SELECT id FROM related", id
        )
        self._run(
            """UPDATE incidents SET judged = NULL
            WHERE verdict IS NOT 'true' AND id IN (SELECT value FROM json_each(?))""",
            json.dumps([one for (one,) in related]),
        )
        for (heir,) in self._run(
            f"""WITH related (id) AS (SELECT ?1 {_HEIRS}) SELECT id FROM related JOIN incidents USING (id)
            WHERE id != ?1 AND verdict = 'false'
            AND NOT EXISTS (SELECT 1 FROM history WHERE subject = related.id AND event = 'false')""",
            id,
        ):
            self._run("UPDATE incidents SET verdict = NULL WHERE id = ?", heir)
            self._record(PROGRAM, "disinherited", heir, id)
