"""The page of one address, network or name, whether it is a host or a peer."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.core.addresses import parse_address
from fedids.deployment.response import open_responder
from fedids.detection.incidents.descriptions import facts_of
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store
from fedids.detection.traffic import Traffic
from fedids.detection.traffic.queries import Answer, Order

Address = Annotated[str, Query(min_length=1, max_length=300)]
Tenant = Annotated[str, Query(max_length=300)]
Side = Literal["from", "to", "lookups"]

# A list's pages end after this many conversations, since each page ranks all those before it.
_MOST_LISTED = 2000

router = APIRouter(prefix="/sites/{name}")


@dataclass(frozen=True)
class Listing:
    """One page of the conversations from an address, of those to it, or of its DNS lookups."""

    side: Side
    answer: Answer
    paging: Paging


@router.get("/host")
def host(
    view: Viewing,
    site: AtSite,
    address: Address,
    tenant: Tenant = "",
    show: Side | None = None,
    sort: Order = "reported",
    page: int = 1,
) -> Response:
    """Show an address's incidents and conversations, or with `show` only that list of conversations.

    Without a tenant, the page has every tenant's incidents, and a timeline for each host.
    """
    address = str(parse_address(address) or address)
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="hosts")
    with Store(site.state) as store, open_responder(site.state) as responder:
        here = Filter(host=address, tenant=tenant or None)
        roles = {"source": replace(here, role="source"), "other": replace(here, role="other")}
        found = {role: [] if show else store.incidents(which, Paging.size) for role, which in roles.items()}
        sides: list[Side] = [show] if show else ["from", "to"]
        listings = [_listing(Traffic(store), side, address, tenant or None, sort, page) for side in sides]
        is_home = any(
            one.direction in ("outbound", "internal") for one in listings[0].answer.conversations if not show
        )
        return view.page(
            "host.html",
            site=site,
            address=address,
            tenant=tenant,
            show=show,
            sort=sort,
            orders=get_args(Order),
            is_home=is_home,
            listings=listings if is_home else listings[::-1],
            asset_of=cache(lambda address, tenant: ", ".join(facts_of(store.assets.of(address, tenant)))),
            hosts=ranked_hosts(found["source"]),
            reviews={role: Triage(store).reviews(incidents) for role, incidents in found.items()},
            totals={role: store.count(which) for role, which in roles.items()},
            actions=responder.actions(address=address, limit=5),
        )


def _listing(
    traffic: Traffic, side: Side, address: str, tenant: str | None, sort: Order, page: int
) -> Listing:
    host, peer = (None, address) if side == "to" else (address, None)
    paging = Paging(_MOST_LISTED, page)
    while True:
        answer = traffic.search(
            host, peer, tenant, side == "lookups" or None, order=sort, limit=paging.size, offset=paging.offset
        )
        asked, paging = paging.number, Paging(min(answer.total, _MOST_LISTED), paging.number)
        if paging.number == asked:  # or else that page lay past the list's end
            return Listing(side, answer, paging)
