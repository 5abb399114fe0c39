"""Runs a whole federation on one machine, through the same roles as a deployment."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.features.inputs import features_of
from fedids.federation.coordinator import Result
from fedids.federation.embedded import federate
from fedids.federation.embedded_regions import Tiers, parent_rules
from fedids.federation.history import RoundRecord, read_objections, read_rounds
from fedids.federation.policy import Policy
from fedids.federation.transports.inprocess import Conditions
from fedids.learning.learner import Learner
from fedids.learning.local.devices import worker_count
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.admission import unfit
from fedids.learning.plan.planning import make_plan
from fedids.learning.plan.statistics import signed_log
from fedids.learning.privacy import bounds
from fedids.learning.rounds import start
from fedids.ledger.contracts import investigations
from fedids.ledger.contracts.openings import investigates
from fedids.ledger.store import LEDGER_FILE
from fedids.models.file import load_model, save_model
from fedids.models.model import Model
from fedids.models.scoring import usable_features
from fedids.simulation import run_folder
from fedids.simulation.attackers import choose, corrupt
from fedids.simulation.config import Config
from fedids.simulation.metrics import run_metrics
from fedids.simulation.region_processes import in_processes, process_count
from fedids.simulation.regions import check_regions, closed_training_of, deal_regions, schedules
from fedids.simulation.scenario import Scenario, load_scenario
from fedids.simulation.trained import ClosedTraining, classes_seen, finish, shared_model

_log = logging.getLogger("fedids")


class Stopped(FedidsError):
    """Training ended without a model to use."""


class Worse(Stopped):
    """The sites' judgements withheld the model. The run folder has its figures."""


@dataclass(frozen=True)
class Step:
    """Reports how far a stage of the run has come."""

    stage: str
    done: int = 0
    total: int | None = None
    loss: float | None = None


Progress = Callable[[Step], None]


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Model
    site_models: dict[str, Model]
    metrics: dict[str, Any]


def simulate(
    config: Config,
    out: Path,
    *,
    resume: bool = False,
    progress: Progress = lambda step: None,
    frames: Mapping[str | None, Any] | None = None,
) -> Run:
    """Train, personalise and test, and write everything but the report to the run folder."""
    run_folder.check_folder(out, config, resume)
    if run_folder.has_ended(out):
        return _read_back(out)
    config.schedule.check(config.rules, config.training)
    earlier = _earlier_model(config)
    progress(Step("Reading"))
    scenario = load_scenario(config, frames)
    _check_before_writing(config, scenario, earlier)
    adversarial = config.rules.defender.adversarial_training
    learners = {site: LocalLearner(data, adversarial=adversarial) for site, data in scenario.sites.items()}
    for learner in learners.values():
        learner.last = earlier
    regions = deal_regions(config, scenario)
    attackers = _attackers(config, learners, regions)

    # Sites already fill the cores, and idle BLAS threads would spin on them.
    with run_folder.claimed(out, config, scenario), threadpool_limits(1, "blas"):
        closed = _federate(config, out, {**learners, **attackers}, regions, earlier, progress)
        result = closed.result
        if result.head.candidates:
            closed = replace(closed, objected=read_objections(out / LEDGER_FILE, result.head.training - 1))
        # The profile describes the rows exactly, which epsilon does not cover.
        profile = scenario.profiler.profile if config.training.epsilon is None else None
        notes = {
            "profile": profile,
            "trained_on": classes_seen(closed, learners, earlier) if profile else None,
        }
        shared = shared_model(closed, learners).with_notes(**notes)
        if result.state.round or result.usable:
            save_model(shared, out / run_folder.MODEL_FILE)
        if not result.usable and result.stop not in ("worse", "unjudged"):
            kept = f" The last good model is {out / run_folder.MODEL_FILE}." if result.state.round else ""
            _end(config, out)
            raise Stopped(f"the run stopped: {result.message.rstrip('.')}.{kept}")

        finished = count()

        def tick() -> None:
            progress(Step("Site models and baselines", next(finished), len(learners) + config.baselines))

        tick()
        trained = finish(closed, shared, learners, config.baselines, config.seed, tick)
        site_models = {
            site: choice.model.with_notes(**{**notes, **choice.model.notes})
            for site, choice in trained.choices.items()
        }
        if result.usable:
            for site, model in site_models.items():
                save_model(model, out / "sites" / site / run_folder.MODEL_FILE)

        progress(Step("Testing"))
        metrics = run_metrics(config, scenario, learners, sorted(attackers), closed, trained, earlier)
        metrics["usable"] = result.usable
        write_file(out / run_folder.METRICS_FILE, json.dumps(metrics, indent=1, allow_nan=False).encode())
        _end(config, out)
    if not result.usable:
        raise Worse(f"the run failed: {result.message}. Its figures are in {out / run_folder.METRICS_FILE}.")
    return Run(out, shared, site_models, metrics)


def _earlier_model(config: Config) -> Model | None:
    earlier = load_model(config.start_from) if config.start_from else None
    if earlier and config.training.epsilon is not None:
        raise FedidsError("epsilon would not cover what the earlier model has learned. Leave out --from.")
    if earlier and (earlier.ensemble or config.rules.defender.always_investigates):
        raise FedidsError(
            "an investigation starts from fresh weights, as does the training after one. Leave out --from."
        )
    return earlier


