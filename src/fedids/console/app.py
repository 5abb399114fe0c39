"""The console's application, and serving it on loopback."""

import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fedids.console import federation_pages, intelligence_pages, ledger_pages, site_pages, triage
from fedids.console.guard import Guard
from fedids.console.party import party_in
from fedids.console.view import RequestView, Viewing
from fedids.core.errors import FedidsError

_LOOPBACK = "127.0.0.1"
_PLAIN = {"Not Found": "there is no such page in this console"}

_router = APIRouter()


@_router.get("/")
def home(view: Viewing, request: Request) -> Response:
    first = ("federation",) if view.party.keeps_ledger else ("sites", view.party.name, "incidents")
    return view.redirect(*first, query=request.url.query and f"?{request.url.query}")


@_router.get("/console.css")
def style(view: Viewing) -> Response:
    return view.asset("console.css", "text/css")


@_router.get("/console.js")
def script(view: Viewing) -> Response:
    return view.asset("console.js", "text/javascript")


def build(folder: Path, guard: Guard) -> FastAPI:
    app = FastAPI(openapi_url=None)
    view = app.state.view = RequestView(party_in(folder), guard.root)
    app.middleware("http")(guard)
    routers = [_router, triage.router, site_pages.router, intelligence_pages.router]
    for router in routers + [federation_pages.router, ledger_pages.router] * view.party.keeps_ledger:
        app.include_router(router, prefix=guard.root)

    def explain(request: Request, error: Exception) -> Response:
        status, message = 409, str(error)
        if isinstance(error, HTTPException):
            status, message = error.status_code, _PLAIN.get(error.detail, error.detail)
        elif isinstance(error, RequestValidationError):
            status, message = 400, "; ".join(f"{e['loc'][-1]}: {e['msg'].lower()}" for e in error.errors())
        return view.page("error.html", status, message=message, changing=request.method == "POST")

    for kind in (FedidsError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)
    return app


def serve(folder: Path, port: int, announce: Callable[[str], None]) -> None:
    """Runs until interrupted. `announce` is given the address, with its token, once it can be opened."""
    guard = Guard()
    app = build(folder, guard)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise FedidsError(
            f"port {port} cannot be used: {error.strerror}. Give another --port, or none."
        ) from None
    with listener:
        announce(f"http://{_LOOPBACK}:{listener.getsockname()[1]}{guard.entrance}")
        # An access log would hold the token.
        config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])
