"""Verdicts, assignments and comments, on one incident or on several."""

from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.listing import Listed
from fedids.console.pages.response import refresh_actions
from fedids.console.pages.suppressions import Days, Reason
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Notice, RequestView, Viewing
from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.detection.incidents.triage.coverage import coverage_of
from fedids.detection.incidents.triage.decisions import AlreadyJudged, Triage, Verdict
from fedids.detection.incidents.triage.suppressions import Suppression, Unconfirmed
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import give_verdict

VERDICTS: dict[str, Verdict] = {"true": "true", "false": "false", "open": None}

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
    """Give a verdict on an incident. `really` corrects a true incident's family."""
    notice = None
    try:
        give_verdict(site.state, id, VERDICTS[mark], really, view.user.name, seen)
    except AlreadyJudged as error:
        notice = Notice(str(error), "bad")
    refresh_actions(site)
    return view.redirect("sites", site.name, "incidents", id, query=listing.query(), say=notice)


@router.post("/{id}/assign")
def assign(
    view: Viewing, site: AtSite, id: str, listing: Listed, assignee: Text = "", seen: Text = ""
) -> Response:
    """Assign an incident. `seen` is "to " followed by the assignee that the page showed, if any."""
    notice, shown = None, seen.removeprefix("to ") if seen else None
    try:
        with Store(site.state) as store, store.transaction():
            Triage(store, view.user.name).assign(id, _assignee(view, assignee), shown)
    except AlreadyJudged as error:
        notice = Notice(str(error), "bad")
    return view.redirect("sites", site.name, "incidents", id, query=listing.query(), say=notice)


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
    confirmed: Annotated[bool, Form()] = False,
) -> Response:
    """Do one thing to several incidents.

    Each of `chosen` is an id, then the verdict and the assignee that the list showed, with colons between.
    """
    if not chosen:
        raise FedidsError("tick at least one incident first")
    shown = {id: rest for id, *rest in (text.split(":", 2) for text in chosen)}
    marks = {id: "".join(rest[:1]) for id, rest in shown.items()}
    expires, left = datetime.now(UTC) + timedelta(days=days), 0
    with Store(site.state) as store:
        triage = Triage(store, view.user.name)
        incidents = [triage.review(id).incident for id in marks]
        if do == "suppress":
            rules = [triage.rules_for(one, reason, expires) for one in incidents]
            left = rules.count([])
            _suppress([own for own in rules if own], triage, store, confirmed)
        for id in marks if do == "assign" else ():
            try:
                with store.transaction():
                    triage.assign(id, _assignee(view, assignee), next(iter(shown[id][1:]), None))
            except AlreadyJudged:
                left += 1
    if do in VERDICTS:
        for id, seen in marks.items():
            try:
                # A true incident keeps its corrected family.
                really = seen if do == "true" and seen not in VERDICTS else None
                give_verdict(site.state, id, VERDICTS[do], really, view.user.name, seen)
            except AlreadyJudged:
                left += 1
        refresh_actions(site)
    done = {"assign": "Assigned", "suppress": "Suppressed", "open": "Reopened"}.get(do, f"Marked as {do}")
    notice = Notice(f"{done}: {counted(len(marks) - left, 'incident')}.")
    if left:
        what = "assignee" if do == "assign" else "verdict"
        why = "without a single address" if do == "suppress" else f"whose {what} had changed meanwhile"
        notice = Notice(f"{notice.text} Left alone: {left} {why}.", "bad")
    return view.redirect("sites", site.name, "incidents", query=listing.query(), say=notice)


def _suppress(rules: list[list[Suppression]], triage: Triage, store: Store, confirmed: bool) -> None:
    """Store the rules of several incidents. The list has not shown them, so they must be confirmed."""
    if rules and not confirmed:
        first = f"{'; '.join(rule.scope for rule in rules[0])}. {coverage_of(rules[0], store)}"
        rest = "; ".join(rule.scope for own in rules[1:] for rule in own)
        raise Unconfirmed(f"this suppresses {first}{f' It also suppresses {rest}' if rest else ''}")
    with store.transaction():
        for rule in chain.from_iterable(rules):
            triage.suppress(rule, confirmed)


def _assignee(view: RequestView, name: str) -> str | None:
    if name and name not in assignees(view):
        raise FedidsError(f"there is no analyst named {name}")
    return name or None
