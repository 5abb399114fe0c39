"""The queue of cases, one case, a verdict on all of it, and its export."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Response

from fedids.console.pages.response import refresh_actions
from fedids.console.pages.triage import VERDICTS, Text
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Notice, Viewing
from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.detection.health.condition import DetectorState
from fedids.detection.incidents.cases import Case, Queue, find
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.decisions import AlreadyJudged, Triage
from fedids.detection.incidents.triage.scopes import scopes_of
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import judge_case
from fedids.reports.ticket import ticket_for

router = APIRouter(prefix="/sites/{name}")


class _CasePaging(Paging):
    size = 20


@router.get("/cases")
def cases(view: Viewing, site: AtSite, show: Literal["open", "all"] = "open", page: int = 1) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="cases")
    with Store(site.state) as store:
        queue = Queue(store, only_open=show == "open")
        counts = queue.counts()
        paging = _CasePaging(sum(counts.values()), page)
        return view.page(
            "cases.html",
            site=site,
            show=show,
            counts=counts,
            paging=paging,
            cases=queue.cases(paging.size, paging.offset),
            detector=DetectorState.of(store),
        )


@router.get("/cases/{id}")
def case(view: Viewing, site: AtSite, id: str, page: int = 1) -> Response:
    with Store(site.state) as store:
        found = _find(store, id)
        if not isinstance(found, Case):
            return view.redirect("sites", site.name, "incidents", found.id)
        paging = Paging(found.host_count, page)
        unjudged = (one for one in found.incidents if not one.verdict)
        return view.page(
            "case.html",
            site=site,
            case=found,
            paging=paging,
            members=found.members(paging.size, paging.offset),
            reviews=Triage(store).reviews(store.incidents(Filter(case=found.id), _CasePaging.size)),
            scopes=list(dict.fromkeys(scope.subject for one in unjudged for scope in scopes_of(one))),
        )


@router.post("/cases/{id}/verdict")
def judge(
    view: Viewing,
    site: AtSite,
    id: str,
    mark: Annotated[Literal["true", "false", "open"], Form()],
    seen: Text,
    host: Text = "",
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    """Give a verdict on a case or, if `host` is given, on that host's incidents alone."""
    try:
        count, _ = judge_case(
            site.state,
            id,
            VERDICTS[mark],
            author=view.user.name,
            host=host or None,
            seen=seen,
            confirmed=confirmed,
        )
        notice = Notice(
            f"{'Reopened' if mark == 'open' else f'Marked as {mark}'}: {counted(count, 'incident')}."
        )
    except AlreadyJudged as error:
        notice = Notice(str(error), "bad")
    refresh_actions(site)
    return view.redirect("sites", site.name, "cases", id, say=notice)


@router.get("/export/{id}.{format}")
def export(site: AtSite, id: str, format: Literal["html", "json"]) -> Response:
    with Store(site.state) as store:
        ticket = ticket_for(_find(store, id), store)
    content, kind = (
        (ticket.to_html(), "text/html") if format == "html" else (ticket.to_json(), "application/json")
    )
    saved = {"Content-Disposition": f'attachment; filename="{ticket.kind}-{ticket.id[:12]}.{format}"'}
    return Response(content, headers=saved, media_type=kind)


def _find(store: Store, id: str) -> Incident | Case:
    try:
        return find(store, id)
    except FedidsError:
        raise HTTPException(404, f"There is no case or incident {id} here") from None
