"""The demo: five synthetic sites train together, and then meet traffic that none of them trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

from fedids.deployment.model_store import Comparison, Figures, ModelStore
from fedids.detection.calibration import calibrate, incidents_per_day
from fedids.detection.incidents import Incident
from fedids.detection.run import detect
from fedids.errors import FedidsError
from fedids.experiments import traffic
from fedids.experiments.config import Config, make_config
from fedids.experiments.run_folder import CONFIG_FILE
from fedids.experiments.simulate import Progress, Run, Step
from fedids.experiments.traffic_actors import FLOWS_AN_HOUR
from fedids.intelligence.campaigns import Campaign
from fedids.intelligence.embedded import exchange_in_process
from fedids.intelligence.reporter import Sharing
from fedids.intelligence.watchlist import Watchlist
from fedids.storage import write_file
from fedids.trust.audit import verify

_ROUNDS = 30
_TRAINING_FLOWS, _TEST_FLOWS = 8000, 3000


@dataclass(frozen=True)
class Live:
    """Each site's incidents before the sites compared sightings, the campaigns, and its incidents after."""

    incidents: Mapping[str, list[Incident]]
    campaigns: list[Campaign]
    later: Mapping[str, list[Incident]]


def unused_folder() -> Path:
    """An earlier demo is never overwritten: it may hold someone's verdicts."""
    names = (Path("demo-run" if number == 1 else f"demo-run-{number}") for number in count(1))
    return next(path for path in names if not path.exists())


def prepare(out: Path, seed: int) -> Config:
    """Writes the labelled traffic and the settings of a run, which the caller then resumes."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedidsError(f"{out} already exists. Choose another --out, or give none.")
    logs = traffic.write_labelled_logs(out / "traffic" / "training", _TRAINING_FLOWS, seed=seed)
    next_day = traffic.START + timedelta(days=1)
    tests = traffic.write_labelled_logs(out / "traffic" / "test", _TEST_FLOWS, seed=seed, start=next_day)
    settings = {"data.site": logs, "data.test": list(tests.values()), "training.rounds": _ROUNDS}
    config = make_config(None, {**settings, "seed": seed, "synthetic": True})
    write_file(out / CONFIG_FILE, config.to_toml().encode())
    return config


def go_live(run: Run, seed: int, progress: Progress) -> Live:
    # Sightings count only while they are recent, so the three hours of traffic end about now.
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=3)
    logs = traffic.write_live_logs(run.folder / "traffic" / "live", FLOWS_AN_HOUR, seed=seed, start=start)
    states = {site: run.folder / "sites" / site / "state" for site in logs}
    progress(Step("Verifying the ledger"))
    closing_block = verify(run.folder).model_block
    assert closing_block is not None

    models, incidents = {}, {}
    for done, site in enumerate(logs):
        progress(Step("Detecting", done, len(logs)))
        models[site] = _install(run, site, logs[site].quiet, closing_block)
        incidents[site] = detect(models[site], logs[site].attacked, state=states[site]).incidents

    progress(Step("Comparing sightings"))
    campaigns = exchange_in_process(run.folder, states, Sharing(share=True))
    later = {
        site: detect(models[site], logs[site].later, state=state, watchlist=Watchlist(state)).incidents
        for site, state in states.items()
    }
    return Live(incidents, campaigns, later)


def _install(run: Run, site: str, quiet: Path, closing_block: int) -> Path:
    """Makes the shared model active, and leaves the site's own as a candidate to promote in the console."""
    store = ModelStore(run.folder / "sites" / site)
    own = run.site_models[site]
    shared_figures, own_figures = (
        _figures(run.metrics["models"][kind]["sites"][site], incidents_per_day(model, quiet))
        for kind, model in (("federated", run.model), ("personalised", own))
    )
    # The last round's block has the shared model, and personalising follows the closing one.
    store.add(calibrate(run.model, quiet), closing_block - 1, Comparison(candidate=shared_figures))
    store.promote()
    store.add(calibrate(own, quiet), closing_block, Comparison(candidate=own_figures, active=shared_figures))
    return store.active_path


def _figures(tested: Mapping[str, Any], incidents: float) -> Figures:
    quality = {name: tested[name] for name in ("rows", "f1", "recall", "false_positive_rate")}
    return Figures(**quality, incidents_per_day=incidents)
