"""An *outbreak* is many home hosts with the same finding. Past the first few, they share one alert."""

import json

from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.hosts import subject_of
from fedids.detection.incidents.incident import Incident, id_from
from fedids.detection.incidents.severity import without_model
from fedids.detection.limits import DAY
from fedids.detection.store.database import Store

OWN_ALERTS = 20
"""This many hosts of an outbreak get alerts of their own."""


class Outbreaks:
    """Decides which alert reports an incident. It writes to the store, in the caller's transaction."""

    def __init__(self, store: Store) -> None:
        self._store, self._run = store, store.run

    def post(self, incident: Incident, *, news: bool = True) -> None:
        """Queue a saved incident's own alert, or list its host in a shared one.

        If `news` is false, the change merits no alert, unless a shared alert no longer describes the host.
        """
        query = """SELECT outbreak, key, shared FROM outbreak_members JOIN outbreaks ON id = outbreak
            WHERE incident = ?"""
        outbreak, old_key, shared = next(iter(self._run(query, incident.id)), (None, None, False))
        if not (news or shared):
            return
        if (key := _key_of(incident)) != old_key:
            if outbreak:
                self._leave(incident, outbreak)
            shared = key is not None and self._join(incident, key)
        if not shared:
            self._store.post(incident)

    def _leave(self, incident: Incident, outbreak: str) -> None:
        self._run("DELETE FROM outbreak_members WHERE incident = ?", incident.id)
        self._run(
            """DELETE FROM outbox WHERE id = ?1
            AND NOT EXISTS (SELECT 1 FROM outbreak_members WHERE outbreak = ?1 AND shared = 1)""",
            outbreak,
        )

    def _join(self, incident: Incident, key: str) -> bool:
        """Add the incident to its outbreak, and return whether its host shares an alert."""
        outbreak, own_alerts = self._outbreak_at(key, incident.last.timestamp())
        query = (
            "SELECT shared FROM outbreak_members WHERE outbreak = ? AND shared IN (0, 1) AND host = ? LIMIT 1"
        )
        known = self._run(query, outbreak, incident.host)
        shared = bool(known[0][0] if known else own_alerts >= OWN_ALERTS)
        self._run(
            "REPLACE INTO outbreak_members VALUES (?, ?, ?, ?)", incident.id, outbreak, incident.host, shared
        )
        if shared:
            # An unsent alert of its own would go out as the incident now stands, and repeat the list.
            self._run("DELETE FROM outbox WHERE id = ?", incident.id)
        if shared and not known:
            # The list is made when the alert is sent. This body only serves if the list is lost to damage.
            self._run(
                """REPLACE INTO outbox (id, body, not_before) SELECT ?1, body, quiet_until
                FROM outbreaks, incidents WHERE outbreaks.id = ?1 AND incidents.id = ?2""",
                *(outbreak, incident.id),
            )
        elif not known:
            self._run("UPDATE outbreaks SET own_alerts = own_alerts + 1 WHERE id = ?", outbreak)
        return shared

    def _outbreak_at(self, key: str, time: float) -> tuple[str, int]:
        """Find or open the outbreak that began within a day of the time. Return its id and its own alerts."""
        query = "SELECT id, own_alerts FROM outbreaks WHERE key = ? AND start BETWEEN ? AND ? ORDER BY start"
        for id, own_alerts in self._run(query, key, time - DAY, time + DAY):
            return id, own_alerts
        # Outbreaks with one key begin more than a day apart, so the date tells them apart.
        id = id_from(f"outbreak {key} {time // DAY:.0f}")
        self._run("INSERT INTO outbreaks (id, key, start) VALUES (?, ?, ?)", id, key, time)
        return id, 0


def _key_of(incident: Incident) -> str | None:
    """Describe what the incidents of one outbreak have in common. Only those of a home source have a key."""
    if not (incident.role == "source" and incident.home and incident.host and incident.evidence):
        return None
    # What the site would have reported alone must not vanish in a shared alert about a model's opinion.
    alone = without_model(incident)
    leading = (alone if alone and alone.severity != SEVERITIES[0] else incident).evidence[0]
    subject: tuple[object, ...] = (leading.port,) if leading.detector == "sweep" else subject_of(leading)
    # A large site has thousands of low incidents a day, with nearly as many peers, and nobody reads each.
    if incident.severity == SEVERITIES[0]:
        subject = ()
    # Each tenant has its own outbreaks, since a shared alert lists hosts by their addresses alone.
    tenant = [{"tenant": incident.tenant}] if incident.tenant else []
    return json.dumps([incident.family, leading.detector, incident.severity, *subject, *tenant])
