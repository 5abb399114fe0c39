"""The console's application, and serving it on loopback."""

import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fedids.console.checked_ledger import checked_ledger
from fedids.console.guard import Guard
from fedids.console.pages import (
    addresses,
    campaigns,
    cases,
    federation,
    history,
    hosts,
    incidents,
    intelligence,
    ledger,
    participation,
    response,
    sites,
    suppressions,
    triage,
    users,
)
from fedids.console.party import party_in
from fedids.console.rendering import render
from fedids.console.view import RequestView, Viewing, analysts_change, view_of
from fedids.core.errors import FedidsError
from fedids.detection.incidents.triage.suppressions import Unconfirmed

_LOOPBACK = "127.0.0.1"
_PLAIN = {"Not Found": "there is no such page in this console"}
_PAGES = (
    hosts,
    addresses,
    history,
    cases,
    incidents,
    triage,
    suppressions,
    response,
    intelligence,
    sites,
    participation,
    users,
)

_router = APIRouter()


@_router.get("/")
def home(view: Viewing, request: Request) -> Response:
    first = ("federation",) if view.party.keeps_ledger else ("sites", view.party.name, "hosts")
    return view.redirect(*first, query=request.url.query)


@_router.get("/console.css")
def style() -> Response:
    return render("console.css", media_type="text/css")


@_router.get("/console.js")
def script() -> Response:
    return render("console.js", media_type="text/javascript")


def build(folder: Path, guard: Guard) -> FastAPI:
    # A redirect for a trailing slash would name this server, and not its proxy.
    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(analysts_change)])
    view = app.state.view = RequestView(party_in(folder), guard.root)
    app.middleware("http")(guard)
    of_ledger = (federation, campaigns, ledger) if view.party.keeps_ledger else ()
    for router in (_router, *(pages.router for pages in (*_PAGES, *of_ledger))):
        app.include_router(router, prefix=guard.root)
    for kind in (FedidsError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    status, message = 409, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, _PLAIN.get(error.detail, error.detail)
    elif isinstance(error, RequestValidationError):
        status, message = 400, "; ".join(f"{e['loc'][-1]}: {e['msg'].lower()}" for e in error.errors())
    again = (await request.form()).multi_items() if isinstance(error, Unconfirmed) else None
    values = {"message": message, "changing": request.method == "POST", "again": again}
    return view_of(request).page("error.html", status, action=request.url.path, **values)


def serve(folder: Path, port: int, url: str | None, announce: Callable[[str], None]) -> None:
    """Serve the console until interrupted. `announce` is given the address to open once it is ready."""
    if url and not port:
        raise FedidsError("with --url, give the --port that the proxy forwards to")
    guard = Guard(folder, url)
    app = build(folder, guard)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise FedidsError(f"port {port} cannot be used: {error.strerror}. Give another --port.") from None
    with listener:
        party = app.state.view.party
        response.catch_up(party.sites.values())
        if party.keeps_ledger:
            checked_ledger(party)  # so that the first page need not wait for it
        announce((guard.origin or f"http://{_LOOPBACK}:{listener.getsockname()[1]}") + guard.entrance)
        # An access log would hold the token.
        config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])
