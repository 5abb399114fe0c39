"""Makes the models of a finished training: the shared one, each site's own, and the baselines."""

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
class FinalModels:
    shared: Model
    admitted: dict[str, Model]
    """For each site, this is the shared model with the candidates that the site admits."""
    objections: dict[str, str]
    choices: dict[str, Choice]
    local: dict[str, Model]
    centralised: Model | None
    seconds: dict[str, float]
    """This is the time spent on each baseline. The local one's is summed over the sites."""


@dataclass(frozen=True)
class ClosedTraining:
    """A training that has ended. `held` has each site's plan and state, which in a region are the region's.

    `whole` is a plan that lists every site that trained.
    """

    result: Result
    whole: Plan
    held: Mapping[str, tuple[Plan, State]]
    objected: tuple[str, ...] = ()
    """These are the members whose objections led to an investigation."""


def shared_model(closed: ClosedTraining, learners: Mapping[str, LocalLearner]) -> Model:
    """Return the signed model.

    A weight that sites or regions kept to themselves gets the mean of its holders' values.
    """
    result, scaling = closed.result, _scaling(closed.whole, learners)
    plan, state = result.plan, result.state
    weights = state.all_weights * plan.shared if state.candidates else state.weights
    if not plan.shared.all():
        total, holders = np.zeros((2, *weights.shape))
        for site, rows in closed.whole.rows.items():
            learner, held = learners[site], closed.held[site]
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


def classes_seen(
    closed: ClosedTraining, learners: Mapping[str, LocalLearner], earlier: Model | None
) -> list[str]:
    """Return the classes that some site, or the `earlier` model, had rows of. Only a simulation can tell."""
    plan, seen = closed.whole, set((earlier.trained_on or ()) if earlier else ())
    for data in (learners[site].data for site in plan.rows):
        seen.update(class_names(data.table["label"].gather(data.training).unique(), plan.training.labels))
    return [name for name in plan.classes if name in seen]


def _judgement(closed: ClosedTraining, learner: LocalLearner) -> Judgement:
    """Return a site's honest judgement. An attacker's site gets the figures of an honest one in its place."""
    plan, state = closed.held[learner.data.name]
    if learner.data.name in plan.rows and (plan.size_limit or state.candidates):
        return learner.judge(plan, state)
    return Judgement()


def _admitted(shared: Model, closed: ClosedTraining, judgements: Mapping[str, Judgement]) -> dict[str, Model]:
    """Return each site's model.

    Sites that admit the same candidates share one, which is then tested only once.
    """
    numbers = sorted(closed.result.state.candidates)
    candidates = dict(zip(numbers, shared.all_weights, strict=False))
    distinct = {said.refused: said for said in judgements.values()}
    models = {
        key: with_candidates(shared, candidates, closed.result.head, one) for key, one in distinct.items()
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
    closed: ClosedTraining,
    shared: Model,
    learners: Mapping[str, LocalLearner],
    baselines: bool,
    seed: int,
    done: Callable[[], None],
) -> FinalModels:
    """Personalise at every site and train the baselines, in parallel. Call `done` after each model."""
    local: dict[str, Model] = {}
    judgements: dict[str, Judgement] = {}
    seconds: dict[str, list[float]] = {"local": [], "centralised": []}

    def at_site(site: str) -> Choice:
        learner, (plan, state) = learners[site], closed.held[site]
        began = time.perf_counter()
        weights = train_local(plan, learner.data) if baselines and site in plan.rows else None
        if weights is not None:
            seconds["local"].append(time.perf_counter() - began)
            local[site] = local_model(learner, plan, weights)
        said = judgements[site] = _judgement(closed, learner)
        if said.objection:
            alone = local_model(
                learner, plan, train_local(plan, learner.data) if weights is None else weights
            )
            choice = Choice(
                learner.last or alone, "local", f"It objected to the shared model: {said.objection}."
            )
        else:
            choice = site_model(learner, plan, state, closed.result.head, said, weights)
        done()
        # A site that did not train has no weights of its own to keep back.
        return choice if site in plan.rows else replace(choice, model=shared)

    def at_centre() -> Floats:
        plan = closed.whole
        pool = [learners[site].data.examples(closed.held[site][0]) for site in plan.sites]
        steps = sum(budget(plan, site) for site in plan.sites)
        began = time.perf_counter()
        weights = train_pooled(plan, pool, start(plan, seed).weights, steps, [seed])
        seconds["centralised"].append(time.perf_counter() - began)
        done()
        return weights

    for site in closed.whole.sites:  # Otherwise several threads would each build them.
        learners[site].data.examples(closed.held[site][0])
    workers = ThreadPoolExecutor(worker_count())
    try:
        central = workers.submit(at_centre) if baselines else None
        choices = dict(zip(learners, workers.map(at_site, learners), strict=True))
        centralised = replace(shared, weights=central.result(), ensemble=None) if central else None
    finally:
        workers.shutdown(wait=False, cancel_futures=True)
    spent = {kind: sum(times) for kind, times in seconds.items() if times}
    objections = {site: said.objection for site, said in sorted(judgements.items()) if said.objection}
    admitted = _admitted(shared, closed, {site: judgements[site] for site in learners})
    return FinalModels(shared, admitted, objections, choices, dict(sorted(local.items())), centralised, spent)
