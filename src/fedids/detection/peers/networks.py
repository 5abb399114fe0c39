"""Whose network an address is in, according to the user's databases or to MISP's warning lists."""

import logging
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fedids.core.addresses import IPV4, number_of
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection.incidents import Evidence
from fedids.detection.ingest.addresses import Networks
from fedids.detection.peers.vendors import RENTED_RANGES, vendor_of, warning_list

# A provider has one or more lists, whose names begin with its key here.
_PROVIDERS = {
    "amazon-aws": "Amazon Web Services",
    "google-gcp": "Google Cloud",
    "microsoft-azure": "Microsoft Azure",
    "ovh": "OVHcloud",
    "stackpath": "StackPath",
}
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
        """Give a phrase such as "AS64500 Example Hosting, NL", or None if nothing is known."""
        try:
            number = number_of(address)
        except (OSError, ValueError):
            return None
        if number >> 32 == IPV4 >> 32:  # a database need not know the IPv6 spelling of an IPv4 address
            address = ".".join(map(str, (number - IPV4).to_bytes(4)))
        records = [record for database in self._databases if (record := database.record_of(address))]
        system, owner, country = (_first(records, places) for places in (_NUMBER, _OWNER, _COUNTRY))
        if system or owner:
            owner = " ".join(filter(None, [system and f"AS{system.removeprefix('AS')}", owner]))
        elif not (owner := vendor_of(address)) and (provider := provider_of(address)):
            return f"{provider}{f' in {country}' if country else ''}{_RENTED}"
        return ", ".join(filter(None, [owner, country])) if owner else country and f"a network in {country}"


def number_and_owner(phrase: str) -> tuple[int | None, str | None]:
    """Take the autonomous system's number and its owner out of a phrase that `NetworkOwners.of` gave."""
    if found := re.fullmatch(r"AS(\d{1,10})(?: (.+)|,.*)?", phrase):
        return int(found[1]), found[2]
    return None, None if phrase.startswith("a network in ") else phrase.removesuffix(_RENTED)


def provider_of(address: str) -> str | None:
    """Name the cloud or content delivery network that rents the address to its customers."""
    try:
        number = number_of(address)
    except (OSError, ValueError):
        return None
    return next((name for name, edges in _rented().items() if bisect_right(edges, number) % 2), None)


def shares_its_address(evidence: Evidence) -> bool:
    """Tell whether evidence is about a name at a rented address, which other owners' names may use too."""
    return bool(evidence.name and evidence.peer and provider_of(evidence.peer))


@cache
def _rented() -> dict[str, list[int]]:
    """For each provider, list the first address of each of its ranges and the address after the last."""
    networks = defaultdict[str, list[str]](list)
    for name in RENTED_RANGES:
        provider = next((title for key, title in _PROVIDERS.items() if name.startswith(key)), name.title())
        networks[provider] += warning_list(name)
    return {
        provider: [edge for low, high in Networks.of(texts).ranges.rows() for edge in (low, high + 1)]
        for provider, texts in networks.items()
    }


class _Database:
    """One file, which is mapped into memory and is opened again whenever it changes.

    Reading the old mapping of a file that was overwritten could crash the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version, self._reader = self._stamp(), self._open()

    def record_of(self, address: str) -> object:
        if (version := self._stamp()) not in (self._version, None):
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

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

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
