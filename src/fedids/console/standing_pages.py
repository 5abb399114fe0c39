"""What a site knows of its own place in the federation."""

from fastapi import APIRouter, HTTPException, Response

from fedids.console.view import AtSite, Viewing
from fedids.core.settings import read_settings
from fedids.deployment.model_store import ModelStore
from fedids.deployment.settings import SiteSettings
from fedids.deployment.standing import read_closing, read_standing
from fedids.deployment.status import read_status
from fedids.federation.site_state import privacy_spent
from fedids.reports.overview import read_overview

router = APIRouter(prefix="/sites/{name}")


@router.get("/standing")
def standing(view: Viewing, site: AtSite) -> Response:
    party = view.party
    if party.role == "run":
        overview = read_overview(party.ledger)
        own = next((one for one in overview.sites if one.name == site.name), None)
        return view.page("standing_in_run.html", site=site, own=own, overview=overview)
    if party.role != "site":
        raise HTTPException(404, "This folder is in no federation. Open the console on a site's folder")
    store, status = ModelStore(party.folder), read_status(party.folder)
    latest = next(reversed(store.entries()), None)
    head = read_closing(party.folder)
    return view.page(
        "standing.html",
        site=site,
        status=status,
        latest=latest,
        own=read_standing(party.folder),
        barred=head and status.name in head.barred,
        suspected=head and status.name in head.review.barred,
        spent=privacy_spent(party.folder),
        budget=read_settings(party.folder / "site.toml", SiteSettings).privacy.epsilon,
    )
