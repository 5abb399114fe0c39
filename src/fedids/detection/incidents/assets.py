"""The site's list of assets, which gives an address a name, an owner and an importance."""

import json
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import Any

from fedids.core.addresses import Network, number_of, parse_network
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset


def rank_of(asset: Asset | None) -> int:
    """Return an asset's importance as a number. A machine without one ranks as medium."""
    return SEVERITIES.index((asset and asset.importance) or "medium")


@dataclass(frozen=True)
class AssetEntry:
    """One entry of the list. `text` is its address or range as written, which `networks` cover exactly."""

    text: str
    networks: tuple[Network, ...]
    asset: Asset
    tenant: str | None = None


class Assets:
    """The list of assets in the store. `run` runs a query there."""

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run

    def of(self, host: str | None, tenant: str | None = None) -> Asset | None:
        """Describe an address or a network. Each fact comes from the narrowest entry that has it."""
        if not (host and self._run("SELECT 1 FROM assets LIMIT 1")):
            return None
        if (network := parse_network(host)) is None:
            return None
        low, high = (number_of(str(network[end])) for end in (0, -1))
        starts = {f"{low >> bits << bits:032x}" for bits in range(network.max_prefixlen + 1)}
        rows = self._run(
            """SELECT name, owner, importance FROM assets WHERE low IN (SELECT value FROM json_each(?))
            AND high >= ? AND (tenant ISNULL OR tenant = ?) ORDER BY size, tenant ISNULL, rowid""",
            *(json.dumps(list(starts)), f"{high:032x}", tenant),
        )
        facts = [next(filter(None, column), None) for column in zip(*rows, strict=True)]
        return Asset(*facts) if any(facts) else None

    def columns_for(self, host: str | None, tenant: str | None) -> tuple[str | None, int]:
        """Return what an incident's row holds of its host: the asset as JSON, and its rank."""
        asset = self.of(host, tenant)
        return json.dumps(astuple(asset), ensure_ascii=False) if asset else None, rank_of(asset)

    def entries(self) -> list[tuple[str, str | None, Asset]]:
        """List each entry's address or range, its tenant and its asset, in the file's order."""
        query = "SELECT DISTINCT text, tenant, name, owner, importance FROM assets ORDER BY rowid"
        return [(text, tenant, Asset(*rest)) for text, tenant, *rest in self._run(query)]

    def replace(self, entries: Iterable[AssetEntry]) -> None:
        """Replace the whole list, and update the assets of the stored incidents' hosts."""
        self._run("DELETE FROM assets")
        for entry in entries:
            size = float(sum(network.num_addresses for network in entry.networks))
            for network in entry.networks:
                ends = (f"{number_of(str(network[end])):032x}" for end in (0, -1))
                values = (*ends, size, entry.text, entry.tenant, *astuple(entry.asset))
                self._run("INSERT INTO assets VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *values)
        for host, tenant in self._run("SELECT DISTINCT host, tenant FROM incidents WHERE host NOTNULL"):
            self._run(
                """UPDATE incidents SET asset = ?1, importance = ?2
                WHERE host = ?3 AND tenant IS ?4 AND asset IS NOT ?1""",
                *(*self.columns_for(host, tenant), host, tenant),
            )
