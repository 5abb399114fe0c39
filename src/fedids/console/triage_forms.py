"""Verdicts, assignments and comments, on one incident or on several."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.listing import Listed
from fedids.console.paging import Paging
from fedids.console.response_pages import refresh_actions
from fedids.console.suppression_pages import Days, Reason
from fedids.console.view import AtSite, Notice, RequestView, Viewing
from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.detection.incidents.suppressions import Suppression
from fedids.detection.incidents.triage import AlreadyJudged, Triage, Verdict
from fedids.detection.store import Store
from fedids.intelligence.verdicts import give_verdict

_VERDICTS: dict[str, Verdict] = {"true": "true", "false": "false", "open": None}

Text = Annotated[str, Form(max_length=4000)]

router = APIRouter(prefix="/sites/{name}/incidents")


def assignees(view: RequestView) -> list[str]:
    users = view.users.all().values()
    return sorted(u.name for u in users if u.password_hash and u.may("analyst")) or [view.user.name]


@router.post("/{id}/verdict")
def judge(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    mark: Annotated[Literal["true", "false", "open"], Form()],
    seen: Text,
    really: Annotated[str | None, Form()] = None,
) -> Response:
    """`really` corrects a true incident's family."""
    notice = None
    try:
        give_verdict(site.state, id, _VERDICTS[mark], really, view.user.name, seen)
    except AlreadyJudged as error:
        notice = Notice(str(error), "bad")
    if mark == "false":
        refresh_actions(site)
    return view.redirect("sites", site.name, "incidents", id, query=listing.query(), say=notice)


@router.post("/{id}/assign")
def assign(view: Viewing, site: AtSite, id: str, listing: Listed, assignee: Text = "") -> Response:
    with Store(site.state) as store, store.transaction():
        Triage(store, view.user.name).assign(id, _assignee(view, assignee))
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())


@router.post("/{id}/comment")
def comment(view: Viewing, site: AtSite, id: str, listing: Listed, text: Text = "") -> Response:
    with Store(site.state) as store, store.transaction():
        Triage(store, view.user.name).comment(id, text)
    return view.redirect("sites", site.name, "incidents", id, query=listing.query())


@router.post("")
def in_bulk(
    view: Viewing,
    site: AtSite,
    listing: Listed,
    do: Annotated[Literal["true", "false", "open", "assign", "suppress"], Form()],
    chosen: Annotated[list[str] | None, Form(max_length=Paging.size)] = None,
    assignee: Text = "",
    reason: Reason = "",
    days: Days = 7,
) -> Response:
    """Each of `chosen` is an id and, after a colon, the mark that the list showed."""
    if not chosen:
        raise FedidsError("tick at least one incident first")
    marks = dict(text.partition(":")[::2] for text in chosen)
    expires, left = datetime.now(UTC) + timedelta(days=days), 0
    with Store(site.state) as store, store.transaction():
        triage = Triage(store, view.user.name)
        for review in map(triage.review, marks):
            if do == "assign":
                triage.assign(review.incident.id, _assignee(view, assignee))
            elif do == "suppress" and Suppression.of(review.incident, reason, expires):
                for rule in triage.rules_for(review.incident, reason, expires):
                    triage.suppress(rule)
            elif do == "suppress":
                left += 1
    if do in _VERDICTS:
        for id, seen in marks.items():
            try:
                # A true incident keeps its corrected family.
                really = seen if do == "true" and seen not in _VERDICTS else None
                give_verdict(site.state, id, _VERDICTS[do], really, view.user.name, seen)
            except AlreadyJudged:
                left += 1
    if do == "false":
        refresh_actions(site)
    done = {"assign": "Assigned", "suppress": "Suppressed", "open": "Reopened"}.get(do, f"Marked as {do}")
    notice = Notice(f"{done}: {counted(len(marks) - left, 'incident')}.")
    if left:
        why = "without a single address" if do == "suppress" else "whose verdict had changed meanwhile"
        notice = Notice(f"{notice.text} Left alone: {left} {why}.", "bad")
    return view.redirect("sites", site.name, "incidents", query=listing.query(), say=notice)


def _assignee(view: RequestView, name: str) -> str | None:
    if name and name not in assignees(view):
        raise FedidsError(f"there is no analyst named {name}")
    return name or None
