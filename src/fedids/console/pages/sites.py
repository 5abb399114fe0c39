"""A site's models, and its detector's health."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Response

from fedids.console.checked_ledger import CheckedLedger, checked_ledger
from fedids.console.party import Party, SiteFolder
from fedids.console.view import Administering, AtSite, RequestView, Viewing
from fedids.core.errors import FedidsError
from fedids.deployment.models.provenance import check_origin, promote_checked
from fedids.deployment.models.store import Entry, ModelStore
from fedids.deployment.running.participation import why_barred
from fedids.deployment.running.status import read_status
from fedids.detection.health.condition import DetectorState
from fedids.detection.model.explanation import DESCRIPTIONS
from fedids.detection.store.database import Store
from fedids.ledger.entries import Head
from fedids.ledger.store import open_to_read

_ACTIVATING = threading.Lock()

router = APIRouter(prefix="/sites/{name}")


@dataclass(frozen=True)
class Origin:
    """The hash that the ledger has for the shared weights behind a model, or why that cannot be told."""

    shared_hash: str | None = None
    fault: str | None = None


@router.get("/models")
def models(view: Viewing, site: AtSite) -> Response:
    store, party = _models_of(site), view.party
    active, candidate, detector = store.active(), store.candidate(), None
    status = read_status(party.folder) if party.role == "site" else None
    try:
        barred = why_barred(party.folder, status.name) if status else None
    except FedidsError as error:  # a damaged proof must not stand in the way of a rollback
        barred = str(error)
    if site.has_detected:
        with Store(site.state) as state:
            detector = DetectorState.of(state)
    ledger = checked_ledger(party) if party.role == "run" else None
    shown = [entry for entry in (active, candidate) if entry]
    return view.page(
        "models.html",
        site=site,
        model_file=store.active_path,
        entries=store.entries(),
        active=active,
        candidate=candidate,
        previous=store.previous(),
        promotions=store.history(),
        status=status,
        barred=barred,
        detector=detector,
        ledger=ledger,
        origins={entry.number: _origin_of(entry, store, party, ledger) for entry in shown},
    )


def _origin_of(entry: Entry, store: ModelStore, party: Party, ledger: CheckedLedger | None) -> Origin:
    try:
        store.check_file(entry)
        if ledger is None:
            return Origin(check_origin(party.folder, entry))
        if not ledger.is_current or ledger.overview.damage:  # the page says so
            return Origin()
        with open_to_read(party.ledger) as blocks:
            return Origin(Head.from_bytes(blocks.agreed_block(entry.block).head).model)
    except (FedidsError, OSError) as error:
        return Origin(fault=str(error))


@router.post("/models/promote")
def promote(view: Administering, site: AtSite, number: Annotated[int, Form()]) -> Response:
    return _activate(view, site, number, lambda store: promote_checked(store.folder, number, view.user.name))


@router.post("/models/rollback")
def rollback(view: Administering, site: AtSite, number: Annotated[int, Form()]) -> Response:
    """Go back to model `number`. The page names that model, so two clicks go back only one step."""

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
        return view.page(
            "health.html", site=site, detector=DetectorState.of(store), descriptions=DESCRIPTIONS
        )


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
