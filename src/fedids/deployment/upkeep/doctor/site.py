"""Checks of what only a site has: logs, labels, a privacy budget and models."""

from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.core.settings import read_settings
from fedids.deployment.folders import settings_file
from fedids.deployment.joining.by_files import check_keepers
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.models.provenance import check_origin
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.participation import read_closing, why_barred
from fedids.deployment.settings import DataSettings, SiteSettings
from fedids.deployment.upkeep.doctor import logs, routers
from fedids.deployment.upkeep.doctor.results import Remarks
from fedids.detection.ingest.addresses import Home
from fedids.detection.store.schema import STATE_FOLDER
from fedids.features.inventory import Inventory
from fedids.federation.site_state import last_plan, privacy_spent
from fedids.labelling.labels import refuse_under_privacy
from fedids.ledger.charter import DEFAULT_DEFENCE, SCREENING_DEFENCE, VERSION, Charter
from fedids.listening.ports import is_url

_SPENT = 0.99


def _read(folder: Path) -> SiteSettings:
    return read_settings(settings_file(folder, "site"), SiteSettings)


def check_data(folder: Path) -> Remarks:
    # These need packages that another check may have found missing.
    from fedids.deployment.running.site_rows import latest, reading
    from fedids.detection.peers.networks import NetworkOwners
    from fedids.detection.settings import settings_from

    settings = _read(folder)
    data, options, samples = settings.data, reading(folder, settings.data), []
    Home(data.home)
    if file := settings.detector.settings:
        lists = settings_from(folder / Path(file).expanduser()).lists
        lists.knowledge()
        NetworkOwners(lists.databases)
    for pattern in dict.fromkeys((*data.paths, *settings.models.recent)):
        try:
            paths = latest(folder, [pattern], data.days)
            found = logs.sample(
                latest(folder, data.paths, data.days) if data.alert_labels else paths, options
            )
        except FedidsError as error:
            yield "problem", str(error)
            continue
        samples += [found] if pattern in data.paths else []
        yield from logs.check_sample(pattern, found)
    followed = [folder / Path(path).expanduser() for path in settings.detector.paths if not is_url(path)]
    if settings.detector.enabled and not settings.detector.options:  # which may say how to read them
        yield from logs.check_logs(followed, options)
    if samples:
        yield from _labels(data, samples)


def check_routers(folder: Path) -> Remarks:
    detector = _read(folder).detector
    if detector.enabled:
        yield from routers.check_ports(detector.paths, detector.exporters, folder / STATE_FOLDER)


def _labels(data: DataSettings, samples: list[Inventory]) -> Remarks:
    families = sorted({family for found in samples for family in found.labels})
    placed = any(logs.PLACED.issubset(found.common_columns) for found in samples)
    if unknown := sorted({label for found in samples for label in found.unknown_labels}):
        yield "note", f"labels that nothing recognises count as attacks: {', '.join(unknown[:8])}."
    if families:
        yield "ok", f"its first flows have the labels {', '.join(families)}"
    elif data.self_labels and placed:
        yield "ok", "it labels its flows by its own findings"
    elif data.self_labels:
        yield (
            "problem",
            "its logs have no labels, nor the times and addresses that self_labels needs. Set label_column.",
        )
    else:
        yield (
            "note",
            "its first flows have no labels, and a site without any only receives the model. To train too, "
            "set self_labels or label_file.",
        )


def check_privacy(folder: Path) -> Remarks:
    settings, charter, spent = _read(folder), genesis_of(folder).charter, privacy_spent(folder)
    check_keepers(folder, settings, charter)
    # Keepers may have approved other settings since, which a site learns only when it is invited.
    plan, data, budget = last_plan(folder), settings.data, settings.privacy.epsilon
    training = plan.training if plan else charter.terms and charter.terms.training
    if training:
        try:
            settings.privacy.policy().check(charter, training)
        except Refused as error:
            raise FedidsError(
                f"it would refuse a training on the federation's last known settings: {error}. Change "
                f"[privacy] in {folder / 'site.toml'}, or ask the coordinator's operator for others."
            ) from None
    yield from _consent(folder, settings, charter)
    if budget or (training and training.epsilon):
        refuse_under_privacy(data.self_labels, data.alert_labels, data.most_rows)
    if budget and (spent or 0) >= _SPENT * budget:
        yield "note", f"it has spent its epsilon of {budget:g}, and trains again only once that is raised."
    else:
        yield (
            "ok",
            f"epsilon {spent or 0:.2f} of {budget:g} is spent"
            if budget
            else "it accepts training without epsilon",
        )


def _consent(folder: Path, settings: SiteSettings, charter: Charter) -> Remarks:
    """Check that the site accepts the defence that an upgrade brings.

    A site holds no ledger, so it knows of an upgrade only from the last model that it was sent.
    """
    closing = read_closing(folder)
    may_move = charter.version < VERSION and charter.rules.defence == SCREENING_DEFENCE
    if closing and closing.version == VERSION:
        try:
            settings.privacy.policy().check_consent(charter, closing, investigation=False)
        except Refused as error:
            yield "problem", f"it sits every training out, since {error}."
    elif may_move and settings.privacy.accepted_defence != DEFAULT_DEFENCE:
        yield (
            "note",
            f"if the upgrade moves the federation to the defence {DEFAULT_DEFENCE}, this site trains "
            f'only with accepted_defence = "{DEFAULT_DEFENCE}" under [privacy].',
        )


def check_model(folder: Path) -> Remarks:
    store = ModelStore(folder)
    active, candidate = store.active(), store.candidate()
    for entry in filter(None, (active, candidate)):
        store.check_file(entry)
        check_origin(folder, entry)
        yield from (("note", f"model {entry.number}: {caveat}") for caveat in entry.comparison.caveats)
    if barred := why_barred(folder, _read(folder).name):
        yield "problem", barred
    if candidate:
        yield "note", f"model {candidate.number} has arrived. To use it, run: fedids model promote {folder}"
    else:
        yield "ok", f"model {active.number} is active" if active else "no model has arrived yet"