def _attackers(
    config: Config, learners: Mapping[str, LocalLearner], regions: Mapping[str, list[str]]
) -> dict[str, Learner]:
    labelled = {site: learner for site, learner in learners.items() if len(learner.data.training)}
    attack = config.attack
    if config.simulation.attacking_regions:
        chosen = choose(list(regions), config.simulation.attacking_regions, config.seed)
        labelled = {site: labelled[site] for name in chosen for site in regions[name] if site in labelled}
        attack = attack.model_copy(update={"attackers": len(labelled)})
    return corrupt(labelled, attack, config.seed)


def _end(config: Config, out: Path) -> None:
    if not config.simulation.keep_keys:
        run_folder.remove_secrets(out)


def _read_back(out: Path) -> Run:
    path = out / run_folder.METRICS_FILE
    if not path.exists():
        raise Stopped(f"the run in {out} has ended without figures. Run again in a new folder.")
    metrics = json.loads(path.read_bytes())
    if not metrics["usable"]:
        raise Worse(f"the run failed: {metrics['stopped']}. Its figures are in {path}.")
    sites = {
        file.parent.name: load_model(file) for file in sorted(out.glob(f"sites/*/{run_folder.MODEL_FILE}"))
    }
    return Run(out, load_model(out / run_folder.MODEL_FILE), sites, metrics)


def _check_before_writing(config: Config, scenario: Scenario, earlier: Model | None) -> None:
    """Raise whatever error would stop the run, before anything is written."""
    offers = {site: LocalLearner(data).schema(config.training) for site, data in scenario.sites.items()}
    for site, offer in offers.items():
        offers[site] = Policy().limited(config.rules, config.training, offer)
        if offer.rows and not offers[site].rows:
            _log.warning(
                "site %s has %d rows to train on, and only receives the model: secure aggregation needs %d.",
                site,
                offer.rows,
                bounds.FEWEST_ROWS,
            )
    config.rules.check_site_count(sum(offer.rows > 0 for offer in offers.values()))
    if strangers := config.simulation.slow.keys() - offers:
        raise FedidsError(f"simulation.slow names {min(strangers)}, but the sites are {', '.join(offers)}")
    regions = deal_regions(config, scenario)
    if strangers := config.simulation.cut_off.keys() - offers - regions.keys():
        raise FedidsError(f"simulation.cut_off names {min(strangers)}, which is neither a site nor a region")
    plan = make_plan(config.training, offers, config.rules.cohort, earlier)
    if regions:
        check_regions(config, regions, plan)
    rules = parent_rules(config.rules) if regions else config.rules
    if rules.defender.always_investigates and not investigates(
        rules, config.training, len(regions or plan.sites)
    ):
        _log.warning(
            "this training is not investigated: that takes %d %s, and no differential privacy.",
            investigations.fewest_sites(rules),
            "regions" if regions else "sites",
        )
    for site, reason in unfit(config.training, offers, config.rules.cohort).items():
        _log.warning("site %s only receives the model: %s.", site, reason)
    if config.rules.secure:
        for site in plan.sites:
            bounds.check_round(plan, site)
    weights = start(plan, config.seed, earlier).weights
    model = plan.model(weights, signed_log(plan.features))
    for flows in scenario.tests.get(None, []):
        usable_features(model, features_of(flows.table), flows)


def _federate(
    config: Config,
    out: Path,
    learners: Mapping[str, Learner],
    regions: Mapping[str, list[str]],
    earlier: Model | None,
    progress: Progress,
) -> ClosedTraining:
    simulation, rounds = config.simulation, config.training.rounds
    rules = config.rules.model_copy(update={"outside_models": True}) if earlier else config.rules
    conditions = Conditions(simulation.slow, simulation.failure, config.seed, simulation.cut_off)

    def observe(record: RoundRecord) -> None:
        if record.restart:
            _log.warning("round %d: the training begins again, since %s.", record.round, record.restart)
        stage = f"Candidate {record.candidate}, round" if record.candidate else "Round"
        done = record.round - federation.coordinator.chain.run.began
        progress(Step(stage, done if done or record.restart else rounds, rounds, record.loss))

    def with_all_rounds(result: Result) -> Result:
        return replace(result, rounds=read_rounds(out / LEDGER_FILE))

    progress(Step("Round", 0, rounds))
    if not regions:
        hosting: dict[str, Any] = {
            "seed": config.seed,
            "keepers": simulation.keepers,
            "workers": worker_count(),
        }
        with federate(learners, out, rules, conditions=conditions, **hosting) as federation:
            result = with_all_rounds(federation.run(config.training, config.schedule, earlier, observe))
        return ClosedTraining(result, result.plan, dict.fromkeys(learners, (result.plan, result.state)))
    above, below = schedules(config.schedule)
    tiers = Tiers(out, rules, below, config.seed, simulation.keepers, conditions)
    dealt = {name: {site: learners[site] for site in sites} for name, sites in regions.items()}
    processes = process_count(config, len(learners))
    with (
        in_processes(tiers, dealt, processes)
        if processes > 1
        else tiers.in_threads(dealt, worker_count()) as both
    ):
        federation = both.parent
        result = with_all_rounds(federation.run(config.training, above, earlier, observe))
        return closed_training_of(result, out, regions, both.snapshots())
