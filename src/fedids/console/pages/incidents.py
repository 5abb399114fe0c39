"""A site's incidents: the list, one incident, and the way through the open ones."""

from dataclasses import replace

from fastapi import APIRouter, HTTPException, Response

from fedids.console.listing import Listed
from fedids.console.pages.suppressions import FAMILY_CHOICES
from fedids.console.pages.triage import assignees
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.core.addresses import end_in
from fedids.core.text import counted
from fedids.deployment.response import open_responder
from fedids.detection.health.condition import DetectorState
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import is_address
from fedids.detection.incidents.triage.coverage import coverage_of
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.incidents.triage.scopes import findings_of, scopes_of
from fedids.detection.peers.name_patterns import patterns_for
from fedids.detection.store.database import Store
from fedids.features.families import FAMILIES
from fedids.intelligence.verdicts import label_of
from fedids.reports.log_filters import log_filters

router = APIRouter(prefix="/sites/{name}/incidents")


@router.get("")
def incidents(view: Viewing, site: AtSite, listing: Listed) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="incidents")
    which = listing.filter(view.user.name)
    with Store(site.state) as store:
        which.where()  # refuses an unknown severity, which the counts leave out
        counts = store.counts("severity", replace(which, severity=None))
        total = counts.get(listing.severity, 0) if listing.severity else sum(counts.values())
        paging = Paging(total, listing.page)
        return view.page(
            "incidents.html",
            site=site,
            listing=listing,
            paging=paging,
            counts={severity: counts.get(severity, 0) for severity in reversed(SEVERITIES)},
            families=FAMILY_CHOICES,
            reviews=Triage(store).reviews(
                store.incidents(which, paging.size, paging.offset) if total else []
            ),
            elsewhere=0 if total or not which.verdict else store.count(replace(which, verdict=None)),
            by_name=bool(listing.host and not is_address(end_in(listing.host))),
            assignees=assignees(view),
            detector=DetectorState.of(store),
        )


@router.get("/{id}")
def incident(view: Viewing, site: AtSite, id: str, listing: Listed) -> Response:
    with Store(site.state) as store, open_responder(site.state) as responder:
        found, triage = _find(store, id), Triage(store)
        rules = triage.rules_for(found, "none", found.last)
        return view.page(
            "incident.html",
            site=site,
            listing=listing,
            incident=found,
            review=triage.review(id),
            history=triage.history(id),
            judged=triage.last_verdict(id),
            flows=[row for flows in store.flows(id) for row in flows.table.iter_rows(named=True)],
            label=label_of(site.state, found.id) if found.verdict else None,
            attacks=FAMILIES[1:],
            assignees=assignees(view),
            scopes=scopes_of(found),
            rules=rules,
            wider=_wider_peer(found),
            coverage=coverage_of(rules, store) if rules else None,
            filters=log_filters([found]),
            suppressions=triage.covering(found, store.suppressions()),
            actions=responder.actions(incident=id, limit=10),
            enforcers=responder.enforcers(),
        )


@router.get("/{id}/next")
def following(view: Viewing, site: AtSite, id: str, listing: Listed) -> Response:
    """Go to the open incident after this one in the list, whether or not this one is still open."""
    waiting, here = replace(listing.filter(view.user.name), verdict="open"), ("sites", site.name, "incidents")
    with Store(site.state) as store:
        if after := store.incidents(replace(waiting, after=_find(store, id)), 1):
            return view.redirect(*here, after[0].id, query=listing.query())
        left = store.count(waiting)
    word = f"That was the last. Still open further up: {counted(left, 'incident')}."
    return view.redirect(
        *here, query=listing.query(verdict="open"), say=word if left else "The queue is done: none is open."
    )


def _wider_peer(incident: Incident) -> str:
    """Suggest the peer of a rule for all hosts: the leading finding's domain, or else its address."""
    if incident.role != "source":
        return incident.host or ""
    lead = findings_of(incident)[0]
    return str(patterns[-1]) if (patterns := patterns_for(lead.name or "")) else lead.peer or ""


def _find(store: Store, id: str) -> Incident:
    if found := store.incident(id):
        return found
    raise HTTPException(404, f"There is no incident {id} here. Old ones without a verdict are forgotten")
