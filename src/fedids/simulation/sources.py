"""Reads one source of a run into rows to learn from, test rows, and a description of what was read."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.features.context import HostContext, is_placed
from fedids.features.families import MODEL_LABELLED, is_known
from fedids.features.inputs import features_of
from fedids.features.overlap import TrainingRows
from fedids.features.profile import Profiler
from fedids.features.sequences import has_sequences
from fedids.flows import Flows, ReadOptions, frame_flows, read_flows
from fedids.flows.parser import join
from fedids.labelling.labels import balanced, self_labelled
from fedids.labelling.reading import can_be_read_twice, labelled_flows
from fedids.labelling.sample import RowSample
from fedids.learning.plan.site_data import with_usable_labels
from fedids.learning.plan.splits import hold_out, hold_out_by_row, twins
from fedids.models.model import class_names
from fedids.simulation.config import Config

if TYPE_CHECKING:
    from fedids.labelling.survey import Survey

_log = logging.getLogger("fedids")

Description = dict[str, Any]


def read_source(
    source: Sequence[Path] | Any,
    options: ReadOptions,
    config: Config,
    profiler: Profiler,
    training: TrainingRows | None,
) -> tuple[pl.DataFrame, list[Flows], Description]:
    """Return a source's rows to learn from, its test rows and its description.

    A test row is scored as it would be live, in the context of every flow before it. The context of a row to
    learn from never includes a test row. With `most_rows`, files are read in batches, and only the sample
    stays in memory.
    """
    data, sequences = config.data, config.training.network.recurrent
    batches, contents = _batches(source, options, config), _Contents()
    survey = _survey(source, options, batches, config)
    unlabelled = survey is not None and data.self_labels is None
    share = 0 if data.test or unlabelled else data.test_share
    tested = math.ceil((data.most_rows or 0) * share)
    rows = RowSample(data.most_rows and data.most_rows - tested, [config.seed, 0])
    tests = RowSample(tested, [config.seed, 1], plain=True)
    learning, live, any_held = HostContext(), HostContext(), False
    for flows in batches(False):
        contents.add(flows)
        profiler.add(flows)
        if training:
            training.add(flows)
        held = _held(flows.table, config)
        if share:
            whole = live.extend(flows.table).with_columns(label=pl.when(held).then("label"))
            tests.add(whole if sequences and has_sequences(whole) else whole.filter(held))
        any_held |= held.any()
        table = learning.extend(flows.table.filter(~held))
        if survey:
            # Unlabelled flows have shaped the host context, and only a sequence model needs them further.
            table = balanced(self_labelled(table, survey))
            table = table if sequences else table.drop_nulls("label")
        rows.add(table)
    table, described = balanced(rows.table) if survey else rows.table, contents.describe(source)
    if survey and (guessed := table[MODEL_LABELLED].sum()):
        described |= {"families": family_counts(table["label"]), "model_labelled": guessed}
        described["unlabelled"] -= guessed
    return table, [replace(contents.flows, table=tests.table)] if any_held else [], described


def read_test_set(path: Path, options: ReadOptions) -> tuple[Flows, Description]:
    flows, contents = _usable(read_flows([path], options), [path]), _Contents()
    contents.add(flows)
    if not flows.table["label"].count():
        raise FedidsError(f"{flows.source}: no row has a label, so it cannot serve as a test set.")
    return flows, contents.describe([path])


def family_counts(labels: pl.Series) -> dict[str, int]:
    return dict(sorted(class_names(labels, "family").drop_nulls().value_counts().iter_rows()))


def _batches(
    source: Sequence[Path] | Any, options: ReadOptions, config: Config
) -> Callable[[bool], Iterable[Flows]]:
    """Return a function that gives the source's flows each time that it is called, without warnings if passed
    true.
    """

    def read(quiet: bool) -> Iterator[Flows]:
        home = config.data.home if config.training.epsilon is None else None
        return labelled_flows(source, replace(options, quiet=quiet), home)

    if not isinstance(source, list | tuple):
        whole = _usable(source if isinstance(source, Flows) else frame_flows(source, options), ())
    elif config.data.most_rows and can_be_read_twice(source):
        return lambda quiet: (_usable(flows, source) for flows in read(quiet))
    else:
        whole = _usable(join(list(read(False))), source)
    return lambda quiet: [whole]


def _usable(flows: Flows, paths: Sequence[Path]) -> Flows:
    source = ", ".join(map(str, paths)) or flows.source
    if flows.table.height and not features_of(flows.table):
        raise FedidsError(f"{source}: no column can serve as a feature.")
    return replace(flows, table=with_usable_labels(flows.table), source=source)


def _survey(
    source: Any, options: ReadOptions, batches: Callable[[bool], Iterable[Flows]], config: Config
) -> "Survey | None":
    """Return the survey of a source that labels itself.

    By default, that is a source with addresses and no label.
    """
    if (wanted := config.data.self_labels) is None and config.training.epsilon is None:
        for flows in batches(True):
            if flows.table["label"].count():
                return None
            wanted = wanted or is_placed(flows.table)
    if not wanted:
        return None
    from fedids.labelling.survey import Survey  # It imports the detector, which most trainings do without.

    # With labels, some rows may be held out for the test, and the names of those must not be read either.
    if (
        isinstance(source, list | tuple)
        and can_be_read_twice(source)
        and not (config.data.self_labels and any(flows.table["label"].count() for flows in batches(True)))
    ):
        return Survey.of_logs(source, options, config.data.home)
    unheld = (replace(one, table=one.table.filter(~_held(one.table, config))) for one in batches(True))
    return Survey(unheld, config.data.home)


def _held(table: pl.DataFrame, config: Config) -> pl.Series:
    data = config.data
    if data.test or not data.test_share or not table["label"].count():
        return pl.repeat(False, table.height, eager=True)
    by_row = data.most_rows or config.training.epsilon is not None
    return pl.Series((hold_out_by_row if by_row else hold_out)(table, data.test_share, [config.seed]))


class _Contents:
    """Counts what a source holds. `flows` has its format and its counts of records, but no rows."""

    # Identical rows are counted among the first this many.
    _COMPARED = 20_000_000

    def __init__(self) -> None:
        self._batches: list[Flows] = []
        self._labels: Counter[str | None] = Counter()
        self._twins = pl.Series(dtype=pl.UInt64)

    @property
    def flows(self) -> Flows:
        return join(self._batches)

    def add(self, flows: Flows) -> None:
        self._batches.append(
            Flows(flows.table.clear(), flows.format, flows.source, flows.counts, variant=flows.variant)
        )
        self._labels.update(dict(flows.table["label"].value_counts().rows()))
        if flows.table.height and len(self._twins) < self._COMPARED:
            self._twins.append(twins(flows.table))

    def describe(self, source: Sequence[Path] | Any) -> Description:
        flows, labels = self.flows, sorted(filter(None, self._labels))
        counts, unknown = flows.counts, [label for label in labels if not is_known(label)]
        if counts.rejected:
            _log.warning(
                "%s: dropped %s rows (%s).", flows.source, f"{counts.rejected:,}", counts.describe_rejected()
            )
        if unknown:
            _log.warning("%s: unknown labels count as attacks: %s", flows.source, ascii(unknown[:10])[1:-1])
        families = Counter[str]()
        for label, family in zip(
            labels, class_names(pl.Series(labels, dtype=pl.String), "family"), strict=True
        ):
            families[family] += self._labels[label]
        return {
            "paths": [str(path) for path in source] if isinstance(source, list | tuple) else [flows.source],
            "format": flows.format,
            "rows": counts.rows,
            "rejected": dict(counts.reasons),
            "missing_cells": counts.missing,
            "unlabelled": self._labels[None],
            "duplicates": len(self._twins) - self._twins.n_unique(),
            "raw_bytes": counts.raw_bytes,
            "unknown_labels": unknown[:100],
            "families": dict(sorted(families.items())),
        }
