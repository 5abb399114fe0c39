"""Whose network an address is in, according to the user's databases or to MISP's warning lists."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedids.core.addresses import parse_address
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.core.watching import file_version
from fedids.detection.incidents.incident import Evidence
from fedids.detection.peers.vendors import provider_of, vendor_of

_RENTED = ", where anybody can rent an address"
_LONGEST_OWNER = 80

# These are the places of each fact in the records of MaxMind, DB-IP and IPinfo, in order of preference.
_NUMBER = ("autonomous_system_number", "traits.autonomous_system_number", "asn")
_OWNER = (
    *("autonomous_system_organization", "traits.autonomous_system_organization"),
    *("as_name", "name", "isp", "traits.isp", "organization"),
)
_COUNTRY = ("country.iso_code", "country_code", "country", "registered_country.iso_code")

_log = logging.getLogger("fedids")


class NetworkOwners:
    """Describes an address's network. Each fact comes from the first of the `databases` that has it."""

    def __init__(self, databases: Sequence[Path] = ()) -> None:
        self._databases = [_Database(Path(path)) for path in databases]

    def of(self, address: str) -> str | None:
        """Return a phrase such as "AS64500 Example Hosting, NL", or None if nothing is known."""
        if (parsed := parse_address(address)) is None:
            return None
        address = str(parsed)  # a database need not know the IPv6 form of an IPv4 address
        records = [record for database in self._databases if (record := database.record_of(address))]
        system, owner, country = (_first(records, places) for places in (_NUMBER, _OWNER, _COUNTRY))
        if system:
            owner = " ".join(filter(None, [f"AS{system.removeprefix('AS')}", owner]))
        if owner := owner or vendor_of(address):
            return f"{owner}, {country}" if country else owner
        if provider := provider_of(address):
            return f"{provider} in {country}{_RENTED}" if country else f"{provider}{_RENTED}"
        return f"a network in {country}" if country else None


def number_and_owner(phrase: str) -> tuple[int | None, str | None]:
    """Take the autonomous system's number and its owner out of a phrase that `NetworkOwners.of` gave."""
    if found := re.fullmatch(r"AS(\d{1,10})(?: (.+)|,.*)?", phrase):
        return int(found[1]), found[2]
    return None, None if phrase.startswith("a network in ") else phrase.removesuffix(_RENTED)


def shares_its_address(evidence: Evidence) -> bool:
    """Tell whether evidence is about a name at a rented address, which other owners' names may use too."""
    return bool(evidence.name and evidence.peer and provider_of(evidence.peer))


class _Database:
    """A database file, which is mapped into memory and is opened again whenever it changes.

    Reading the old mapping of a file that was overwritten could crash the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version, self._reader = file_version(self._path), self._open()

    def record_of(self, address: str) -> object:
        if (version := file_version(self._path)) not in (self._version, None):
            self._version, self._reader = version, None
            try:
                self._reader = self._open()
            except FedidsError as error:
                _log.warning("%s", error)
        try:
            if self._reader is None or (":" in address and self._reader.metadata().ip_version == 4):
                return None
            return self._reader.get(address)
        except (RuntimeError, ValueError) as error:
            _log.warning("%s is damaged, and is not used until it is replaced: %s", self._path, error)
            self._reader = None
            return None

    def _open(self) -> Any:
        import maxminddb  # most sensors have no database

        try:
            return maxminddb.open_database(self._path)
        except OSError as error:
            raise FedidsError(f"cannot read {self._path}: {error.strerror or error}") from None
        except (maxminddb.InvalidDatabaseError, ValueError):
            raise FedidsError(
                f"{self._path} is not a database in MaxMind's format. Give the .mmdb file itself, unpacked."
            ) from None


def _first(records: Sequence[object], places: Sequence[str]) -> str | None:
    for record in records:
        for place in places:
            value = record
            for key in place.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value and isinstance(value, str | int):
                return printable(str(value)[:_LONGEST_OWNER])
    return None
