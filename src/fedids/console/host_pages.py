"""The ranked list of hosts that a site's console opens with, and one host's page."""

from dataclasses import replace
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response

from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.deployment.response import open_responder
from fedids.detection.incidents.hosts import Ranking, ranked_hosts
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.suppressions import address_of
from fedids.detection.incidents.triage import Triage
from fedids.detection.store import Store

_SHARED = Filter(verdict="open", role="other")

Address = Annotated[str, Query(min_length=1, max_length=300)]
Tenant = Annotated[str, Query(max_length=300)]

router = APIRouter(prefix="/sites/{name}")


class _HostPaging(Paging):
    size = 20


@router.get("/hosts")
def hosts(view: Viewing, site: AtSite, page: int = 1) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="hosts")
    with Store(site.state) as store, open_responder(site.state) as responder:
        ranking = Ranking(store)
        counts = ranking.counts()
        paging = _HostPaging(sum(counts.values()), page)
        return view.page(
            "hosts.html",
            site=site,
            counts=counts,
            paging=paging,
            hosts=ranking.hosts(paging.size, paging.offset),
            shared=Triage(store).cases(store.incidents(_SHARED, 6)),
            proposed=responder.counts()["proposed"],
            detector=site.detector(store),
        )


@router.get("/search")
def search(view: Viewing, site: AtSite, text: Address) -> Response:
    if address_of(text.strip()):
        return view.redirect("sites", site.name, "host", query=urlencode({"address": text.strip()}))
    return view.redirect("sites", site.name, "incidents", query=urlencode({"verdict": "all", "host": text}))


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
            cases={role: Triage(store).cases(incidents) for role, incidents in found.items()},
            totals={role: store.count(which) for role, which in roles.items()},
            actions=responder.actions(address=address, limit=5),
        )
