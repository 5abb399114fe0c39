"""What every page needs: the party, the templates, and addresses under the console's root."""

import shlex
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from fedids.console.party import Party, SiteFolder
from fedids.reports import wording
from fedids.reports.pages import environment

_PROTOCOLS = {
    socket.IPPROTO_ICMP: "icmp",
    socket.IPPROTO_TCP: "tcp",
    socket.IPPROTO_UDP: "udp",
    socket.IPPROTO_ICMPV6: "icmp6",
}


def _moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}" if time else wording.MISSING


def _ago(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    return "just now" if seconds < 10 else f"{wording.span(seconds)} ago"


_TEMPLATES = environment("fedids.console")
_TEMPLATES.filters.update(
    moment=_moment,
    ago=_ago,
    protocol=lambda number: _PROTOCOLS.get(number, number),
    shell=lambda path: shlex.quote(str(path)),
)


@dataclass(frozen=True)
class RequestView:
    party: Party
    root: str

    def url(self, *parts: object) -> str:
        return "/".join([self.root, *(quote(str(part), safe="") for part in parts)])

    def page(self, template: str, status_code: int = 200, **values: Any) -> Response:
        values = {"party": self.party, "url": self.url, "site": None, **values}
        return HTMLResponse(_TEMPLATES.get_template(template).render(values), status_code)

    def asset(self, name: str, media_type: str) -> Response:
        return Response(_TEMPLATES.get_template(name).render(), media_type=media_type)

    def redirect(self, *parts: object, query: str = "") -> Response:
        return RedirectResponse(self.url(*parts) + query, 303)


def _view(request: Request) -> RequestView:
    view: RequestView = request.app.state.view
    return view


Viewing = Annotated[RequestView, Depends(_view)]


def _site(view: Viewing, name: str) -> SiteFolder:
    if site := view.party.sites.get(name):
        return site
    raise HTTPException(404, f"This folder holds nothing of a site named {name}")


AtSite = Annotated[SiteFolder, Depends(_site)]
