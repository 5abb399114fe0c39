"""The history of what people have decided at a site."""

from fastapi import APIRouter, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.deployment.history import site_history
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store

# Any larger number means the last page, and SQLite could not take it.
_MOST_PAGES = 10**9

router = APIRouter(prefix="/sites/{name}")


@router.get("/history")
def history(view: Viewing, site: AtSite, page: int = 1) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="history")
    latest, total = site_history(site.state, site.folder, min(max(page, 1), _MOST_PAGES) * Paging.size)
    paging = Paging(total, page)
    changes = paging.of(latest)
    with Store(site.state) as store:
        incidents = filter(None, map(store.incident, {change.subject for change in changes}))
        titles = {review.incident.id: review.title for review in Triage(store).reviews(list(incidents))}
    return view.page("history.html", site=site, paging=paging, changes=changes, titles=titles)
