"""Chooses the rows to hold out for validation or testing."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import features_of


def twins(table: pl.DataFrame) -> pl.Series:
    """Return a number for each row, which rows with identical features share.

    Host context does not count as a difference: a repeated flow would otherwise be learned and then tested.
    """
    columns = {feature.column for feature in features_of(table) if not feature.name.startswith("host.")}
    return table.select(sorted(columns)).hash_rows()


def hold_out(table: pl.DataFrame, share: float, seed: Sequence[int]) -> NDArray[np.bool_]:
    """Mark about `share` of each label's rows, keeping identical rows on one side."""
    rows = table.select("label").with_columns(twin=twins(table))
    rows = rows.with_row_index().filter(pl.col("label").is_not_null())
    # Groups are drawn by position, so the choice depends neither on the hash function nor on the values.
    groups = rows.group_by("twin", maintain_order=True).agg(pl.col("label").first(), size=pl.len())
    quota = share * pl.col("size").sum().over("label")
    held = (
        groups[np.random.default_rng(seed).permutation(groups.height)]
        .with_columns(quota=quota)
        .filter(pl.col("size") <= (1.5 * pl.col("quota")).ceil())
        .filter(pl.col("size").cum_sum().over("label") - pl.col("size") / 2 <= pl.col("quota"))
    )
    marks = np.zeros(table.height, bool)
    marks[rows.join(held, on="twin", how="semi")["index"].to_numpy()] = True
    return marks


def hold_out_by_row(table: pl.DataFrame, share: float, seed: Sequence[int]) -> NDArray[np.bool_]:
    """Mark about `share` of the rows, each by its own features alone, so that no other row can move it."""
    salt = int(np.random.default_rng(seed).integers(2**63))
    drawn = (twins(table).hash(salt) / 2.0**64).to_numpy()
    return np.asarray((drawn < share) & table["label"].is_not_null().to_numpy())
