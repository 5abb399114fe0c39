"""Deciding on the blocks and isolations that incidents propose."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.listing import Listed
from fedids.console.paging import Paging
from fedids.console.party import SiteFolder
from fedids.console.view import AtSite, Notice, Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.response import open_responder
from fedids.outputs.response.actions import DEFAULT_HOURS, State

_catching_up: set[Path] = set()

router = APIRouter(prefix="/sites/{name}/response")


def catch_up(sites: Iterable[SiteFolder]) -> None:
    """The first look at a large state folder takes seconds, so it starts at once and no page waits for it."""

    def work(state: Path) -> None:
        with suppress(FedidsError, OSError):  # a page meets the same error, and shows it
            try:
                with open_responder(state) as responder:
                    responder.refresh()
            finally:
                _catching_up.discard(state)
            with open_responder(state) as responder:  # for the verdicts given meanwhile
                responder.refresh()

    for site in sites:
        if site.has_detected:
            _catching_up.add(site.state)
            threading.Thread(target=work, args=(site.state,), daemon=True).start()


def refresh_actions(site: SiteFolder) -> str | None:
    """Take in new incidents and verdicts. Returns what hinders that, if anything does."""
    if site.state in _catching_up:
        return "the stored incidents are still being read, so more proposals may come"
    with open_responder(site.state) as responder:
        return responder.refresh()


@router.get("")
def actions(
    view: Viewing, site: AtSite, state: State = "proposed", address: str | None = None, page: int = 1
) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="response")
    problem = refresh_actions(site)
    with open_responder(site.state) as responder:
        counts = responder.counts()
        paging = Paging(len(responder.actions(state, address)) if address else counts[state], page)
        return view.page(
            "response.html",
            site=site,
            state=state,
            address=address,
            counts=counts,
            paging=paging,
            actions=responder.actions(state, address, limit=paging.size, offset=paging.offset),
            enforcers=responder.enforcers(),
            problem=problem,
        )


@router.post("/{id}")
def decide(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    do: Annotated[Literal["approved", "declined", "undone"], Form()],
    reason: Annotated[str, Form(max_length=500)] = "",
    hours: Annotated[float, Form()] = DEFAULT_HOURS,
    incident: Annotated[str, Form()] = "",
) -> Response:
    """A decision holds only in the state that its button was shown in. `incident` is where to return."""
    with open_responder(site.state) as responder:
        action = responder.action(id)
        if action.state == ("active" if do == "undone" else "proposed"):
            if do == "approved":
                action = responder.approve(id, view.user.name, reason.strip(), hours)
            else:
                action = responder.undo(id, view.user.name, reason.strip())
    last = action.history[-1]
    if (last.event, last.author) == (do, view.user.name):
        notice = Notice(f"{action.title}: {do}.")
    else:
        notice = Notice(f"Nothing was changed. {action.title} was {last.event} by {last.author}.", "bad")
    if incident:
        return view.redirect("sites", site.name, "incidents", incident, query=listing.query(), say=notice)
    return view.redirect("sites", site.name, "response", query="state=active" * (do == "undone"), say=notice)
