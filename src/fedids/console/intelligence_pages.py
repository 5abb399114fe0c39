"""A site's indicators, their exports, and its allowlist."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.paging import Paging
from fedids.console.response_pages import refresh_actions
from fedids.console.view import Administering, AtSite, Viewing
from fedids.intelligence.allowlist import ALLOWLIST_FILE, allow, allowlist_lines, disallow
from fedids.intelligence.exports import EXPORTS
from fedids.intelligence.indicators import read_exports, read_indicators

_FILE_NAMES = {"stix": "indicators.stix.json", "nftables": "indicators.nft"}

router = APIRouter()


@router.get("/sites/{name}/indicators")
def indicators(view: Viewing, site: AtSite, page: int = 1) -> Response:
    allowed = allowlist_lines(site.state)
    problems = [line.problem for line in allowed if line.problem]
    found = [] if problems else sorted(read_indicators(site.state), key=lambda listed: listed.address is None)
    return view.page(
        "indicators.html",
        site=site,
        indicators=found,
        paging=Paging(len(found), page),
        allowed=sorted(allowed, key=lambda line: not line.problem),
        problems=problems,
        allowlist=site.state / ALLOWLIST_FILE,
    )


@router.get("/sites/{name}/indicators/{format}")
def export(site: AtSite, format: Literal["stix", "nftables"]) -> Response:
    text = EXPORTS[format](read_exports(site.state), datetime.now(UTC))
    download = {"Content-Disposition": f"attachment; filename={_FILE_NAMES[format]}"}
    return Response(text, headers=download, media_type="text/plain")


@router.post("/sites/{name}/allowlist")
def exempt(
    view: Administering,
    site: AtSite,
    address: Annotated[str, Form()] = "",
    reason: Annotated[str, Form(max_length=500)] = "",
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    network = allow(site.state, address, reason, view.user.name, confirmed)
    refresh_actions(site)
    return view.redirect("sites", site.name, "indicators", say=f"{network} is allowed.")


@router.post("/sites/{name}/allowlist/remove")
def unexempt(view: Administering, site: AtSite, address: Annotated[str, Form()]) -> Response:
    disallow(site.state, address, view.user.name)
    return view.redirect("sites", site.name, "indicators", say=f"{address} is off the allowlist.")
