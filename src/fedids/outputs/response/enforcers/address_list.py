"""Lists of addresses over HTTP, one a line, for firewalls to poll. This is a WSGI application."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import get_args
from wsgiref.types import StartResponse, WSGIEnvironment

from fedids.outputs.response.actions import Action, Kind

_PATHS = {"/": "block"} | {f"/{kind}.txt": kind for kind in get_args(Kind)}


class AddressList:
    name = "address list"

    def __init__(self) -> None:
        self._active: Sequence[Action] | None = None

    def apply(self, active: Sequence[Action], now: datetime) -> None:
        self._active = active

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> list[bytes]:
        status, text = self._answer(_PATHS.get(request["PATH_INFO"]))
        respond(status, [("Content-Type", "text/plain"), ("Cache-Control", "no-store")])
        return [text.encode()]

    def _answer(self, kind: str | None) -> tuple[str, str]:
        if kind is None:
            return "404 Not Found", "Ask for /block.txt or /isolate.txt\n"
        if self._active is None:  # an empty list would lift every block
            return "503 Service Unavailable", ""
        now = datetime.now(UTC)
        return "200 OK", "".join(
            sorted(f"{a.address}\n" for a in self._active if a.kind == kind and a.expires > now)
        )
