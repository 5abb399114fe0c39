"""What every page needs: the party, the user, links under the console's root, and the notice of a change."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Depends, HTTPException, Request
from fastapi.responses import RedirectResponse, Response

from fedids.console.party import Party, SiteFolder
from fedids.console.rendering import render
from fedids.deployment.users import User, UserRole, Users

_MOST_NOTICES = 1000


@dataclass(frozen=True)
class Notice:
    """A message about a change. It waits on the server, so that no link can put words into a page."""

    text: str
    tone: Literal["good", "bad"] = "good"


@dataclass(frozen=True)
class RequestView:
    party: Party
    root: str
    user: User = field(default_factory=lambda: User(name="", role="viewer"))
    notice: Notice | None = None
    waiting: dict[str, Notice] = field(default_factory=dict)

    @property
    def users(self) -> Users:
        return Users(self.party.folder)

    def url(self, *parts: object) -> str:
        return "/".join([self.root, *(quote(str(part), safe="") for part in parts)])

    def page(self, template: str, status_code: int = 200, **values: Any) -> Response:
        common = {"party": self.party, "url": self.url, "user": self.user, "notice": self.notice}
        return render(template, status_code, **{**common, "site": None, **values})

    def redirect(self, *parts: object, query: str = "", say: Notice | str | None = None) -> Response:
        query = query.lstrip("?")
        if say:
            for key in list(self.waiting)[:-_MOST_NOTICES]:
                self.waiting.pop(key, None)
            self.waiting[key := secrets.token_hex(8)] = Notice(say) if isinstance(say, str) else say
            query = f"{query}&notice={key}".lstrip("&")
        return RedirectResponse(self.url(*parts) + (query and f"?{query}"), 303)


def view_of(request: Request) -> RequestView:
    view: RequestView = request.app.state.view
    notice = view.waiting.pop(request.query_params.get("notice", ""), None)
    return replace(view, user=request.state.user, notice=notice)


Viewing = Annotated[RequestView, Depends(view_of)]


def _require(view: RequestView, role: UserRole) -> None:
    if not view.user.may(role):
        raise HTTPException(403, f"This needs the role {role}, and yours is {view.user.role}")


def analysts_change(view: Viewing, request: Request) -> None:
    """Refuse a change by a viewer. Every route depends on this, so a new form cannot be left open to them."""
    if request.method not in ("GET", "HEAD"):
        _require(view, "analyst")


def _administering(view: Viewing) -> RequestView:
    _require(view, "administrator")
    return view


Administering = Annotated[RequestView, Depends(_administering)]


def _site(view: Viewing, name: str) -> SiteFolder:
    if site := view.party.sites.get(name):
        return site
    raise HTTPException(404, f"This folder holds nothing of a site named {name}")


AtSite = Annotated[SiteFolder, Depends(_site)]
