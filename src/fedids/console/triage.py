"""A site's incidents, and what an analyst does with them: verdicts and suppressions."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Form, HTTPException, Query, Response
from pydantic import BaseModel, Field

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.detection.incidents import HEALTH, KINDS, SEVERITIES, Incident
from fedids.detection.store import Filter, Store
from fedids.detection.suppressions import Suppression, address_of
from fedids.features.families import FAMILIES
from fedids.intelligence.verdicts import give_verdict, label_of

router = APIRouter(prefix="/sites/{name}")


class Listing(BaseModel):
    """The list's filters. An incident's page carries them, to lead back and on to the next."""

    verdict: Literal["open", "true", "false", "all"] = "open"
    severity: str = ""
    family: str = ""
    host: str = ""
    hours: int = Field(0, ge=0, le=24 * 3650)
    page: int = Field(1, ge=1)

    @property
    def filter(self) -> Filter:
        return Filter(
            severity=self.severity or None,
            family=self.family or None,
            host=self.host.strip() or None,
            verdict=None if self.verdict == "all" else self.verdict,
            since=datetime.now(UTC) - timedelta(hours=self.hours) if self.hours else None,
        )

    def query(self, **changes: Any) -> str:
        """A changed filter starts again at the first page."""
        changed = self.model_copy(update={"page": 1, **changes} if changes else None)
        return "?" + urlencode(changed.model_dump(exclude_defaults=True))


Listed = Annotated[Listing, Query()]


@router.get("/incidents")
def incidents(view: Viewing, site: AtSite, listing: Listed) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="incidents")
    with Store(site.state) as store:
        counts = store.counts("severity", replace(listing.filter, severity=None))
        paging = Paging(
            counts.get(listing.severity, 0) if listing.severity else sum(counts.values()), listing.page
        )
        return view.page(
            "incidents.html",
            site=site,
            listing=listing,
            paging=paging,
            counts={severity: counts.get(severity, 0) for severity in reversed(SEVERITIES)},
            families=[(name, kind.title) for name, kind in KINDS.items() if name != HEALTH],
            incidents=store.incidents(listing.filter, paging.size, paging.offset),
            status=store.status(),
        )


@router.get("/incidents/{id}")
def incident(view: Viewing, site: AtSite, id: str, listing: Listed) -> Response:
    with Store(site.state) as store:
        found = _find(store, id)
        waiting = store.incidents(replace(listing.filter, verdict="open"), Paging.size)
        # Going round the queue lets an analyst pass over one without being sent straight back to it.
        place = next((place for place, other in enumerate(waiting, 1) if other.id == id), 0)
        queue = [other for other in waiting[place:] + waiting[:place] if other.id != id]
        own = _matched(Suppression.of(found, "its own", found.last)) if address_of(found.host) else None
        return view.page(
            "incident.html",
            site=site,
            listing=listing,
            incident=found,
            following=queue[0] if queue else None,
            flows=[row for flows in store.flows(id) for row in flows.table.iter_rows(named=True)],
            label=label_of(site.state, found.id) if found.verdict else None,
            attacks=FAMILIES[1:],
            suppressible=own is not None,
            suppressions=[
                rule for rule in store.suppressions() if _matched(rule) == own and not rule.expired
            ],
        )


@router.post("/incidents/{id}/verdict")
def judge(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    mark: Annotated[Literal["true", "false", "open"], Form()],
    really: Annotated[str | None, Form()] = None,
) -> Response:
    """`really` corrects a true incident's family."""
    give_verdict(site.state, id, None if mark == "open" else mark, really)
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())


@router.post("/incidents/{id}/suppress")
def suppress(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    days: Annotated[int, Form(ge=1, le=3650)],
    reason: Annotated[str, Form(max_length=500)] = "",
) -> Response:
    with Store(site.state) as store:
        store.suppress(
            Suppression.of(_find(store, id), reason.strip(), datetime.now(UTC) + timedelta(days=days))
        )
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())


@router.get("/suppressions")
def suppressions(view: Viewing, site: AtSite) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="suppressions")
    with Store(site.state) as store:
        rules = sorted(store.suppressions(), key=lambda rule: (rule.expired, -rule.id))
    return view.page("suppressions.html", site=site, suppressions=rules)


@router.post("/suppressions/remove")
def unsuppress(view: Viewing, site: AtSite, number: Annotated[int, Form(ge=1, le=2**62)]) -> Response:
    with Store(site.state) as store:
        store.unsuppress(number)
    return view.redirect("sites", site.name, "suppressions")


def _find(store: Store, id: str) -> Incident:
    if found := store.incident(id):
        return found
    raise HTTPException(404, f"There is no incident {id} here. Old ones without a verdict are forgotten")


def _matched(rule: Suppression) -> tuple[object, ...]:
    return rule.host, rule.peer, rule.port, rule.family
