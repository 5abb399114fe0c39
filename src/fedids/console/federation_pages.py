"""The federation at a glance: the latest campaigns and training, each site's standing, and privacy spent."""

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from fedids.console.overview import read_overview, reasons_in
from fedids.console.paging import Paging
from fedids.console.party import SiteFolder
from fedids.console.view import Viewing
from fedids.deployment.status import read_status
from fedids.detection.store import Filter, Store
from fedids.intelligence.campaigns import read_campaigns
from fedids.reports import rounds

router = APIRouter()


@router.get("/federation")
def federation(view: Viewing, page: int = 1) -> Response:
    party = view.party
    overview = read_overview(party.ledger)
    records = overview.rounds if overview else []
    history = [dict(record) | {"accepted": len(record.accepted)} for record in records]
    # A round measures the model that it starts from, which is the round before's result.
    measured = [entry | {"round": entry["round"] - 1} for entry in history]
    return view.page(
        "federation.html",
        overview=overview,
        status=None if party.role == "run" else read_status(party.folder),
        paging=Paging(len(overview.sites) if overview else 0, page),
        left_out=reasons_in(records[-1]) if records else {},
        campaigns=read_campaigns(party.folder) if party.sees_campaigns else [],
        waiting={name: _open_incidents(site) for name, site in party.sites.items()},
        charts=[*rounds.convergence(measured), *rounds.safety(history)],
    )


@router.get("/report")
def report(view: Viewing) -> Response:
    if path := view.party.report:
        return FileResponse(path, media_type="text/html")
    raise HTTPException(404, "There is no report here. `fedids simulate` writes one when its run ends")


def _open_incidents(site: SiteFolder) -> dict[str, int]:
    """By severity."""
    if not site.has_detected:
        return {}
    with Store(site.state) as store:
        return store.counts("severity", Filter(verdict="open"))
