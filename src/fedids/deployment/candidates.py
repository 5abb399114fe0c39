"""What a site does with a verified model: personalise, compare, calibrate, store, and perhaps promote."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.deployment.folders import STATE_FOLDER
from fedids.deployment.model_store import Comparison, Figures, ModelStore
from fedids.deployment.settings import SiteSettings
from fedids.deployment.site_rows import dismissed_incidents, latest, reading
from fedids.detection.model.calibration import calibrate, incidents_per_day
from fedids.detection.model.gain import gain_of, latest_flows
from fedids.features.context import HostContext
from fedids.federation.shared_model import shared_model
from fedids.federation.site import Delivery
from fedids.federation.site_model import site_model
from fedids.flows import Flows, Tally
from fedids.learning.local import LocalLearner
from fedids.learning.site_data import SiteData
from fedids.models.evaluation import outcomes_of
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.models.scoring import Scorer, reading_options

_log = logging.getLogger("fedids")


class _ContextKept(HostContext):
    """For rows that have their host context already, from traffic that is no longer around them."""

    def extend(self, table: pl.DataFrame) -> pl.DataFrame:
        return table


def receive(folder: Path, settings: SiteSettings, learner: LocalLearner, delivery: Delivery) -> None:
    store, block = ModelStore(folder), delivery.head.number
    origin = {"training": delivery.head.training, "block": block, "shared_model": delivery.head.model}
    entries = store.entries()
    if (
        entries
        and load_model(store.path(entries[-1].number)).notes["ledger"]["training"] == origin["training"]
    ):
        entry = entries[-1]  # the site stopped before it could confirm this one
    else:
        model = _own_model(learner, delivery).with_notes(ledger=origin)
        active = load_model(store.active_path) if store.active() else None
        comparison = Comparison(
            candidate=_measure(model, folder, settings, learner.data),
            active=_measure(active, folder, settings, learner.data) if active else None,
            gain=_gain(model, active, folder, settings),
        )
        if budget := settings.models.incidents_per_day:
            model = calibrate(model, _recent(folder, settings), budget, reading(folder, settings.data))
        write_file(store.path(len(entries) + 1).with_suffix(".proof.json"), delivery.proof.to_bytes())
        entry = store.add(model, block, comparison)
    rule = settings.models.promote
    if entry.standing != "active" and (
        rule == "always" or (rule == "if-no-worse" and entry.comparison.no_worse)
    ):
        entry = store.promote(entry.number)
    _log.info(
        "model %d has arrived, and is %s",
        entry.number,
        "active" if store.candidate() is None else "the candidate",
    )


def _own_model(learner: LocalLearner, delivery: Delivery) -> Model:
    if learner.data.name in delivery.plan.sites:
        choice = site_model(learner, delivery.plan, delivery.state, delivery.head, delivery.judgement)
        _log.info("keeping the %s model. %s", choice.kept, choice.reason)
        return choice.model
    return shared_model(delivery.plan, delivery.state, delivery.head)


def _recent(folder: Path, settings: SiteSettings) -> list[Path]:
    return latest(folder, settings.models.recent or settings.data.paths, settings.models.recent_days)


def _gain(model: Model, active: Model | None, folder: Path, settings: SiteSettings) -> dict[str, Any] | None:
    try:
        flows = latest_flows(
            _recent(folder, settings), reading_options(model, reading(folder, settings.data))
        )
        clean = [one.host for one in dismissed_incidents(folder / STATE_FOLDER) if one.host] or None
        return asdict(gain_of(model, flows, settings.data.home, clean, active)) if flows else None
    except FedidsError as error:
        _log.warning("what the model gains is not known: %s", error)
        return None


def _measure(model: Model, folder: Path, settings: SiteSettings, data: SiteData) -> Figures:
    # Calibration would bring any two models to the same count.
    bare = replace(model, notes={key: note for key, note in model.notes.items() if key != "calibration"})
    figures = Figures()
    try:
        figures = _quality(bare, data)
        count = incidents_per_day(bare, _recent(folder, settings), reading(folder, settings.data))
    except FedidsError as error:
        _log.warning("the comparison of models is incomplete: %s", error)
        return figures
    return figures.model_copy(update={"incidents_per_day": count})


def _quality(model: Model, data: SiteData) -> Figures:
    if not len(data.validation):
        return Figures()
    held = np.zeros(data.table.height, bool)
    held[data.validation] = True
    table = data.table.with_columns(label=pl.when(pl.Series(held)).then("label"))
    rows = Flows(
        table if model.architecture.reads_sequences else table.filter(held), "site's", data.name, Tally()
    )
    outcomes = outcomes_of(model, Scorer(model, _ContextKept()).score(rows))
    metrics, (benign, attacks) = outcomes.metrics(), outcomes.by_score.sum(axis=1)
    return Figures(
        rows=outcomes.rows,
        f1=metrics["f1"] if attacks else None,
        recall=metrics["recall"] if attacks else None,
        false_positive_rate=metrics["false_positive_rate"] if benign else None,
    )
