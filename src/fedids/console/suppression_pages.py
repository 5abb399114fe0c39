"""Suppressions: the list, and making one from an incident or from nothing."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Form, Response

from fedids.console.listing import Listed
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.core.errors import FedidsError
from fedids.detection.incidents import HEALTH, KINDS, Incident
from fedids.detection.incidents.name_patterns import patterns_for
from fedids.detection.incidents.suppressions import Suppression, address_of
from fedids.detection.incidents.triage import Triage
from fedids.detection.store import Store

FAMILY_CHOICES = [(name, kind.title) for name, kind in KINDS.items() if name != HEALTH]

Days = Annotated[int, Form(ge=1, le=3650)]
Reason = Annotated[str, Form(max_length=500)]
Word = Annotated[str, Form(max_length=300)]

router = APIRouter(prefix="/sites/{name}")


def scopes_of(
    incident: Incident, reason: str = "none", expires: datetime | None = None
) -> dict[str, Suppression]:
    """The rules that an incident suggests, the narrowest first, each under a name that pins its scope."""
    if not (incident.host and address_of(incident.host.partition("/")[0])):
        return {}
    rule = Suppression.of(incident, reason.strip(), expires or incident.last)
    narrow = []
    for item in incident.evidence:
        if item.name and incident.role == "source":
            narrow += [replace(rule, peer=str(one), port=item.port) for one in patterns_for(item.name)]
        other = item.peer if address_of(item.peer) else None
        host, peer = (rule.host, other) if incident.role == "source" else (other, rule.peer)
        if other or (item.port is not None and not item.name):
            narrow.append(replace(rule, host=host, peer=peer, port=item.port))
    return {one.scope: one for one in narrow} | {"host": rule}


@router.get("/suppressions")
def suppressions(view: Viewing, site: AtSite, page: int = 1) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="suppressions")
    with Store(site.state) as store:
        rules = sorted(store.suppressions(), key=lambda rule: (rule.expired, -rule.id))
    paging = Paging(len(rules), page)
    return view.page(
        "suppressions.html", site=site, suppressions=rules, paging=paging, families=FAMILY_CHOICES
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
    scope: Annotated[str, Form()] = "host",
) -> Response:
    with Store(site.state) as store, store.transaction():
        triage = Triage(store, view.user.name)
        scopes = scopes_of(triage.review(id).incident, reason, datetime.now(UTC) + timedelta(days=days))
        if scope not in scopes:
            raise FedidsError("the incident no longer suggests that rule. Make it on the Suppressions page.")
        triage.suppress(scopes[scope])
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())
