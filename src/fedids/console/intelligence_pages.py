"""Campaigns, which the coordinator sees as tokens, and indicators, which a site can resolve to addresses."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.intelligence.allowlist import ALLOWLIST_FILE, allow, read_allowlist
from fedids.intelligence.campaigns import read_campaigns
from fedids.intelligence.correlator import read_notices
from fedids.intelligence.exports import EXPORTS
from fedids.intelligence.indicators import read_indicators

_FILE_NAMES = {"stix": "indicators.stix.json", "nftables": "indicators.nft"}

router = APIRouter()


@router.get("/campaigns")
def campaigns(view: Viewing, page: int = 1) -> Response:
    if not view.party.sees_campaigns:
        raise HTTPException(404, "Only the coordinator holds campaigns. Open the console on its folder")
    found = read_campaigns(view.party.folder)
    notices = read_notices(view.party.folder)
    return view.page("campaigns.html", campaigns=found, paging=Paging(len(found), page), notices=notices)


@router.get("/sites/{name}/indicators")
def indicators(view: Viewing, site: AtSite, page: int = 1) -> Response:
    found = sorted(read_indicators(site.state), key=lambda listed: listed.address is None)
    return view.page(
        "indicators.html",
        site=site,
        indicators=found,
        paging=Paging(len(found), page),
        allowed=read_allowlist(site.state),
        allowlist=site.state / ALLOWLIST_FILE,
    )


@router.get("/sites/{name}/indicators/{format}")
def export(site: AtSite, format: Literal["stix", "nftables"]) -> Response:
    text = EXPORTS[format]([one for one in read_indicators(site.state) if one.address], datetime.now(UTC))
    download = {"Content-Disposition": f"attachment; filename={_FILE_NAMES[format]}"}
    return Response(text, headers=download, media_type="text/plain")


@router.post("/sites/{name}/allowlist")
def exempt(view: Viewing, site: AtSite, address: Annotated[str, Form()] = "") -> Response:
    allow(site.state, address)
    return view.redirect("sites", site.name, "indicators")
