"""Who may use the console: whoever has its token, on this machine, from its own pages.

Loopback alone protects nothing: other users of the machine can reach it, and so can any page in the browser.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_COOKIE = "fedids"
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

    async def __call__(self, request: Request, serve: Callable[[Request], Awaitable[Response]]) -> Response:
        response = self._intercept(request) or await serve(request)
        response.headers.update(_HEADERS)
        return response

    def _intercept(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        reading = request.method in ("GET", "HEAD")
        if host not in _HOSTS and host.rpartition(":")[0] not in _HOSTS:
            return PlainTextResponse("The console answers only at 127.0.0.1 or localhost.", 403)
        if origin != f"http://{host}" and not (reading and origin is None):
            return PlainTextResponse("This request did not come from the console's own pages.", 403)
        if reading and self._is_token(request.query_params.get("token")):
            # The redirect takes the token out of the address bar.
            response = RedirectResponse(f"{self.root}/", 303)
            response.set_cookie(_COOKIE, self.token, path=self.root, httponly=True, samesite="strict")
            return response
        if not self._is_token(request.cookies.get(_COOKIE)):
            advice = (
                "Open the address that `fedids console` printed, with its token. Each start makes a new one."
            )
            return PlainTextResponse(advice, 401)
        return None

    def _is_token(self, given: str | None) -> bool:
        return given is not None and secrets.compare_digest(given.encode(), self.token.encode())
