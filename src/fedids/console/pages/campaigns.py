"""The pages of campaigns.

A coordinator sees only tokens, and a simulated run also has the sites' incidents.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from fastapi import APIRouter, HTTPException, Response

from fedids.console.paging import Paging
from fedids.console.party import Party, SiteFolder
from fedids.console.view import Viewing
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.decisions import Review, Triage
from fedids.detection.store.database import Store
from fedids.intelligence.exchange.campaigns import Campaign, last_compared, read_campaigns
from fedids.intelligence.exchange.correlator import read_notices
from fedids.intelligence.indicators import read_indicators

_MOST_INCIDENTS = 200
# A surge's times are those of a site's largest incidents, which together hold this share of its flows.
_MAIN_SHARE = 0.9

router = APIRouter(prefix="/campaigns")


@dataclass(frozen=True)
class SitePart:
    """One site's part in a campaign.

    `reported` counts the flows that it reported, and is None if it met the address without reporting it.
    Unless `is_exact` is true, its times are the whole hours that it reported.
    """

    name: str
    reported: int | None
    first: datetime | None
    last: datetime | None
    is_exact: bool
    reviews: list[Review]


@dataclass(frozen=True)
class ShownCampaign:
    """A campaign, with what the sites' own folders add to it in a run."""

    campaign: Campaign
    address: str | None
    parts: list[SitePart]

    @property
    def name(self) -> str:
        return _name_of(self.campaign)

    @property
    def first(self) -> datetime:
        return min((part.first for part in self._timed if part.first), default=self.campaign.first)

    @property
    def last(self) -> datetime:
        return max((part.last for part in self._timed if part.last), default=self.campaign.last)

    @property
    def is_exact(self) -> bool:
        return bool(self._timed)

    @property
    def _timed(self) -> list[SitePart]:
        return [part for part in self.parts if part.is_exact and part.reported]

    @property
    def verdicts(self) -> Counter[str]:
        """The reporting sites' incidents, counted as "true", "false" or "open"."""
        reviews = (review for part in self.parts if part.reported for review in part.reviews)
        return Counter(review.incident.verdict or "open" for review in reviews)

    @property
    def is_dismissed(self) -> bool:
        """Whether every reporting site has withdrawn its report, or marked all its incidents false."""
        return all(
            part.name in self.campaign.withdrawn
            or {review.incident.verdict for review in part.reviews} == {"false"}
            for part in self.parts
            if part.reported
        )


def shown_campaign(campaign: Campaign, party: Party) -> ShownCampaign:
    """Add each site's part to a campaign, in the order in which the sites met it."""
    address, sites = _address_of(campaign, party), party.sites
    names = dict.fromkeys([*campaign.sites, *(sites if address else ())])
    parts = [_part(name, sites.get(name), campaign, address) for name in names]
    parts = [part for part in parts if part.reviews or part.name in campaign.sites]
    parts.sort(key=lambda part: (not part.is_exact, part.first or campaign.first, part.name))
    return ShownCampaign(campaign, address, parts)


@router.get("")
def campaigns(view: Viewing, page: int = 1) -> Response:
    found, folder = _campaigns_of(view.party), view.party.folder
    paging = Paging(len(found), page)
    return view.page(
        "campaigns.html",
        campaigns=[shown_campaign(campaign, view.party) for campaign in paging.of(found)],
        paging=paging,
        notices=read_notices(folder),
        compared=last_compared(folder),
    )


@router.get("/{name}")
def campaign(view: Viewing, name: str, page: int = 1) -> Response:
    found = next((one for one in _campaigns_of(view.party) if _name_of(one) == name), None)
    if found is None:
        raise HTTPException(404, "There is no such campaign now. They are kept for 30 days")
    shown = shown_campaign(found, view.party)
    return view.page("campaign.html", shown=shown, paging=Paging(len(shown.parts), page))


def _name_of(campaign: Campaign) -> str:
    return f"{campaign.token or '+'.join(campaign.families)}-{campaign.first:%Y%m%d%H}"


def _campaigns_of(party: Party) -> list[Campaign]:
    if not party.sees_campaigns:
        raise HTTPException(404, "Only the coordinator holds campaigns. Open the console on its folder")
    return read_campaigns(party.folder)


def _address_of(campaign: Campaign, party: Party) -> str | None:
    for site in party.sites.values() if campaign.token else ():
        for listed in read_indicators(site.state, campaign.first.timestamp()):
            if listed.token == campaign.token and listed.subject:
                return listed.subject
    return None


def _part(name: str, site: SiteFolder | None, campaign: Campaign, address: str | None) -> SitePart:
    reported, (first, last) = campaign.sites.get(name), campaign.spans.get(name, (None, None))
    if not (site and site.has_detected) or (campaign.token and not address):
        return SitePart(name, reported, first, last, False, [])
    which = Filter(host=address, family=None if address else campaign.families[0], since=campaign.first)
    with Store(site.state) as store:
        found = store.incidents(which, _MOST_INCIDENTS)
        if reported:
            found = [one for one in found if one.first < campaign.last and one.family in campaign.families]
        own = [one for one in found if one.role != "many"]
        main = own if address else _main_of(own, reported or 0)
        # Background noise can make a surge too, but its incident has the times of the whole crowd.
        reviews = Triage(store).reviews(main or ([] if address else found))
    if not main:
        return SitePart(name, reported, first, last, False, reviews)
    periods = [period for incident in main for period in _periods(incident, address)]
    return SitePart(
        name, reported, min(p.first for p in periods), max(p.last for p in periods), True, reviews
    )


def _main_of(incidents: list[Incident], reported: int) -> list[Incident]:
    """Return the incidents that account for a surge, or none if most of its flows lie elsewhere."""
    total, taken = sum(one.count for one in incidents), 0
    main = []
    for incident in sorted(incidents, key=lambda one: -one.count) if 2 * total >= reported else ():
        if taken < _MAIN_SHARE * total:
            main.append(incident)
            taken += incident.count
    return main


def _periods(incident: Incident, address: str | None) -> Sequence[Incident | Evidence]:
    """Return the evidence that concerns the address, for its times, or else the whole incident."""
    return [item for item in incident.evidence if address and address in (item.peer, item.name)] or [incident]
