"""The training under way, or the last one: progress, each site's standing, and privacy spent."""

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from fedids.console.overview import read_overview, reasons_in
from fedids.console.paging import Paging
from fedids.console.view import Viewing
from fedids.deployment.status import read_status
from fedids.reports import rounds

router = APIRouter()


@router.get("/federation")
def federation(view: Viewing, page: int = 1) -> Response:
    party = view.party
    overview = read_overview(party.ledger)
    records = overview.rounds if overview else []
    history = [dict(record) for record in records]
    # A round measures the model that it starts from, which is the round before's result.
    measured = [entry | {"round": entry["round"] - 1} for entry in history]
    return view.page(
        "federation.html",
        overview=overview,
        status=None if party.role == "run" else read_status(party.folder),
        paging=Paging(len(overview.sites) if overview else 0, page),
        left_out=reasons_in(records[-1]) if records else {},
        charts=[
            *rounds.convergence(measured),
            rounds.trust(history),
            rounds.curve(history, "epsilon", "Epsilon spent"),
        ],
    )


@router.get("/report")
def report(view: Viewing) -> Response:
    if path := view.party.report:
        return FileResponse(path, media_type="text/html")
    raise HTTPException(404, "There is no report here. `fedids simulate` writes one when its run ends")
