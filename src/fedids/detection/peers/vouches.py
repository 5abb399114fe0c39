"""The services, names and TLS clients that other sites hold to be ordinary. An exchange writes the file."""

import logging
from datetime import datetime
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.core.versioned import Versioned, read_versioned
from fedids.detection import wording
from fedids.detection.incidents.triage.suppressions import address_of

VOUCHES_FILE = "vouches.json"

_log = logging.getLogger("fedids")


class Vouch(Record):
    """The sites where the service is `established`, and those whose analysts `cleared` a beacon to it.

    A vouch has an `address` and a `port`, a `name`, or the fingerprint of a `client`.
    """

    address: str | None = None
    port: int | None = None
    name: str | None = None
    client: str | None = None
    established: tuple[str, ...]
    cleared: tuple[str, ...]
    expires: datetime

    @property
    def key(self) -> tuple[object, ...]:
        return address_of(self.address), self.port, self.name, self.client

    @property
    def why(self) -> str:
        grounds = {"it is established at": self.established, "analysts cleared it at": self.cleared}
        return ", and ".join(
            f"{text} {wording.listed(list(sites))}" for text, sites in grounds.items() if sites
        )


class Vouched(Versioned):
    version: int = 2
    services: tuple[Vouch, ...] = ()


class Vouches:
    """Follows a state folder's file. While that cannot be read, nothing is vouched for."""

    def __init__(self, state: Path | None) -> None:
        self._path = state / VOUCHES_FILE if state else None
        self._changed: int | None = None
        self._services: dict[tuple[object, ...], Vouch] = {}

    def of(self, address: str, port: int | None, at: float) -> Vouch | None:
        self._refresh()
        return self._live((address_of(address), port, None, None), at) if self._services else None

    def of_name(self, name: str | None, at: float) -> Vouch | None:
        self._refresh()
        return self._live((None, None, name, None), at)

    def of_client(self, client: str | None, at: float) -> Vouch | None:
        self._refresh()
        return self._live((None, None, None, client), at)

    def _live(self, key: tuple[object, ...], at: float) -> Vouch | None:
        vouch = self._services.get(key)
        return vouch if vouch and at < vouch.expires.timestamp() else None

    def _refresh(self) -> None:
        changed = self._path.stat().st_ctime_ns if self._path and self._path.exists() else None
        if changed != self._changed:
            self._changed, self._services = changed, {}
            try:
                if self._path and changed:
                    stored = read_versioned(self._path, Vouched, "Remove it: another is made when needed.")
                    self._services = {one.key: one for one in stored.services}
            except (FedidsError, OSError) as error:
                _log.warning("no service is vouched for until this is mended: %s", error)
