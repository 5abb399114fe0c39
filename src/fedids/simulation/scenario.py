"""From a run's files to its sites' rows and its test rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.features.context import HostContext
from fedids.features.families import is_known
from fedids.features.inputs import Feature, features_of
from fedids.features.overlap import TrainingRows
from fedids.features.profile import Profiler
from fedids.features.sequences import has_sequences
from fedids.flows import Flows, ReadOptions, frame_flows, stream_flows
from fedids.flows.parser import join
from fedids.labelling.labels import MODEL_LABELLED, balanced, refuse_under_privacy, self_labelled
from fedids.labelling.reading import labelled_flows
from fedids.labelling.survey import PLACED, Survey
from fedids.learning.site_data import SiteData, with_usable_labels
from fedids.learning.splits import hold_out, hold_out_by_row, twins
from fedids.models.model import BENIGN, class_names
from fedids.simulation.config import Config
from fedids.simulation.partitions import deal

_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class Scenario:
    """`tests` has each site's own test rows, or under the key None the ones common to all.

    A test table has host context, and a label only on its test rows. `inputs` describes what was read.
    """

    sites: dict[str, SiteData]
    tests: dict[str | None, list[Flows]]
    inputs: list[dict[str, Any]]
    profiler: Profiler = field(default_factory=Profiler)


def load_scenario(config: Config, frames: Mapping[str | None, Any] | None = None) -> Scenario:
    """`frames`, data frames or `Flows`, stand in for files: a site's by its name, and the pool under None."""
    data = config.data
    sources: dict[str | None, Any] = {None: data.pool} if data.pool else {}
    for name, source in [*data.site.items(), *(frames or {}).items()]:
        sources[name] = source
    if not sources:
        raise FedidsError(
            "there is no data. Give each site's with --site NAME=PATH, or one set with --data PATH."
        )
    scenario, options = Scenario({}, {}, []), data.reading
    private = config.training.epsilon is not None
    if private:
        refuse_under_privacy(data.self_labels, data.alert_labels)
    training = TrainingRows()
    for name, source in sources.items():
        flows = _read(source, options, name or "data", scenario, None if private else data.home)
        unlabelled = not flows.table["label"].count() and all(column in flows.table for column in PLACED)
        labels_itself = unlabelled and not private if data.self_labels is None else data.self_labels
        if data.test:
            training.add(flows)
        scenario.profiler.add(flows)
        if not labels_itself:  # behaviours do not show in a sample
            flows = replace(flows, table=_sampled(flows.table, config))
        options = _keeping_types(options, features_of(flows.table))
        table, tests = _split(flows, config)
        if labels_itself:
            table = _self_labelled(replace(flows, table=table), config, scenario)
        del flows
        if tests:
            scenario.tests[name] = tests
        for site, rows in ({name: table} if name else _dealt(table, config)).items():
            if site not in config.simulation.absent:
                scenario.sites[site] = SiteData(site, rows, config.seed)
    for path in data.test:
        flows = _read([path], options, "test", scenario)
        training.check_held_out(flows)
        if not flows.table["label"].count():
            raise FedidsError(f"{flows.source}: no row has a label, so it cannot serve as a test set.")
        scenario.tests.setdefault(None, []).append(replace(flows, table=HostContext().extend(flows.table)))
    _check_labels(scenario, private)
    return scenario


def _read(
    source: Sequence[Path] | Any,
    options: ReadOptions,
    name: str,
    scenario: Scenario,
    home: Sequence[str] | None = None,
) -> Flows:
    """With `home`, the behaviours take the label from what only passes for benign."""
    if isinstance(source, list | tuple):
        batches = stream_flows(source, options) if home is None else labelled_flows(source, options, home)
        flows = replace(join(list(batches)), source=", ".join(map(str, source)))
    else:
        flows = source if isinstance(source, Flows) else frame_flows(source, options)
    table, tally = with_usable_labels(flows.table), flows.tally
    if not features_of(table):
        raise FedidsError(f"{flows.source}: no column can serve as a feature.")
    unknown = sorted(label for label in table["label"].drop_nulls().unique() if not is_known(label))
    if tally.rejected:
        _log.warning(
            "%s: dropped %s rows (%s).", flows.source, f"{tally.rejected:,}", tally.describe_rejected()
        )
    if unknown:
        _log.warning("%s: unknown labels count as attacks: %s", flows.source, ascii(unknown[:10])[1:-1])
    scenario.inputs.append(
        {
            "name": name,
            "paths": [str(path) for path in source] if isinstance(source, list | tuple) else [flows.source],
            "format": flows.format,
            "rows": tally.rows,
            "rejected": dict(tally.reasons),
            "missing_cells": tally.missing,
            "unlabelled": table["label"].null_count(),
            "duplicates": table.height - twins(table).n_unique(),
            "raw_bytes": tally.raw_bytes,
            "unknown_labels": unknown[:100],
            "families": family_counts(table["label"]),
        }
    )
    return replace(flows, table=table)


def _self_labelled(flows: Flows, config: Config, scenario: Scenario) -> pl.DataFrame:
    table = balanced(self_labelled(flows.table, Survey([flows], config.data.home)))
    if table[MODEL_LABELLED].any():
        found = family_counts(table["label"])
        scenario.inputs[-1] |= {"families": found, "model_labelled": table[MODEL_LABELLED].sum()}
        scenario.inputs[-1]["unlabelled"] = table["label"].null_count()
    # Unlabelled flows have shaped the host context, and only a sequence model needs them further.
    return _sampled(table if config.training.network.recurrent else table.drop_nulls("label"), config)


def family_counts(labels: pl.Series) -> dict[str, int]:
    return dict(sorted(class_names(labels, "family").drop_nulls().value_counts().iter_rows()))


def _keeping_types(options: ReadOptions, features: Sequence[Feature]) -> ReadOptions:
    """A plain table's column has one type at every site and in the test set."""
    types = {feature.name: not feature.is_number for feature in features}
    return replace(options, categorical={**types, **options.categorical})


def _sampled(table: pl.DataFrame, config: Config) -> pl.DataFrame:
    most = config.data.most_rows
    if most is None or table.height <= most:
        return table
    return table[np.sort(np.random.default_rng(config.seed).choice(table.height, most, replace=False))]


def _split(flows: Flows, config: Config) -> tuple[pl.DataFrame, list[Flows]]:
    """The rows to learn from, whose host context never includes a test row, and the test rows."""
    table = flows.table
    if config.data.test or not config.data.test_share:
        return HostContext().extend(table), []
    split = hold_out if config.training.epsilon is None else hold_out_by_row
    held = split(table, config.data.test_share, [config.seed])
    # A test row is scored as it would be live: in the context of every flow before it.
    whole = HostContext().extend(table).with_columns(label=pl.when(pl.Series(held)).then("label"))
    tests = whole if config.training.network.recurrent and has_sequences(table) else whole.filter(held)
    return HostContext().extend(table.filter(~held)), [replace(flows, table=tests)] if held.any() else []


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
        raise FedidsError(
            f"{files}: no row has a label. Name the labels with --label-column or --label-file."
            + " Sites cannot label themselves under differential privacy." * private
        )
    if families == {BENIGN} and any("model_labelled" in entry for entry in inputs):
        raise FedidsError(
            f"{files}: the behaviours found no attack in these logs, so there is nothing to learn yet. "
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
