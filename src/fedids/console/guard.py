"""Who may use the console: a signed-in user or, while there are none, whoever has the printed token.

Loopback alone protects nothing: other users of the machine can reach it, and so can any page in the browser.
"""

import re
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from fedids.console.rendering import render
from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.deployment.users import User, Users

_Serve = Callable[[Request], Awaitable[Response]]

_COOKIE = "fedids"
_SESSION_SECONDS = 12 * 3600
_LARGEST_FORM = 100_000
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


class Guard:
    """The middleware that lets users in. Every page lies under `root`, and the cookie is sent only there.

    On loopback `root` is random, since a browser sends a host's cookies to all its ports. Behind a TLS proxy
    it is the path of `url`, the address at which people open the console.
    """

    def __init__(self, folder: Path, url: str | None = None) -> None:
        self.users, self.token = Users(folder), secrets.token_urlsafe(32)
        self.origin, self._base = _origin_and_path(url) if url else ("", "")
        self.root = self._base if self.origin else f"/{secrets.token_hex(6)}"
        self._sessions: dict[str, tuple[User, float]] = {}
        if self.origin and not self.users.all():
            raise FedidsError(
                "behind a proxy everyone signs in by name, and there are no users yet. "
                f"Run: fedids users add {folder} NAME --role administrator"
            )

    @property
    def entrance(self) -> str:
        return f"{self._base}/" if self.users.all() else f"/?token={self.token}"

    async def __call__(self, request: Request, serve: _Serve) -> Response:
        try:
            response = self._refusal(request) or await self._admit(request, serve)
        except (FedidsError, OSError):  # strangers are not told the folder's name
            response = _refuse(503, "The console cannot read its users. `fedids users list` says why.")
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        # A proxy may pass on the public name, with or without its port, or give its own.
        names = (*_HOSTS, _without_port(self.origin.removeprefix("https://"))) if self.origin else _HOSTS
        if _without_port(host) not in names:
            return _refuse(403, "The console does not answer to this name. Behind a proxy, give it --url.")
        if origin != (self.origin or f"http://{host}") and not (_is_reading(request) and origin is None):
            return _refuse(403, "This request did not come from the console's own pages.")
        length = request.headers.get("content-length", "0")
        if "transfer-encoding" in request.headers or not length.isdecimal() or int(length) > _LARGEST_FORM:
            return _refuse(413, "This form is too large, or does not state its length.")
        return None

    async def _admit(self, request: Request, serve: _Serve) -> Response:
        if not (users := self.users.all()):
            return await self._admit_by_token(request, serve)
        path, session = request.url.path, request.cookies.get(_COOKIE, "")
        if request.method == "POST" and path == f"{self._base}/sign-in":
            return await self._sign_in(request)
        then, expires = self._sessions.get(session, (None, 0.0))
        user = users.get(then.name) if then and expires > time.time() else None
        if not (then and user and user.password_hash == then.password_hash):
            if not _is_reading(request):
                return self._sign_in_page("", lost=True)
            wanted = path.startswith(f"{self.root}/")
            return self._sign_in_page(f"{path.removeprefix(self.root)}?{request.url.query}" if wanted else "")
        if request.method == "POST" and path == f"{self.root}/sign-out":
            del self._sessions[session]
            return RedirectResponse(f"{self._base}/", 303)
        request.state.user = user
        return await serve(request)

    async def _admit_by_token(self, request: Request, serve: _Serve) -> Response:
        named = _is_reading(request) and self._is_token(request.query_params.get("token"))
        if self.origin or not (named or self._is_token(request.cookies.get(_COOKIE))):
            return render(
                "sign_in.html", 401, refusal=None, action=None, lost=not _is_reading(request) and "/"
            )
        request.state.user = User(name=local_user(), role="administrator")
        if not named:
            return await serve(request)
        # The token stays in the address as far as a page, whose script removes it: a browser that followed
        # a link from another site withholds the cookie from redirects.
        inside = request.url.path.startswith(self.root)
        response = await serve(request) if inside else RedirectResponse(self.root + self.entrance, 303)
        return self._with_cookie(response, self.token)

    async def _sign_in(self, request: Request) -> Response:
        async with request.form() as form:
            name, password, wanted = (str(form.get(field, "")) for field in ("name", "password", "wanted"))
        if not (user := self.users.signing_in(name, password)):
            return self._sign_in_page(wanted, "That name and password do not match a user.")
        now, session = time.time(), secrets.token_urlsafe(32)
        self._sessions = {key: held for key, held in self._sessions.items() if held[1] > now}
        self._sessions[session] = user, now + _SESSION_SECONDS
        # With the origin in front, no `wanted` can lead to another server.
        address = f"{request.headers['origin']}{self.root}/{wanted.lstrip('/').rstrip('?')}"
        return self._with_cookie(RedirectResponse(address, 303), session)

    def _sign_in_page(self, wanted: str, refusal: str | None = None, *, lost: bool = False) -> Response:
        """Show the sign-in form.

        If `lost` is true, also say that the form which was sent has not been stored.
        """
        action, entrance = f"{self._base}/sign-in", lost and f"{self._base}/"
        return render("sign_in.html", 401, refusal=refusal, action=action, wanted=wanted, lost=entrance)

    def _with_cookie(self, response: Response, value: str) -> Response:
        # A team follows links to incidents from other sites, which "strict" would send to the sign-in page.
        response.set_cookie(
            _COOKIE,
            value,
            path=self.root or "/",
            secure=bool(self.origin),
            httponly=True,
            samesite="lax" if self.origin else "strict",
        )
        return response

    def _is_token(self, given: str | None) -> bool:
        return given is not None and secrets.compare_digest(given.encode(), self.token.encode())


def _refuse(status: int, refusal: str) -> Response:
    return render("sign_in.html", status, refusal=refusal, action=None, lost=False)


def _is_reading(request: Request) -> bool:
    return request.method in ("GET", "HEAD")


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host)


def _origin_and_path(url: str) -> tuple[str, str]:
    if not re.fullmatch(r"(?ia)https://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?(/[\w.~-]+)*/?", url):
        raise FedidsError(f"--url must be an https address, like https://ids.example.org, and not '{url}'")
    parts = urlsplit(url)
    return f"https://{parts.netloc.lower().removesuffix(':443')}", parts.path.rstrip("/")
