"""The history of what people have decided at a site."""

from fastapi import APIRouter, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.detection.incidents.triage import Triage
from fedids.detection.store import Store

router = APIRouter(prefix="/sites/{name}")


@router.get("/history")
def history(view: Viewing, site: AtSite, page: int = 1) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="history")
    with Store(site.state) as store:
        triage = Triage(store)
        paging = Paging(triage.history_length(), page)
        changes = triage.history(limit=paging.size, offset=paging.offset)
        incidents = filter(None, map(store.incident, {change.subject for change in changes}))
        titles = {review.incident.id: review.title for review in triage.reviews(list(incidents))}
    return view.page("history.html", site=site, paging=paging, changes=changes, titles=titles)
