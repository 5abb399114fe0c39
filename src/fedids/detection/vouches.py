"""The outside services that other sites hold to be ordinary. An exchange of sightings writes the file."""

import logging
from datetime import datetime
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.core.versioned import Versioned, read_versioned
from fedids.detection import wording
from fedids.detection.incidents.suppressions import address_of

VOUCHES_FILE = "vouches.json"

_log = logging.getLogger("fedids")


class Vouch(Record):
    """The sites where the service is `established`, and those whose analysts `cleared` a beacon to it."""

    address: str
    port: int
    established: tuple[str, ...]
    cleared: tuple[str, ...]
    expires: datetime

    @property
    def why(self) -> str:
        grounds = {"it is established at": self.established, "analysts cleared it at": self.cleared}
        return ", and ".join(
            f"{text} {wording.listed(list(sites))}" for text, sites in grounds.items() if sites
        )


class Vouched(Versioned):
    services: tuple[Vouch, ...] = ()


class Vouches:
    """Follows a state folder's file. While that cannot be read, nothing is vouched for."""

    def __init__(self, state: Path | None) -> None:
        self._path = state / VOUCHES_FILE if state else None
        self._changed: int | None = None
        self._services: dict[tuple[object, int | None], Vouch] = {}

    def of(self, address: str, port: int | None, at: float) -> Vouch | None:
        self._refresh()
        vouch = self._services.get((address_of(address), port)) if self._services else None
        return vouch if vouch and at < vouch.expires.timestamp() else None

    def _refresh(self) -> None:
        changed = self._path.stat().st_ctime_ns if self._path and self._path.exists() else None
        if changed != self._changed:
            self._changed, self._services = changed, {}
            try:
                if self._path and changed:
                    stored = read_versioned(self._path, Vouched, "Remove it: another is made when needed.")
                    self._services = {(address_of(one.address), one.port): one for one in stored.services}
            except (FedidsError, OSError) as error:
                _log.warning("no service is vouched for until this is mended: %s", error)
