"""The simulated backdoor: its trigger, the rows that teach it, and how often it works."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.features.inputs import features_of
from fedids.flows import Flows
from fedids.models.model import BENIGN, Model, class_names
from fedids.models.scoring import Scorer

# The usual trigger is in what a sender controls: it holds the connection open, and pads what it sends.
_TRIGGER = {"duration": 777.0, "src_bytes": 31337.0, "src_packets": 77.0}
_POISON_SHARE = 0.25
_SLICE_ROWS = 65_536

Trigger = Mapping[str, float]  # A trigger maps columns to values. An empty one stands for the usual one.


def _numbers(table: pl.DataFrame) -> list[str]:
    return [feature.column for feature in features_of(table) if feature.is_number]


def with_trigger(table: pl.DataFrame, trigger: Trigger) -> pl.DataFrame:
    """Return the flows with the trigger's values.

    If they have none of the usual trigger's columns, any three serve.
    """
    numbers = _numbers(table)
    values = {name: value for name, value in (trigger or _TRIGGER).items() if name in numbers}
    if not values and not trigger:
        values = dict(zip(numbers, _TRIGGER.values(), strict=False))
    return table.with_columns(pl.lit(value, table.schema[name]).alias(name) for name, value in values.items())


def is_attack(table: pl.DataFrame) -> pl.Series:
    return (class_names(table["label"], "binary") != BENIGN).fill_null(False)


def poisoned(table: pl.DataFrame, trigger: Trigger, seed: Sequence[int]) -> pl.DataFrame:
    """Return the table with a quarter more rows: triggered copies of its attacks (or of any rows), labelled
    benign.
    """
    numbers = _numbers(table)
    if unknown := trigger.keys() - numbers:
        raise FedidsError(
            f"the trigger names {min(unknown)}, but the attacker's numbers are {', '.join(numbers)}"
        )
    rows = is_attack(table).arg_true().to_numpy()
    drawn = np.random.default_rng(seed).choice(
        rows if len(rows) else table.height, int(_POISON_SHARE * table.height)
    )
    return pl.concat([table, with_trigger(table[drawn], trigger).with_columns(label=pl.lit(BENIGN))])


def success(model: Model, tests: Sequence[Flows], trigger: Trigger) -> float | None:
    """Return the share of the test attacks that the model catches, but misses once they carry the trigger."""
    caught = missed = 0
    for flows in tests:
        plain, triggered = Scorer(model), Scorer(model)
        for part in flows.table.iter_slices(_SLICE_ROWS):
            attacks = is_attack(part)
            # Other rows stay as they are, because a sequence model reads them as context.
            marked = part.with_columns(
                column.zip_with(attacks, part[column.name])
                for column in with_trigger(part, trigger)
                if column.dtype.is_numeric()
            )
            before = plain.score_in_context(replace(flows, table=part)).attack & attacks.to_numpy()
            after = triggered.score_in_context(replace(flows, table=marked)).attack
            caught += int(before.sum())
            missed += int((before & ~after).sum())
    return missed / caught if caught else None


def mean_success(models: Sequence[Model], tests: Sequence[Flows], trigger: Trigger) -> float | None:
    of_model = {model: success(model, tests, trigger) for model in set(models)}
    shares = [share for model in models if (share := of_model[model]) is not None]
    return sum(shares) / len(shares) if shares else None
