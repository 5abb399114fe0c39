"""Deciding which tenant each row of a log belongs to. The hosts of different tenants get different keys."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from os.path import normpath
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedids.core.compiled import compiled
from fedids.core.text import printable
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home, Networks, numbers_of
from fedids.detection.settings import Roles, Settings
from fedids.detection.state import roles
from fedids.detection.state.tables.hash_table import mix

_LOG = logging.getLogger("fedids")
_ROLES = {
    "resolver": roles.RESOLVER,
    "mail_server": roles.MAIL_SERVER,
    "gateway": roles.GATEWAY,
    "proxy": roles.RELAY | roles.GATEWAY,
    "file_sharing": roles.PEER_TO_PEER,
}


class Tenancy:
    """One tenant's network. The one without a `name` has the sensors that are in no tenant."""

    def __init__(self, home: Home, declared: Roles | None = None, name: str | None = None) -> None:
        self.home, self.name = home, name
        self.salt = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) | 1 if name else 0
        """This is mixed into the keys of the tenant's hosts. Keys are stored, so it must never change."""
        self._roles = {_ROLES[role]: Networks.of(hosts) for role, hosts in declared or () if hosts}

    def adopt(self, table: pl.DataFrame, made: np.ndarray) -> None:
        """Give the table's events this tenant's keys, and their sources' declared roles."""
        if self._roles and "src_ip" in table:
            _, firsts, places = np.unique(made["source"], return_index=True, return_inverse=True)
            numbers = numbers_of(table["src_ip"].gather(firsts).cast(pl.String))
            for role, hosts in self._roles.items():
                made["roles"][hosts.contain(numbers).to_numpy()[places]] |= role
        if self.salt:
            _separate(made, self.salt)


class Tenants(Mapping[str | None, Tenancy]):
    """The site's networks, by their tenants' names."""

    def __init__(self, home: Home, settings: Settings | None = None) -> None:
        self._declared = settings.tenants if settings else {}
        self._networks: dict[str | None, Tenancy] = {
            None: Tenancy(home, settings.roles if settings else None)
        }
        for name, tenant in self._declared.items():
            self._networks[name] = Tenancy(Home(tenant.home) if tenant.home else home, tenant.roles, name)
        self._has_warned = False

    def __getitem__(self, name: str | None) -> Tenancy:
        return self._networks[name]

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._networks)

    def __len__(self) -> int:
        return len(self._networks)

    def divide(self, table: pl.DataFrame, source: str) -> Iterator[tuple[Tenancy, pl.DataFrame]]:
        """Yield each tenant's rows of a log. A sensor's name in a row counts before the log's path."""
        if table.is_empty():
            return
        if not self._declared:
            yield self[None], table
            return
        of_the_log = self._of_path(source)
        sensors = table["sensor"].cast(pl.String) if "sensor" in table else pl.Series(dtype=pl.String)
        named = {one: self._of_sensor(one) or of_the_log for one in sensors.drop_nulls().unique()}
        parts = {of_the_log: table}
        if any(name != of_the_log for name in named.values()):
            tenant = pl.lit(sensors).replace_strict(named, default=of_the_log, return_dtype=pl.String)
            groups = table.with_columns(_tenant=tenant).partition_by(
                "_tenant", as_dict=True, include_key=False
            )
            parts = {name: rows for (name,), rows in groups.items()}
        for name in sorted(parts):
            if not (name or self._has_warned):
                self._has_warned = True
                _LOG.warning("%s has rows of no tenant. They count as the site's own.", printable(source))
            yield self[name or None], parts[name]

    def _of_sensor(self, sensor: str) -> str:
        """Return the tenant that lists this very sensor, or else the first with a pattern for it, or ""."""
        matching = (
            (pattern != sensor, number, name)
            for number, (name, tenant) in enumerate(self._declared.items())
            for pattern in tenant.sensors
            if pattern == sensor or fnmatchcase(sensor, pattern)
        )
        return min(matching, default=(True, 0, ""))[2]

    def _of_path(self, source: str) -> str:
        """Return the tenant of the log itself, or else of the nearest folder above it, or ""."""
        path = Path(normpath(Path(source).absolute()))  # links stay unresolved, as Zeek's `current` is one
        matching = (
            name
            for place in (path, *path.parents)
            for name, tenant in self._declared.items()
            if any(place.match(pattern) for pattern in tenant.paths)
        )
        return next(matching, "")


@compiled
def _separate(made: Any, salt: int) -> None:
    """Mix a tenant's salt into its events' keys.

    An outside source gets it too, so that each of its findings is about one tenant.
    """
    for event in made:
        target = mix(event.target, salt) if event.flags & events.TO_HOME else event.target
        events.give_keys(event, mix(event.source, salt), target)
        event.sensor ^= salt & 0xFFFFFFFF
        event.source_prefix ^= salt & 0xFFFFFF00
        event.target_prefix ^= salt & 0xFFFFFF00
