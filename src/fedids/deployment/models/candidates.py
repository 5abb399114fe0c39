"""What a site does with a verified model: personalise, calibrate, try in shadow, store and promote."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.core.text import printable
from fedids.deployment.models.store import Comparison, Figures, ModelStore, NewHost, Shadow
from fedids.deployment.running.site_rows import dismissed_incidents, latest, reading
from fedids.deployment.settings import SiteSettings
from fedids.detection.incidents.descriptions import described
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.severity import without_model
from fedids.detection.model.calibration import calibrate, incidents_per_day
from fedids.detection.model.gain import Gain, gain_of
from fedids.detection.model.replay import Replay
from fedids.detection.settings import settings_from
from fedids.detection.store.schema import STATE_FOLDER
from fedids.features.context import HostContext
from fedids.federation.shared_model import shared_model
from fedids.federation.site import Delivery
from fedids.federation.site_model import site_model
from fedids.flows import Flows, ReadCounts
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.models.evaluation import outcomes_of
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.models.scoring import Scorer, UnfitInput

_log = logging.getLogger("fedids")
_LISTED_HOSTS = 100


class _ContextKept(HostContext):
    """Leaves rows' host context as it is, since the traffic that it was computed from is no longer there."""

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
        model, comparison = calibrated_and_compared(model, folder, settings, learner.data)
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
    if entry.comparison.shadow:
        _log.info("%s", printable(entry.comparison.shadow.summary))


def calibrated_and_compared(
    model: Model, folder: Path, settings: SiteSettings, data: SiteData
) -> tuple[Model, Comparison]:
    """Return the model as the site would run it, and how it compares with the active one."""
    store = ModelStore(folder)
    active = load_model(store.active_path) if store.active() else None
    new = _measure(model, folder, settings, data)
    old = _measure(active, folder, settings, data) if active else None
    if budget := settings.models.incidents_per_day:
        model = calibrate(model, _recent(folder, settings), budget, reading(folder, settings.data))
    shadow, gain = _in_shadow(model, active, folder, settings, data)
    return model, Comparison(candidate=new, active=old, gain=asdict(gain) if gain else None, shadow=shadow)


def _own_model(learner: LocalLearner, delivery: Delivery) -> Model:
    if learner.data.name in delivery.plan.sites:
        choice = site_model(learner, delivery.plan, delivery.state, delivery.head, delivery.judgement)
        _log.info("keeping the %s model. %s", choice.kept, choice.reason)
        return choice.model
    return shared_model(delivery.plan, delivery.state, delivery.head)


def _recent(folder: Path, settings: SiteSettings) -> list[Path]:
    return latest(folder, settings.models.recent or settings.data.paths, settings.models.recent_days)


def _in_shadow(
    model: Model, active: Model | None, folder: Path, settings: SiteSettings, data: SiteData
) -> tuple[Shadow, Gain | None]:
    """Run the model over the recent logs, and compare it with the active model or else with none."""
    state, budget, file = folder / STATE_FOLDER, settings.models.new_hosts, settings.detector.settings
    try:
        replay = Replay(
            _recent(folder, settings),
            replace(reading(folder, settings.data), quiet=True, salvage=True),
            settings.data.home,
            settings_from(folder / Path(file).expanduser()) if file else None,
            state,
        )
        incidents = replay.incidents(model)
    except FedidsError as error:
        return Shadow(budget=budget, failure=str(error)), None
    before = None
    with suppress(UnfitInput):  # then the site's detector runs without it, too
        before = replay.incidents(active) if active else None
    labelled = data.labelled_hosts()
    new = _new_hosts(incidents, before, labelled)
    unconfirmed = sum(not one.confirmed for one in new)
    shadow = Shadow(hosts=tuple(new[:_LISTED_HOSTS]), count=len(new), unconfirmed=unconfirmed, budget=budget)
    infected = labelled | {one.host: False for one in dismissed_incidents(state) if one.host}
    return shadow, gain_of(incidents, infected, before) if any(one.host for one in incidents) else None


def _new_hosts(
    incidents: Sequence[Incident], before: Sequence[Incident] | None, attacks: Mapping[str, bool]
) -> list[NewHost]:
    """List the hosts that reach medium severity in `incidents` and did not `before`.

    A host counts as a source, or as the target of many sources.
    """

    def by_host(found: Iterable[Incident]) -> dict[object, Incident]:
        """Return each host's most severe incident."""
        reported = sorted((one for one in found if one.host and one.severity != "low"), key=_severity_order)
        return {(one.host, one.tenant, one.role): one for one in reported}

    known = by_host(filter(None, map(without_model, incidents)) if before is None else before)
    new = sorted((one for key, one in by_host(incidents).items() if key not in known), key=_severity_order)
    return [
        NewHost(
            host=described(f"{one.host}{'' if one.role == 'source' else ', as a target'}", one),
            severity=one.severity,
            reasons=tuple(one.reasons),
            confirmed=any(map(attacks.get, [str(one.host)] if one.role == "source" else one.peers)),
        )
        for one in reversed(new)
    ]


def _severity_order(incident: Incident) -> tuple[int, float, str]:
    return SEVERITIES.index(incident.severity), incident.weight, incident.id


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
    held = np.zeros(data.table.height, bool)
    held[data.validation] = True
    held &= data.given_labels.is_not_null().to_numpy()
    if not held.any():
        return Figures()
    table = data.table.with_columns(label=pl.when(pl.Series(held)).then("label"))
    rows = Flows(
        table if model.architecture.reads_sequences else table.filter(held), "site's", data.name, ReadCounts()
    )
    outcomes = outcomes_of(model, Scorer(model, _ContextKept()).score(rows))
    metrics, (benign, attacks) = outcomes.metrics(), outcomes.by_score.sum(axis=1)
    return Figures(
        rows=outcomes.rows,
        f1=metrics["f1"] if attacks else None,
        recall=metrics["recall"] if attacks else None,
        false_positive_rate=metrics["false_positive_rate"] if benign else None,
    )
