"""Suppressions: the list, and making one from an incident or from nothing."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Form, Query, Response

from fedids.console.listing import Listed
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.core.errors import FedidsError
from fedids.detection.incidents.families import HEALTH, KINDS
from fedids.detection.incidents.triage.coverage import coverage_of
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store

FAMILY_CHOICES = [(name, kind.title) for name, kind in KINDS.items() if name != HEALTH]

Days = Annotated[int, Form(ge=1, le=3650)]
Reason = Annotated[str, Form(max_length=500)]
Asked = Annotated[str, Query(max_length=300)]
Word = Annotated[str, Form(max_length=300)]

router = APIRouter(prefix="/sites/{name}")


@router.get("/suppressions")
def suppressions(
    view: Viewing,
    site: AtSite,
    page: int = 1,
    host: Asked = "",
    peer: Asked = "",
    port: Annotated[str, Query(pattern=r"^[0-9]{0,5}$")] = "",
    family: Asked = "",
) -> Response:
    """List the suppressions.

    If part of a rule is given, also show what it would cover and offer to store it.
    """
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="suppressions")
    asked = {"host": host.strip(), "peer": peer.strip(), "port": port, "family": family}
    trial = coverage = problem = None
    with Store(site.state) as store:
        rules = sorted(store.suppressions(), key=lambda rule: (rule.expired, -rule.id))
        if any(asked.values()):
            try:
                ends = asked["host"] or None, asked["peer"] or None
                trial = Suppression(
                    "none", datetime.now(UTC), *ends, int(port) if port else None, family or None
                )
                coverage = coverage_of([trial], store)
            except FedidsError as error:
                problem = str(error)
    return view.page(
        "suppressions.html",
        site=site,
        suppressions=rules,
        paging=Paging(len(rules), page),
        families=FAMILY_CHOICES,
        asked=asked,
        trial=trial,
        coverage=coverage,
        problem=problem,
    )


@router.post("/suppressions")
def add(
    view: Viewing,
    site: AtSite,
    days: Days,
    reason: Reason = "",
    host: Word = "",
    peer: Word = "",
    port: Annotated[int | None, Form()] = None,
    family: Word = "",
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    expires = datetime.now(UTC) + timedelta(days=days)
    rule = Suppression(
        reason.strip(), expires, host.strip() or None, peer.strip() or None, port, family or None
    )
    with Store(site.state) as store, store.transaction():
        Triage(store, view.user.name).suppress(rule, confirmed)
    return view.redirect("sites", site.name, "suppressions", say=f"Suppressed {rule.scope}.")


@router.post("/suppressions/remove")
def remove(view: Viewing, site: AtSite, number: Annotated[int, Form(ge=1, le=2**62)]) -> Response:
    with Store(site.state) as store, store.transaction():
        Triage(store, view.user.name).unsuppress(number)
    return view.redirect("sites", site.name, "suppressions", say="The suppression is removed.")


@router.post("/incidents/{id}/suppress")
def of_incident(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    days: Days,
    reason: Reason = "",
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    with Store(site.state) as store, store.transaction():
        triage, expires = Triage(store, view.user.name), datetime.now(UTC) + timedelta(days=days)
        for rule in triage.rules_for(triage.review(id).incident, reason, expires):
            triage.suppress(rule, confirmed)
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())
