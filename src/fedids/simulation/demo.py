"""The demo: five synthetic sites detect alone, then train together, and read the same traffic again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.detection.incidents.incident import Incident
from fedids.detection.model.calibration import calibrate, incidents_per_day
from fedids.detection.run import Summary, detect
from fedids.intelligence.exchange.campaigns import Campaign
from fedids.intelligence.exchange.embedded import exchange_in_process
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.watchlist import Watchlist
from fedids.ledger.audit import verify
from fedids.simulation.config import Config, make_config
from fedids.simulation.run_folder import CONFIG_FILE
from fedids.simulation.simulate import Progress, Run, Step
from fedids.simulation.synthetic import traffic

_ROUNDS = 30
_TRAINING_FLOWS, _TEST_FLOWS = 8000, 3000
_QUIET_HOURS = 8


@dataclass(frozen=True)
class Live:
    """What the demo's live traffic showed, by site.

    `planted` has the attacks that were put into the traffic. `alone` is the result of detecting with no
    model. `before` and `after` are the results with the shared model, before and after sites compared their
    sightings.
    """

    planted: Mapping[str, Sequence[traffic.Episode]]
    alone: Mapping[str, Summary]
    before: Mapping[str, Summary]
    campaigns: list[Campaign]
    after: Mapping[str, Summary]

    @property
    def false_alarms(self) -> list[Incident]:
        """The incidents of medium severity or above that involve no attacker's address."""
        attackers = {attack.address for attacks in self.planted.values() for attack in attacks}
        raised = {one.id: one for run in self._runs for one in run.incidents if one.severity != "low"}
        return [one for one in raised.values() if attackers.isdisjoint((one.host, *one.peers))]

    @property
    def flows(self) -> int:
        return sum(run.counts.rows for run in self._runs)

    @property
    def _runs(self) -> list[Summary]:
        return [*self.before.values(), *self.after.values()]


def incident_of(attack: traffic.Episode, planted: Sequence[traffic.Episode], run: Summary) -> Incident | None:
    """Return the largest incident about an attack's address that is not of another of its attacks, nor
    background scanning.
    """
    others = {one.family for one in planted if one.address == attack.address and one != attack}
    found = [one for one in run.incidents if one.role != "many" and attack.address in (one.host, *one.peers)]
    return max((one for one in found if one.family not in others), key=lambda one: one.count, default=None)


def unused_folder() -> Path:
    """Return a new folder's name.

    An earlier demo is never overwritten, since it may hold someone's verdicts.
    """
    names = (Path("demo-run" if number == 1 else f"demo-run-{number}") for number in count(1))
    return next(path for path in names if not path.exists())


def prepare(out: Path, seed: int) -> Config:
    """Write the labelled traffic and the settings of a run, which the caller then resumes."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedidsError(f"{out} already exists. Choose another --out, or give none.")
    logs = traffic.write_labelled_logs(out / "traffic" / "training", _TRAINING_FLOWS, seed=seed)
    next_day = traffic.START + timedelta(days=1)
    tests = traffic.write_labelled_logs(out / "traffic" / "test", _TEST_FLOWS, seed=seed, start=next_day)
    settings = {"data.site": logs, "data.test": list(tests.values()), "training.rounds": _ROUNDS}
    config = make_config(None, {**settings, "seed": seed, "synthetic": True, "keep_keys": True})
    write_file(out / CONFIG_FILE, config.to_toml().encode())
    return config


def write_live_logs(out: Path, seed: int) -> dict[str, traffic.LiveLogs]:
    # Sightings count only while they are recent, so the traffic ends about now.
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=_QUIET_HOURS + 2)
    return traffic.write_live_logs(out / "traffic" / "live", seed=seed, start=start, calm=_QUIET_HOURS)


def detect_alone(logs: Mapping[str, traffic.LiveLogs]) -> dict[str, Summary]:
    return {site: detect(None, [own.quiet, own.attacked]) for site, own in logs.items()}


def go_live(
    run: Run, logs: Mapping[str, traffic.LiveLogs], alone: Mapping[str, Summary], progress: Progress
) -> Live:
    states = {site: run.folder / "sites" / site / "state" for site in logs}
    progress(Step("Verifying the ledger"))
    closing_block = verify(run.folder).model_block
    assert closing_block is not None

    def watch(site: str, log: Path) -> Summary:
        home, state = states[site].parent, states[site]
        model = ModelStore(home).active_path
        return detect(model, log, state=state, to=home / "alerts.jsonl", watchlist=Watchlist(state))

    before = {}
    for done, site in enumerate(logs, 1):
        _install(run, site, logs[site].quiet, closing_block)
        before[site] = watch(site, logs[site].attacked)
        progress(Step("Calibrating and detecting", done, len(logs)))

    progress(Step("Comparing sightings"))
    campaigns = exchange_in_process(run.folder, states, Sharing(share=True))
    after = {site: watch(site, logs[site].later) for site in logs}
    return Live({site: logs[site].planted for site in logs}, alone, before, campaigns, after)


def _install(run: Run, site: str, quiet: Path, closing_block: int) -> None:
    """Make the shared model active, and leave the site's own as a candidate to promote in the console."""
    store = ModelStore(run.folder / "sites" / site)
    own, models = run.site_models[site], run.metrics["models"]
    shared_figures = _figures(models["federated"]["sites"][site], incidents_per_day(run.model, quiet))
    # The last round's block has the shared model, and personalising follows the closing one.
    store.add(calibrate(run.model, quiet), closing_block - 1, Comparison(candidate=shared_figures))
    store.promote()
    if run.metrics["sites"][site]["kept"] != "shared":
        figures = _figures(models["personalised"]["sites"][site], incidents_per_day(own, quiet))
        store.add(calibrate(own, quiet), closing_block, Comparison(candidate=figures, active=shared_figures))


def _figures(tested: Mapping[str, Any], incidents: float) -> Figures:
    quality = {name: tested[name] for name in ("rows", "f1", "recall", "false_positive_rate")}
    return Figures(**quality, incidents_per_day=incidents)
