"""A site's models and its detector's health."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response

from fedids.console.party import SiteFolder
from fedids.console.view import AtSite, Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.model_store import ModelStore
from fedids.deployment.status import read_status
from fedids.detection.explanation import DESCRIPTIONS
from fedids.detection.store import Store

# A following detector reports every ten seconds.
_LONGEST_SILENCE = timedelta(minutes=1)

router = APIRouter(prefix="/sites/{name}")


@router.get("/models")
def models(view: Viewing, site: AtSite) -> Response:
    store = _models_of(site)
    return view.page(
        "models.html",
        site=site,
        entries=store.entries(),
        active=store.active(),
        candidate=store.candidate(),
        previous=store.previous(),
        status=read_status(view.party.folder) if view.party.role == "site" else None,
    )


@router.post("/models/promote")
def promote(view: Viewing, site: AtSite, number: Annotated[int, Form()]) -> Response:
    _models_of(site).promote(number)
    return view.redirect("sites", site.name, "models")


@router.post("/models/rollback")
def rollback(view: Viewing, site: AtSite, number: Annotated[int, Form()]) -> Response:
    """`number` is the model that the page showed as active, so a double click goes back one step, not two."""
    store = _models_of(site)
    if (active := store.active()) is None or active.number != number:
        raise FedidsError(f"model {number} is no longer the active one, so nothing was changed. Look again.")
    store.rollback()
    return view.redirect("sites", site.name, "models")


@router.get("/health")
def health(view: Viewing, site: AtSite) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="health")
    with Store(site.state) as store:
        status = store.status()
    stopped = status.updated is None or datetime.now(UTC) - status.updated > _LONGEST_SILENCE
    return view.page("health.html", site=site, status=status, stopped=stopped, descriptions=DESCRIPTIONS)


def _models_of(site: SiteFolder) -> ModelStore:
    if site.folder is None:
        raise HTTPException(
            404, "A detector's state folder holds no models. Open the console on the site's folder"
        )
    return ModelStore(site.folder)
