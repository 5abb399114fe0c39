"""The page of one address, network or name, whether it is a host or a peer."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.deployment.response import open_responder
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.suppressions import address_of
from fedids.detection.incidents.triage import Triage
from fedids.detection.store import Store

Address = Annotated[str, Query(min_length=1, max_length=300)]
Tenant = Annotated[str, Query(max_length=300)]

router = APIRouter(prefix="/sites/{name}")


@router.get("/host")
def host(view: Viewing, site: AtSite, address: Address, tenant: Tenant = "") -> Response:
    """Without a tenant, the page has every tenant's incidents, and a timeline for each host."""
    address = str(address_of(address) or address)
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="hosts")
    with Store(site.state) as store, open_responder(site.state) as responder:
        here = Filter(host=address, tenant=tenant or None)
        roles = {"source": replace(here, role="source"), "other": replace(here, role="other")}
        found = {role: store.incidents(which, Paging.size) for role, which in roles.items()}
        return view.page(
            "host.html",
            site=site,
            address=address,
            tenant=tenant,
            hosts=ranked_hosts(found["source"]),
            reviews={role: Triage(store).reviews(incidents) for role, incidents in found.items()},
            totals={role: store.count(which) for role, which in roles.items()},
            actions=responder.actions(address=address, limit=5),
        )
