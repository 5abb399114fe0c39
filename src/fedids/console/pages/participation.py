"""What a site knows of its own place in the federation."""

from fastapi import APIRouter, HTTPException, Response

from fedids.console.checked_ledger import checked_ledger
from fedids.console.view import RequestView, Viewing
from fedids.core.settings import read_settings
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.participation import read_closing, read_standing, why_barred
from fedids.deployment.running.status import read_status
from fedids.deployment.settings import SiteSettings
from fedids.federation.site_state import privacy_spent

router = APIRouter(prefix="/sites/{name}")


@router.get("/standing")
def standing(view: Viewing, name: str) -> Response:
    party = view.party
    if party.role == "run":
        return _in_run(view, name)
    if party.role != "site" or name not in party.sites:
        raise HTTPException(404, f"This folder is not that of a federation's site named {name}")
    store, status = ModelStore(party.folder), read_status(party.folder)
    return view.page(
        "standing.html",
        site=party.sites[name],
        status=status,
        latest=next(reversed(store.entries()), None),
        own=read_standing(party.folder),
        head=read_closing(party.folder),
        barred=why_barred(party.folder, status.name),
        spent=privacy_spent(party.folder),
        budget=read_settings(party.folder / "site.toml", SiteSettings).privacy.epsilon,
    )


def _in_run(view: RequestView, name: str) -> Response:
    """Show a simulated site's standing. Every member has this page, whether or not it has run a detector."""
    ledger, site = checked_ledger(view.party), view.party.sites.get(name)
    tiers = (ledger.overview, *ledger.overview.regions.values())
    own, tier = next(((one, tier) for tier in tiers for one in tier.sites if one.name == name), (None, None))
    if not (own or site or ledger.overview.damage) and ledger.is_current:
        raise HTTPException(404, f"This run has no site named {name}")
    return view.page("standing_in_run.html", site=site, name=name, own=own, tier=tier, ledger=ledger)
