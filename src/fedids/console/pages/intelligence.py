"""A site's indicators, their exports, what it publishes, its allowlist, and what it has gained."""

import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.pages.response import refresh_actions
from fedids.console.paging import Paging
from fedids.console.party import SiteFolder
from fedids.console.view import Administering, AtSite, Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.response import site_settings_of
from fedids.detection.incidents.search import sort_key
from fedids.detection.store.database import Store
from fedids.intelligence import publishing
from fedids.intelligence.allowlist import ALLOWLIST_FILE, allow, allowlist_lines, disallow
from fedids.intelligence.exchange.listings import LONGEST_REASON, MOST_DAYS
from fedids.intelligence.exports import EXPORTS
from fedids.intelligence.gain_report import read_gain
from fedids.intelligence.indicators import read_exports, read_indicators

_FILE_NAMES = {"stix": "indicators.stix.json", "nftables": "indicators.nft"}

router = APIRouter()


@router.get("/sites/{name}/indicators")
def indicators(view: Viewing, site: AtSite, page: int = 1) -> Response:
    allowed = allowlist_lines(site.state)
    problems = [line.problem for line in allowed if line.problem]
    found = [] if problems else sorted(read_indicators(site.state), key=lambda listed: listed.subject is None)
    own, now, settings = publishing.read_published(site.state), time.time(), site_settings_of(site.state)
    paging = Paging(len(found), page)
    return view.page(
        "indicators.html",
        site=site,
        indicators=found,
        paging=paging,
        contacts=_contacts(site, [one.subject for one in paging.of(found) if one.subject]),
        allowed=sorted(allowed, key=lambda line: not line.problem),
        problems=problems,
        allowlist=site.state / ALLOWLIST_FILE,
        sharing=settings and settings.intelligence,
        published=own.live(now),
        left=own.left_today(now),
        warning=publishing.NAMES_THE_SITE,
        terms={"days": publishing.DEFAULT_DAYS, "most_days": MOST_DAYS, "reason": LONGEST_REASON},
    )


def _contacts(site: SiteFolder, subjects: list[str]) -> dict[str, list[tuple[str, str | None]]]:
    """For each indicator, list the home hosts that have an incident with it, each with its tenant."""
    if not (subjects and site.has_detected):
        return {}
    query = """SELECT host, tenant FROM ends JOIN incidents ON id = incident
        WHERE key = ? AND role = 'source' AND home GROUP BY 1, 2 ORDER BY max(last) DESC"""
    with Store(site.state) as store:
        return {subject: store.run(query, sort_key(subject)) for subject in subjects}


@router.get("/sites/{name}/gain")
def gain(view: Viewing, site: AtSite, page: int = 1) -> Response:
    report = read_gain(site.state)
    return view.page("gain.html", site=site, report=report, paging=Paging(len(report.hosts), page))


@router.post("/sites/{name}/published")
def publish(
    view: Viewing,
    site: AtSite,
    subject: Annotated[str, Form()] = "",
    reason: Annotated[str, Form()] = "",
    days: Annotated[int, Form()] = publishing.DEFAULT_DAYS,
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    if not (settings := site_settings_of(site.state)):
        raise FedidsError("only a federation's site can publish")
    entry = publishing.publish(
        site.state, settings.intelligence, subject, reason, days, view.user.name, confirmed
    )
    notice = f"The next exchange publishes {entry.subject}, in this site's name."
    return view.redirect("sites", site.name, "indicators", say=notice)


@router.post("/sites/{name}/published/withdraw")
def withdraw(view: Viewing, site: AtSite, subject: Annotated[str, Form()]) -> Response:
    subject = publishing.withdraw(site.state, subject, view.user.name)
    return view.redirect("sites", site.name, "indicators", say=f"The next exchange withdraws {subject}.")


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
