"""Campaigns, which the coordinator sees as tokens, and indicators, which a site can resolve to addresses."""

from fastapi import APIRouter, HTTPException, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.intelligence.campaigns import read_campaigns
from fedids.intelligence.hub import read_notices
from fedids.intelligence.indicators import read_indicators

router = APIRouter()


@router.get("/campaigns")
def campaigns(view: Viewing, page: int = 1) -> Response:
    if view.party.role not in ("run", "coordinator"):
        raise HTTPException(404, "Only the coordinator holds campaigns. Open the console on its folder")
    found = read_campaigns(view.party.folder)
    notices = read_notices(view.party.folder)
    return view.page("campaigns.html", campaigns=found, paging=Paging(len(found), page), notices=notices)


@router.get("/sites/{name}/indicators")
def indicators(view: Viewing, site: AtSite, page: int = 1) -> Response:
    found = sorted(read_indicators(site.state), key=lambda listed: listed.address is None)
    return view.page("indicators.html", site=site, indicators=found, paging=Paging(len(found), page))
