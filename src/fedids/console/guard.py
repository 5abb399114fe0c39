"""Who may use the console: whoever has its token, on this machine, from its own pages.

Loopback alone protects nothing: other users of the machine can reach it, and so can any page in the browser.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_Serve = Callable[[Request], Awaitable[Response]]

_COOKIE = "fedids"
_NO_TOKEN = "Open the address that `fedids console` printed, with its token. Each start makes a new one."
# Any port, so that an SSH tunnel works. Any other name would be DNS rebinding.
_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Guard:
    """Every page lies under `root`, which is random, and the cookie is sent only there.

    A browser sends a host's cookies to all its ports, so one for "/" would reach any other local server.
    """

    token: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    root: str = field(default_factory=lambda: f"/{secrets.token_hex(6)}")

    @property
    def entrance(self) -> str:
        return f"/?token={self.token}"

    async def __call__(self, request: Request, serve: _Serve) -> Response:
        response = self._refusal(request) or await self._admit(request, serve)
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        reading = request.method in ("GET", "HEAD")
        if host not in _HOSTS and host.rpartition(":")[0] not in _HOSTS:
            return PlainTextResponse("The console answers only at 127.0.0.1 or localhost.", 403)
        if origin != f"http://{host}" and not (reading and origin is None):
            return PlainTextResponse("This request did not come from the console's own pages.", 403)
        if not (self._is_token(request.cookies.get(_COOKIE)) or (reading and self._names_token(request))):
            return PlainTextResponse(_NO_TOKEN, 401)
        return None

    async def _admit(self, request: Request, serve: _Serve) -> Response:
        if not self._names_token(request):
            return await serve(request)
        # The token stays in the address as far as a page, whose script removes it: a browser that followed
        # a link from another site withholds the cookie from redirects.
        inside = request.url.path.startswith(self.root)
        response = await serve(request) if inside else RedirectResponse(self.root + self.entrance, 303)
        response.set_cookie(_COOKIE, self.token, path=self.root, httponly=True, samesite="strict")
        return response

    def _names_token(self, request: Request) -> bool:
        return self._is_token(request.query_params.get("token"))

    def _is_token(self, given: str | None) -> bool:
        return given is not None and secrets.compare_digest(given.encode(), self.token.encode())
