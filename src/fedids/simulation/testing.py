"""Measures a run's models on its test rows. Nothing here feeds back into training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedids.flows import Flows
from fedids.models.evaluation import outcomes_of
from fedids.models.metrics import Outcomes, mean_metrics
from fedids.models.model import Model
from fedids.models.scoring import Scorer, UnfitInput
from fedids.simulation.scenario import Scenario

_SLICE_ROWS = 65_536


@dataclass(frozen=True)
class Tested:
    """`figures` is the entry in metrics.json for one kind of model, and `outcomes` has all of its counts."""

    figures: dict[str, Any]
    outcomes: Outcomes


def outcomes_on(model: Model, tests: Sequence[Flows]) -> Outcomes:
    """Return a model's outcomes on flows that already have their host context."""
    outcomes = Outcomes()
    for flows in tests:
        scorer = Scorer(model)
        for part in flows.table.iter_slices(_SLICE_ROWS):
            outcomes += outcomes_of(model, scorer.score_in_context(replace(flows, table=part)))
    return outcomes


def measure(scenario: Scenario, models: Mapping[str, Model], overall: Model | None = None) -> Tested | None:
    """Test each site's model on the common test set, or else on its own.

    `overall` is a model that all sites share.
    """
    common = scenario.tests.get(None)
    by_model: dict[int, Outcomes] = {}
    by_site: dict[str, Outcomes] = {}
    for site, model in models.items():
        try:
            if common is None:
                by_site[site] = outcomes_on(model, scenario.tests.get(site, []))
            else:
                by_site[site] = by_model[id(model)] = by_model.get(id(model)) or outcomes_on(model, common)
        except UnfitInput:  # A site's own model knows only its own sensor.
            continue
    sites = {site: outcomes.metrics() for site, outcomes in by_site.items() if outcomes.rows}
    if common is not None and overall is not None:
        total = by_model.get(id(overall)) or outcomes_on(overall, common)
        return Tested({"all": total.metrics(), "sites": sites}, total)
    if not sites:
        return None
    total = sum(by_site.values(), Outcomes())
    return Tested(
        {"all": total.metrics() if common is None else mean_metrics(list(sites.values())), "sites": sites},
        total,
    )
