"""The models of a finished federation: the shared one, each site's own, and the baselines."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from fedids.features.inputs import Floats, positions
from fedids.features.scaling import Scaling
from fedids.federation.coordinator import Result
from fedids.federation.shared_model import with_candidates
from fedids.federation.site_model import site_model
from fedids.learning.learner import Judgement
from fedids.learning.local.baselines import budget, train_local, train_pooled
from fedids.learning.local.devices import worker_count
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.personalisation.personalise import Choice, local_model
from fedids.learning.plan.planning import Plan
from fedids.learning.rounds import start
from fedids.learning.state import State
from fedids.models.model import Model, class_names


@dataclass(frozen=True)
class Trained:
    shared: Model
    admitted: dict[str, Model]  # the shared model, with the candidates that each site admits of it
    objections: dict[str, str]
    choices: dict[str, Choice]
    local: dict[str, Model]
    centralised: Model | None
    seconds: dict[str, float]  # spent on each baseline; for the local one, summed over the sites


@dataclass(frozen=True)
class Ending:
    """A closed training. `held` is the plan and state that each site has: in a region, the region's.

    `whole` is a plan that has every site that trained.
    """

    result: Result
    whole: Plan
    held: Mapping[str, tuple[Plan, State]]
    objected: tuple[str, ...] = ()  # the members whose objections led to an investigation


def shared_model(ending: Ending, learners: Mapping[str, LocalLearner]) -> Model:
    """The signed weights, with the holders' mean for whatever sites or regions kept to themselves."""
    result, scaling = ending.result, _scaling(ending.whole, learners)
    plan, state = result.plan, result.state
    weights = state.all_weights * plan.shared if state.candidates else state.weights
    if not plan.shared.all():
        total, holders = np.zeros((2, *weights.shape))
        for site, rows in ending.whole.rows.items():
            learner, held = learners[site], ending.held[site]
            own = (
                np.stack([*learner.candidates(*held).values()])
                if state.candidates
                else learner.weights(*held)
            )
            total += rows * (own - weights).astype(np.float64)
            holders += rows * (own != weights)
        weights = np.where(plan.shared, weights, weights + total / np.maximum(holders, 1)).astype(np.float32)
    if not state.candidates:
        return plan.model(weights, scaling)
    candidates = dict(zip(sorted(state.candidates), weights, strict=True))
    return with_candidates(plan.model(state.weights, scaling), candidates, result.head)


def classes_seen(ending: Ending, learners: Mapping[str, LocalLearner], earlier: Model | None) -> list[str]:
    """The classes that some site had rows of, or the `earlier` model. Only a simulation can tell."""
    plan, seen = ending.whole, set((earlier.trained_on or ()) if earlier else ())
    for data in (learners[site].data for site in plan.rows):
        seen.update(class_names(data.table["label"].gather(data.training).unique(), plan.training.labels))
    return [name for name in plan.classes if name in seen]


def _judgement(ending: Ending, learner: LocalLearner) -> Judgement:
    """What an honest site says. The figures of an attacker's site are those of an honest one in its place."""
    plan, state = ending.held[learner.data.name]
    if learner.data.name in plan.rows and (plan.size_limit or state.candidates):
        return learner.judge(plan, state)
    return Judgement()


def _admitted(shared: Model, ending: Ending, judgements: Mapping[str, Judgement]) -> dict[str, Model]:
    """Sites that admit the same candidates share one model, which is then tested once."""
    numbers = sorted(ending.result.state.candidates)
    candidates = dict(zip(numbers, shared.all_weights, strict=False))
    distinct = {said.refused: said for said in judgements.values()}
    models = {
        key: with_candidates(shared, candidates, ending.result.head, one) for key, one in distinct.items()
    }
    return {site: models[said.refused] for site, said in judgements.items()}


def _scaling(plan: Plan, learners: Mapping[str, LocalLearner]) -> Scaling:
    if plan.training.scaling == "signed-log":
        return plan.scaling
    shift, spread, holders = np.zeros((3, plan.width))
    for site in plan.sites:
        data = learners[site].data
        inputs, own = positions(data.features_in(plan), plan.features), data.scaling(plan)
        shift[inputs] += own.shift[inputs]
        spread[inputs] += 1 / own.scale[inputs].astype(np.float64)
        holders[inputs] += 1
    return replace(
        plan.scaling, shift=(shift / holders).astype(np.float32), scale=(holders / spread).astype(np.float32)
    )


def finish(
    ending: Ending,
    shared: Model,
    learners: Mapping[str, LocalLearner],
    baselines: bool,
    seed: int,
    done: Callable[[], None],
) -> Trained:
    """Personalise at every site and train the baselines, side by side. Calls `done` after each model."""
    local: dict[str, Model] = {}
    judgements: dict[str, Judgement] = {}
    seconds: dict[str, list[float]] = {"local": [], "centralised": []}

    def at_site(site: str) -> Choice:
        learner, (plan, state) = learners[site], ending.held[site]
        began = time.perf_counter()
        weights = train_local(plan, learner.data) if baselines and site in plan.rows else None
        if weights is not None:
            seconds["local"].append(time.perf_counter() - began)
            local[site] = local_model(learner, plan, weights)
        said = judgements[site] = _judgement(ending, learner)
        if said.objection:
            alone = local_model(
                learner, plan, train_local(plan, learner.data) if weights is None else weights
            )
            choice = Choice(
                learner.last or alone, "local", f"It objected to the shared model: {said.objection}."
            )
        else:
            choice = site_model(learner, plan, state, ending.result.head, said, weights)
        done()
        # A site that did not train has no weights of its own to keep back.
        return choice if site in plan.rows else replace(choice, model=shared)

    def at_centre() -> Floats:
        plan = ending.whole
        pool = [learners[site].data.examples(ending.held[site][0]) for site in plan.sites]
        steps = sum(budget(plan, site) for site in plan.sites)
        began = time.perf_counter()
        weights = train_pooled(plan, pool, start(plan, seed).weights, steps, [seed])
        seconds["centralised"].append(time.perf_counter() - began)
        done()
        return weights

    for site in ending.whole.sites:  # before the threads, which would each build them
        learners[site].data.examples(ending.held[site][0])
    workers = ThreadPoolExecutor(worker_count())
    try:
        central = workers.submit(at_centre) if baselines else None
        choices = dict(zip(learners, workers.map(at_site, learners), strict=True))
        centralised = replace(shared, weights=central.result(), ensemble=None) if central else None
    finally:
        workers.shutdown(wait=False, cancel_futures=True)
    spent = {kind: sum(times) for kind, times in seconds.items() if times}
    objections = {site: said.objection for site, said in sorted(judgements.items()) if said.objection}
    admitted = _admitted(shared, ending, {site: judgements[site] for site in learners})
    return Trained(shared, admitted, objections, choices, dict(sorted(local.items())), centralised, spent)
