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
from fedids.core.times import in_words
from fedids.deployment.response import open_responder
from fedids.outputs.response.actions import DEFAULT_HOURS, State

_catching_up: set[Path] = set()

router = APIRouter(prefix="/sites/{name}/response")


def catch_up(sites: Iterable[SiteFolder]) -> None:
    """Read each site's incidents for proposals in the background.

    A large state takes seconds the first time.
    """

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
    """Update the proposed actions from new incidents and verdicts, and return what hinders that,
    if anything.
    """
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
            read_only=responder.store.read_only,
        )


@router.post("/{id}")
def decide(
    view: Viewing,
    site: AtSite,
    id: str,
    listing: Listed,
    do: Annotated[Literal["approved", "changed", "declined", "undone"], Form()],
    reason: Annotated[str, Form(max_length=500)] = "",
    hours: Annotated[float, Form()] = DEFAULT_HOURS,
    incident: Annotated[str, Form()] = "",
) -> Response:
    """Decide on an action, if it is still in the state that the page showed.

    `incident` is where to return.
    """
    was_active = do in ("changed", "undone")
    with open_responder(site.state) as responder:
        action, author = responder.action(id), view.user.name
        is_approval, shown_in = do in ("approved", "changed"), "active" if was_active else "proposed"
        # An approval from a second tab or a second click is its author's latest word on the length.
        is_own = action.state == "active" and action.history[-1].author == author
        decides = action.state == shown_in or (is_approval and is_own)
        if decides and is_approval:
            action = responder.approve(id, view.user.name, reason.strip(), hours)
        elif decides:
            action = responder.undo(id, view.user.name, reason.strip())
    last = action.history[-1]
    until = f", until {in_words(action.expires)}" if action.state == "active" else ""
    if decides or (last.event, last.author) == (do, author):
        notice = Notice(f"{action.title}: {last.event}{until}.")
    else:
        what = f"{action.title} was {last.event} by {last.author}{until}"
        notice = Notice(f"Nothing was changed. {what}.", "bad")
    if incident:
        return view.redirect("sites", site.name, "incidents", incident, query=listing.query(), say=notice)
    return view.redirect(
        "sites", site.name, "response", query="state=active" if was_active else "", say=notice
    )
