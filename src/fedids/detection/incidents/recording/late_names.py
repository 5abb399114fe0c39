"""Naming the peers of incidents that were stored before the log of names was read."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import polars as pl

from fedids.detection.incidents.families import LEAD
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.recording.evidence import DISPUTE
from fedids.detection.store.database import Store
from fedids.detection.summaries import Summaries
from fedids.detection.wording import service
from fedids.features.keys import address_keys

_MOST_INCIDENTS = 2000


class LateNames:
    """Follows the latest incidents that have a peer without a name.

    `key_of` returns the key of an incident's host, or None if that is no longer known.
    """

    def __init__(self, store: Store, summaries: Summaries, key_of: Callable[[str], int | None]) -> None:
        self._store, self._summaries, self._key_of = store, summaries, key_of
        self._waiting: dict[str, list[tuple[int, str]]] | None = None
        """Each incident's nameless peers, beside its host's key. This is loaded when the first names come."""

    def note(self, incident: Incident) -> None:
        if self._waiting is None:
            return
        self._waiting.pop(incident.id, None)
        # A lead's text quotes another site, and stays as it is.
        is_wanted = incident.role == "source" and incident.family != LEAD
        if is_wanted and (host := self._key_of(incident.id)) is not None:
            if pairs := [(host, item.peer) for item in incident.evidence if item.peer and _lacks_name(item)]:
                self._waiting[incident.id] = pairs
            if len(self._waiting) > _MOST_INCIDENTS:
                del self._waiting[next(iter(self._waiting))]

    def newly_named(self) -> Iterator[Incident]:
        """Yield the incidents whose hosts now have a name for a peer, with that name added."""
        if self._waiting is None:
            self._waiting = {}
            latest = self._store.run("SELECT id FROM incidents ORDER BY change DESC LIMIT ?", _MOST_INCIDENTS)
            for incident in filter(None, (self._store.incident(id) for (id,) in reversed(latest))):
                self.note(incident)
        rows = [(id, *pair) for id, pairs in self._waiting.items() for pair in pairs]
        if not rows:
            return
        waiting = pl.DataFrame(rows, {"id": pl.String, "host": pl.Int64, "peer": pl.String}, orient="row")
        names = self._summaries.latest_names(waiting["host"].to_numpy(), address_keys(waiting["peer"])[0])
        for (id,), own in waiting.with_columns(name=names).drop_nulls().group_by("id", maintain_order=True):
            if old := self._store.incident(str(id)):
                known = dict(own["peer", "name"].rows())
                evidence = (
                    with_name(item, known[item.peer]) if item.peer in known and _lacks_name(item) else item
                    for item in old.evidence
                )
                self.note(incident := replace(old, evidence=tuple(evidence)))
                yield incident


def with_name(item: Evidence, name: str) -> Evidence:
    """Give evidence its peer's name, and put that before the peer's address in its text."""
    peer = item.peer or ""
    place = service(peer, item.port)
    place = place if place in item.text else peer
    return replace(item, name=name, text=item.text.replace(place, f"{name} at {place}", 1))


def _lacks_name(item: Evidence) -> bool:
    """Tell whether evidence still needs a name. One whose name was disputed does not."""
    return not (item.name or DISPUTE in item.text)
