"""A run's regions, and which of them were excluded."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedids.reports.rounds import Exclusion, exclusions
from fedids.reports.wording import Metrics


@dataclass(frozen=True)
class RegionStanding:
    name: str
    sites: Sequence[str]
    exclusion: Exclusion | None


def standings(metrics: Metrics) -> list[RegionStanding]:
    """List a run's regions, with the excluded ones first. A run without regions has none."""
    excluded = {one.site: one for one in exclusions(metrics["rounds"])}
    regions = metrics["setup"].get("regions") or {}
    found = (RegionStanding(name, sites, excluded.get(name)) for name, sites in regions.items())
    return sorted(found, key=lambda region: not region.exclusion)


def attackers_never_excluded(metrics: Metrics) -> list[str]:
    """List the attackers that were never excluded, alone or with their region, unless there was an
    investigation.
    """
    if metrics.get("investigation"):
        return []
    caught = {one.site for one in exclusions(metrics["rounds"])}
    caught.update(site for region in standings(metrics) if region.exclusion for site in region.sites)
    return [site for site in metrics["attackers"] if site not in caught]
