"""Reads a run's files into its sites' rows and its test rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.features.context import DOUBTFUL_PEER, HostContext
from fedids.features.inputs import Feature, features_of
from fedids.features.overlap import TrainingRows
from fedids.features.profile import Profiler
from fedids.flows import Flows, ReadOptions
from fedids.labelling.labels import refuse_under_privacy
from fedids.labelling.reading import can_be_read_twice
from fedids.learning.plan.site_data import SiteData
from fedids.models.model import BENIGN
from fedids.simulation.config import Config
from fedids.simulation.partitions import deal
from fedids.simulation.sources import read_source, read_test_set

_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class Scenario:
    """A run's data. `tests` has each site's own test rows, or under the key None the ones that all share.

    A test table has host context, and a label only on its test rows. `inputs` describes what was read.
    """

    sites: dict[str, SiteData]
    tests: dict[str | None, list[Flows]]
    inputs: list[dict[str, Any]]
    profiler: Profiler = field(default_factory=Profiler)


def load_scenario(config: Config, frames: Mapping[str | None, Any] | None = None) -> Scenario:
    """Read the run's data. `frames` may give data frames or `Flows` in place of files: by site, or under None
    to deal out.
    """
    data = config.data
    sources: dict[str | None, Any] = {None: data.pool} if data.pool else {}
    sources.update([*data.site.items(), *(frames or {}).items()])
    if not sources:
        raise FedidsError(
            "there is no data. Give each site's with --site NAME=PATH, or one set with --data PATH."
        )
    scenario, options = Scenario({}, {}, []), data.reading
    private = config.training.epsilon is not None
    if private:  # A pool may be sampled, since its sample is no site's but the population that is dealt out.
        refuse_under_privacy(data.self_labels, data.alert_labels, None if None in sources else data.most_rows)
    training = TrainingRows()
    for name, source in sources.items():
        table, tests, entry = read_source(
            source, options, config, scenario.profiler, training if data.test else None
        )
        options = _keeping_types(options, features_of(table))
        scenario.inputs.append({"name": name or "data", **entry})
        if tests:
            scenario.tests[name] = tests
        for site, rows in ({name: table} if name else _dealt(table, config)).items():
            if site not in config.simulation.absent:
                scenario.sites[site] = SiteData(site, rows, config.seed)
    for path in data.test:
        flows, entry = read_test_set(path, options)
        scenario.inputs.append({"name": "test", **entry})
        training.check_held_out(flows)
        table = HostContext().extend(flows.table)
        if any(DOUBTFUL_PEER in site.table for site in scenario.sites.values()) and can_be_read_twice(path):
            from fedids.labelling.doubtful_peers import DoubtfulPeers  # It imports the detector.

            table = DoubtfulPeers.of_logs(path, options, data.home).extend(table)
        scenario.tests.setdefault(None, []).append(replace(flows, table=table))
    _check_labels(scenario, private)
    return scenario


def _keeping_types(options: ReadOptions, features: Sequence[Feature]) -> ReadOptions:
    """Return options that give a plain table's column the same type at every site and in the test set."""
    types = {feature.name: not feature.is_number for feature in features}
    return replace(options, categorical={**types, **options.categorical})


def _dealt(table: pl.DataFrame, config: Config) -> dict[str, pl.DataFrame]:
    data = config.data
    owner = deal(table["label"], data.partition, data.sites, data.alpha, config.seed)
    order = np.argsort(owner, kind="stable")
    shares = np.split(order, np.searchsorted(owner[order], np.arange(1, data.sites)))
    return {f"site-{n:0{len(str(data.sites))}}": table[rows] for n, rows in enumerate(shares, 1)}


def _check_labels(scenario: Scenario, private: bool) -> None:
    inputs = [
        entry for entry in scenario.inputs if entry["name"] != "test" or entry["name"] in scenario.sites
    ]
    files = ", ".join(path for entry in inputs for path in entry["paths"])
    families = {family for entry in inputs for family in entry["families"]}
    if not families:
        message = f"{files}: no row has a label. Name the labels with --label-column or --label-file."
        if private:
            message += " Sites cannot label themselves under differential privacy."
        raise FedidsError(message)
    if families == {BENIGN} and any("model_labelled" in entry for entry in inputs):
        raise FedidsError(
            f"{files}: the behaviours found no attack that a model can learn, such as a bot's calls. "
            "Add more days or sites, name the home networks with --home, or give a --label-file."
        )
    if BENIGN not in families or len(families) == 1:
        raise FedidsError(
            f"{files}: there is only one class, {BENIGN if BENIGN in families else 'attack'}. "
            "Training needs both benign and attack rows."
        )
    for entry in inputs:
        files = ", ".join(entry["paths"])
        if not entry["families"]:
            _log.warning("%s: no row has a label, so site %s only receives the model.", files, entry["name"])
        elif "model_labelled" not in entry and (
            BENIGN not in entry["families"] or len(entry["families"]) == 1
        ):
            _log.warning("%s: site %s has only one class, and relies on the others.", files, entry["name"])
