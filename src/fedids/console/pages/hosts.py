"""The ranked list of hosts that a site's console opens with, and its search box."""

from contextlib import suppress
from urllib.parse import urlencode

from fastapi import APIRouter, Response

from fedids.console.pages.addresses import Address
from fedids.console.paging import Paging
from fedids.console.view import AtSite, Viewing
from fedids.core.addresses import end_in, parse_address
from fedids.core.errors import FedidsError
from fedids.deployment.response import open_responder
from fedids.detection.health.condition import DetectorState
from fedids.detection.incidents.cases import Case, find
from fedids.detection.incidents.hosts import Ranking
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store

_SHARED = Filter(verdict="open", role="other")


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
            shared=Triage(store).reviews(store.incidents(_SHARED, 6)),
            proposed=responder.counts()["proposed"],
            detector=DetectorState.of(store),
        )


@router.get("/search")
def search(view: Viewing, site: AtSite, text: Address) -> Response:
    """Send an address to its page, an id to its incident or case, and anything else to a list
    of incidents.
    """
    if parse_address(end := end_in(text)):
        return view.redirect("sites", site.name, "host", query=urlencode({"address": end}))
    with suppress(FedidsError), Store(site.state) as store:
        found = find(store, text)
        return view.redirect(
            "sites", site.name, "cases" if isinstance(found, Case) else "incidents", found.id
        )
    return view.redirect("sites", site.name, "incidents", query=urlencode({"verdict": "all", "host": text}))
