"""Builds the content of a run's metrics.json."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from fedids.features.context import is_placed
from fedids.features.families import MODEL_LABELLED
from fedids.flows import Flows, ReadCounts
from fedids.labelling.reading import can_be_read_twice
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.site_data import SiteData
from fedids.models.metrics import Outcomes
from fedids.models.model import BENIGN, Model
from fedids.models.scoring import UnfitInput
from fedids.simulation.attackers import backdoor_success
from fedids.simulation.config import Config
from fedids.simulation.regions import deal_regions
from fedids.simulation.scenario import Scenario
from fedids.simulation.sources import family_counts
from fedids.simulation.testing import Tested, measure, outcomes_on
from fedids.simulation.trained import ClosedTraining, FinalModels

FORMAT_VERSION = 1
_MOST_LOSS_ROWS = 20_000


def run_metrics(
    config: Config,
    scenario: Scenario,
    learners: Mapping[str, LocalLearner],
    attackers: list[str],
    closed: ClosedTraining,
    trained: FinalModels,
    earlier: Model | None,
) -> dict[str, Any]:
    result, plan, tested = closed.result, closed.whole, _test_all(scenario, closed.whole, trained)
    honest = [learner for site, learner in learners.items() if site in plan.rows and site not in attackers]
    tests = [flows for batches in scenario.tests.values() for flows in batches]
    self_labels = {
        site: int(data.table[MODEL_LABELLED].sum())
        for site, data in scenario.sites.items()
        if MODEL_LABELLED in data.table
    }
    model_labelled = any(self_labels.values())
    return {
        "format_version": FORMAT_VERSION,
        "models": {kind: test.figures for kind, test in tested.items()},
        "model_labelled": model_labelled,
        "agreement": None if tested else _agreement(scenario, trained),
        # Agreement with the behaviours' labels is no accuracy.
        "rounds": [
            entry | {"accuracy": None} if model_labelled else entry for entry in _rounds(closed, honest)
        ],
        "attackers": attackers,
        "privacy": None
        if result.epsilon is None
        else {"epsilon": result.epsilon, "delta": plan.training.delta},
        "stopped": result.message,
        "baseline_seconds": trained.seconds,
        "setup": _setup(config, scenario, plan),
        "data": scenario.inputs,
        "sites": {
            site: {
                "training_rows": len(data.training),
                "validation_rows": len(data.validation),
                "families": family_counts(data.table["label"].gather(data.training)),
                "model_labelled": self_labels.get(site, 0),
                "gain": _gain(config, data, trained.shared),
                "kept": trained.choices[site].kept,
                "reason": trained.choices[site].reason,
            }
            for site, data in scenario.sites.items()
        },
        "confusion": {kind: test.outcomes.confusion() for kind, test in tested.items()},
        "precision_recall": {kind: test.outcomes.precision_recall() for kind, test in tested.items()},
        "heterogeneity": _heterogeneity(scenario, closed, trained),
        "forgetting": _forgetting(scenario, earlier, trained.shared) if earlier else None,
        "backdoor_success": backdoor_success(
            config.attack, [trained.admitted[site.data.name] for site in honest], tests
        ),
        "objections": {site: why for site, why in trained.objections.items() if site not in attackers},
        "investigation": _investigation(closed, trained),
    }


def _agreement(scenario: Scenario, trained: FinalModels) -> dict[str, int]:
    """For a run without test labels, count the validation rows by label, and those that are flagged."""
    outcomes = Outcomes()
    for site, data in scenario.sites.items():
        model, held = trained.admitted[site], pl.int_range(pl.len()).is_in(data.validation)
        table = data.table.with_columns(label=pl.when(held).then("label"))
        table = table if model.architecture.reads_sequences else table.drop_nulls("label")
        with suppress(UnfitInput):  # A site that only receives the model may have another sensor.
            outcomes += outcomes_on(model, [Flows(table, "site's", site, ReadCounts())])
    counts = Counter[str]()
    for (label, answer), rows in outcomes.pairs.items():
        kind = "harmless" if label == BENIGN else "attacks"
        counts[kind] += rows
        if answer != BENIGN:
            counts[f"{kind}_flagged"] += rows
    return {key: counts[key] for key in ("attacks", "attacks_flagged", "harmless", "harmless_flagged")}


def _investigation(closed: ClosedTraining, trained: FinalModels) -> dict[str, Any] | None:
    head, judged = closed.result.head, closed.result.judged
    if not head.candidates:
        return None
    return {
        "objected": list(closed.objected),
        "candidates": [
            {
                "without": list(closed.result.left_out[number]),
                "objections": counts.objections,
                "admitted_by": [
                    s for s, m in trained.admitted.items() if m.ensemble and m.ensemble.admitted[at]
                ],
            }
            for at, (number, counts) in enumerate(sorted(head.candidates.items()))
        ],
        "suspect": judged.suspect if judged else None,
        "barred": list(head.review.barred),
    }


def _gain(config: Config, data: SiteData, model: Model) -> dict[str, Any] | None:
    """Return what the model adds to a site's incidents, if the site has logs of its own and the run trains
    baselines.
    """
    paths = config.data.site.get(data.name)
    if not (config.baselines and paths and can_be_read_twice(paths) and is_placed(data.table)):
        return None
    # These import the detector, which most trainings do without.
    from fedids.detection.model.gain import gain_of
    from fedids.detection.model.replay import Replay

    replay = Replay(paths, replace(config.data.reading, quiet=True, salvage=True), config.data.home)
    return asdict(gain_of(replay.incidents(model), data.labelled_hosts()))


def _test_all(scenario: Scenario, plan: Plan, trained: FinalModels) -> dict[str, Tested]:
    def everywhere(model: Model, by_site: Mapping[str, Model] | None = None) -> Tested | None:
        own = dict(by_site or dict.fromkeys(scenario.sites, model))
        if plan.training.scaling == "min-max":
            own = {
                site: replace(own[site], scaling=data.scaling(plan)) for site, data in scenario.sites.items()
            }
        return measure(scenario, own, None if model.ensemble else model)

    tested = {"federated": everywhere(trained.shared, trained.admitted)}
    if plan.training.personalisation != "off":
        tested["personalised"] = measure(scenario, {s: choice.model for s, choice in trained.choices.items()})
    if trained.centralised:
        tested |= {"local": measure(scenario, trained.local), "centralised": everywhere(trained.centralised)}
    return {kind: test for kind, test in tested.items() if test}


def _rounds(closed: ClosedTraining, honest: list[LocalLearner]) -> list[dict[str, Any]]:
    """Return an entry for each round.

    Sites measure a round's starting model, so its result comes with the next round.
    """
    result = closed.result
    measured = [
        (later.loss, later.accuracy)
        if (later.training, later.candidate) == (one.training, one.candidate)
        else (None, None)
        for one, later in pairwise(result.rounds)
    ]
    rows, loss, correct = sum(
        (site.validation_counts(*closed.held[site.data.name]) for site in honest), np.zeros(3)
    )
    withheld = not rows or result.state.candidates or result.plan.training.epsilon is not None
    measured.append((None, None) if withheld else (loss / rows, correct / rows))
    return [
        {
            "round": number,
            "candidate": record.candidate or None,
            "loss": loss,
            "accuracy": accuracy,
            "seconds": record.seconds,
            "bytes_up": record.bytes_up,
            "bytes_down": record.bytes_down,
            "excluded": sorted({*record.excluded, *record.refused}),
            "reasons": {**record.refused, **record.excluded},
            "accepted": len(record.accepted),
            "void": record.void,
            "restart": record.restart,
            "trust": record.trust,
            "epsilon": record.epsilon,
            "virtual_seconds": record.clock,
        }
        for number, (record, (loss, accuracy)) in enumerate(zip(result.rounds, measured, strict=False), 1)
    ]


def _setup(config: Config, scenario: Scenario, plan: Plan) -> dict[str, Any]:
    data, training = config.data, plan.training
    held = f"{data.test_share:.0%} of each label's rows are held out, with identical rows kept on one side."
    return {
        "synthetic": config.synthetic,
        "test": "common" if None in scenario.tests else "per-site",
        "split": f"Tested on {', '.join(dict.fromkeys(p.name for p in data.test))}." if data.test else held,
        "seed": config.seed,
        "model": training.model,
        "axis": plan.architecture.axis if training.network.recurrent else None,
        "strategy": training.strategy,
        "labels": training.labels,
        "weights": plan.size,
        "secure": config.rules.secure,
        "defence": config.rules.defence,
        "attack": config.attack.name,
        "regions": deal_regions(config, scenario) or None,
    }


def _heterogeneity(scenario: Scenario, closed: ClosedTraining, trained: FinalModels) -> dict[str, Any] | None:
    """Measure how unlike the sites are.

    A site's gap is the shared model's loss on its training rows, minus its local model's.

    The measure is the mean gap, weighted by rows.
    """
    if not trained.local:
        return None
    gaps = {}
    for site, local in trained.local.items():
        plan = closed.held[site][0]
        examples = scenario.sites[site].examples(plan)
        rows = examples.training[:: 1 + len(examples.training) // _MOST_LOSS_ROWS]
        shared, own = (
            examples.counts(plan.architecture, m.weights, rows)[1] for m in (trained.shared, local)
        )
        gaps[site] = float(shared - own) / len(rows)
    sizes = [len(scenario.sites[site].training) for site in gaps]
    return {"measure": float(np.average(list(gaps.values()), weights=sizes)), "gaps": gaps}


def _forgetting(scenario: Scenario, earlier: Model, later: Model) -> dict[str, Any] | None:
    """Test both models on the test rows that the earlier one can score."""
    before = measure(scenario, dict.fromkeys(scenario.sites, earlier))
    if not before:
        return None
    after = measure(scenario, dict.fromkeys(before.figures["sites"], later))
    if not after:
        return None
    tested = before.figures["all"]["family_recall"]
    untested = [family for family in earlier.trained_on or [] if family not in tested]
    return {"before": before.figures["all"], "after": after.figures["all"], "untested": untested}
