"""Campaigns. A coordinator sees tokens. A run also holds its sites' states, and so their incidents."""

from dataclasses import dataclass
from datetime import datetime

from fastapi import APIRouter, HTTPException, Response

from fedids.console.paging import Paging
from fedids.console.party import Party, SiteFolder
from fedids.console.view import Viewing
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage import Review, Triage
from fedids.detection.store import Store
from fedids.intelligence.campaigns import Campaign, read_campaigns
from fedids.intelligence.correlator import read_notices
from fedids.intelligence.indicators import read_indicators

_INCIDENTS_A_SITE = 5

router = APIRouter(prefix="/campaigns")


@dataclass(frozen=True)
class SitePart:
    """`reported` is the flows that it reported, and None if it met the address without reporting it."""

    name: str
    reported: int | None
    first: datetime | None
    last: datetime | None
    reviews: list[Review]


def name_of(campaign: Campaign) -> str:
    return f"{campaign.token or '+'.join(campaign.families)}-{campaign.first:%Y%m%d%H}"


@router.get("")
def campaigns(view: Viewing, page: int = 1) -> Response:
    found = _campaigns_of(view.party)
    paging = Paging(len(found), page)
    shown = {name_of(campaign): campaign for campaign in paging.of(found)}
    return view.page(
        "campaigns.html", campaigns=shown, paging=paging, notices=read_notices(view.party.folder)
    )


@router.get("/{name}")
def campaign(view: Viewing, name: str) -> Response:
    found = next((one for one in _campaigns_of(view.party) if name_of(one) == name), None)
    if found is None:
        raise HTTPException(404, "There is no such campaign now. They are kept for 30 days")
    address = _address_of(found, view.party)
    return view.page(
        "campaign.html", campaign=found, address=address, parts=_parts(found, address, view.party)
    )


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


def _parts(campaign: Campaign, address: str | None, party: Party) -> list[SitePart]:
    """In the order in which the sites met it."""
    parts, sites = [], party.sites
    for name in dict.fromkeys([*campaign.sites, *(sites if address else ())]):
        reviews = _reviews_at(sites[name], campaign, address) if name in sites else []
        first, last = campaign.spans.get(name, (None, None))
        if reviews:
            first, last = min(c.incident.first for c in reviews), max(c.incident.last for c in reviews)
        if reviews or name in campaign.sites:
            parts.append(SitePart(name, campaign.sites.get(name), first, last, reviews[:_INCIDENTS_A_SITE]))
    return sorted(parts, key=lambda part: (part.first or campaign.first, part.name))


def _reviews_at(site: SiteFolder, campaign: Campaign, address: str | None) -> list[Review]:
    if not site.has_detected or (campaign.token and not address):
        return []
    with Store(site.state) as store:
        if address:  # a crowd's incident has the crowd's times
            found = [
                i
                for i in store.incidents(Filter(host=address, since=campaign.first), 200)
                if i.role != "many"
            ]
        else:
            surging = Filter(family=campaign.families[0], since=campaign.first)
            found = [
                incident for incident in store.incidents(surging, 200) if incident.first <= campaign.last
            ]
        return Triage(store).reviews(found)
