"""A site's models, and its detector's health."""

import threading
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response

from fedids.console.party import SiteFolder
from fedids.console.view import Administering, AtSite, RequestView, Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.model_store import ModelStore
from fedids.deployment.status import read_status
from fedids.detection.model.explanation import DESCRIPTIONS
from fedids.detection.store import Store

_ACTIVATING = threading.Lock()

router = APIRouter(prefix="/sites/{name}")


@router.get("/models")
def models(view: Viewing, site: AtSite) -> Response:
    store = _models_of(site)
    return view.page(
        "models.html",
        site=site,
        model_file=store.active_path,
        entries=store.entries(),
        active=store.active(),
        candidate=store.candidate(),
        previous=store.previous(),
        promotions=store.history(),
        status=read_status(view.party.folder) if view.party.role == "site" else None,
    )


@router.post("/models/promote")
def promote(view: Administering, site: AtSite, number: Annotated[int, Form()]) -> Response:
    return _activate(view, site, number, lambda store: store.promote(number, view.user.name))


@router.post("/models/rollback")
def rollback(view: Administering, site: AtSite, number: Annotated[int, Form()]) -> Response:
    """`number` is the model that the page offered to go back to, so two clicks go back one step."""

    def go_back(store: ModelStore) -> None:
        if (previous := store.previous()) is None or previous.number != number:
            raise FedidsError(f"model {number} is not the one before the active one, so nothing was changed")
        store.rollback(view.user.name)

    return _activate(view, site, number, go_back)


@router.get("/health")
def health(view: Viewing, site: AtSite) -> Response:
    if not site.has_detected:
        return view.page("no_detector.html", site=site, section="health")
    with Store(site.state) as store:
        return view.page("health.html", site=site, detector=site.detector(store), descriptions=DESCRIPTIONS)


def _activate(
    view: RequestView, site: SiteFolder, number: int, change: Callable[[ModelStore], object]
) -> Response:
    store = _models_of(site)
    with _ACTIVATING:
        if (active := store.active()) is None or active.number != number:
            change(store)
    return view.redirect("sites", site.name, "models", say=f"Model {number} is now the active one.")


def _models_of(site: SiteFolder) -> ModelStore:
    if site.folder is None:
        raise HTTPException(
            404, "A detector's state folder holds no models. Open the console on the site's folder"
        )
    return ModelStore(site.folder)
