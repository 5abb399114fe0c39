"""A *vouch* is other sites' word that a service, name or TLS client is ordinary.

The exchange of intelligence writes them to a file in the state folder, and the detector reads that.
"""

import logging
from datetime import datetime
from pathlib import Path

from fedids.core.addresses import parse_address
from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.core.text import listed
from fedids.core.versioned import Versioned, read_if_present
from fedids.core.watching import FileWatch

VOUCHES_FILE = "vouches.json"

_log = logging.getLogger("fedids")


class Vouch(Record):
    """One vouch, which is for an `address` and a `port`, for a `name`, or for the fingerprint of a `client`.

    `established` lists the sites where it has long been in use. `cleared` lists those whose analysts marked a
    beacon to it false.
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
        return parse_address(self.address), self.port, self.name, self.client

    @property
    def why(self) -> str:
        grounds = {"it is established at": self.established, "analysts cleared it at": self.cleared}
        return ", and ".join(f"{text} {listed(list(sites))}" for text, sites in grounds.items() if sites)


class Vouched(Versioned):
    version: int = 2
    services: tuple[Vouch, ...] = ()


class Vouches:
    """Follows the file of vouches in a state folder. While that cannot be read, nothing is vouched for."""

    def __init__(self, state: Path) -> None:
        self._path = state / VOUCHES_FILE
        self._watch = FileWatch(self._path)
        self._services: dict[tuple[object, ...], Vouch] = {}

    def of(self, address: str, port: int | None, at: float) -> Vouch | None:
        self._refresh()
        return self._live((parse_address(address), port, None, None), at) if self._services else None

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
        if not self._watch.changed():
            return
        self._services = {}
        try:
            if stored := read_if_present(self._path, Vouched):
                self._services = {one.key: one for one in stored.services}
        except (FedidsError, OSError) as error:
            _log.warning("no service is vouched for until this is repaired: %s", error)
