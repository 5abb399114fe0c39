"""Scores and evaluates whole inputs, a batch at a time."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import replacing
from fedids.features.families import is_known
from fedids.flows import Flows, ReadCounts
from fedids.flows.formats.common import FORMULA_START
from fedids.flows.record import NO_REPLIES
from fedids.models.metrics import Outcomes
from fedids.models.model import Model, class_names
from fedids.models.scoring import Scored, Scorer, with_context

_SCORES = pl.Schema({"row": pl.UInt64, "score": pl.Float32, "attack": pl.Int8, "family": pl.String})

_log = logging.getLogger("fedids")


def score_rows(model: Model, batches: Iterable[Flows]) -> Iterator[pl.DataFrame]:
    """Yield `score`, `attack` and `family` for each input record, in order. A rejected record's are null.

    All the records of a connection get its score.
    """
    scorer, counts, reached, written = Scorer(model), ReadCounts(), 0, 0
    scores, replies, joined = [pl.DataFrame(schema=_SCORES)], [NO_REPLIES], 0
    for flows in with_context(batches):
        counts, joined = counts + flows.counts, joined + flows.replies.height
        scored = scorer.score_in_context(flows)
        scores.append(
            flows.table.select(
                "row", score=scored.score, attack=scored.attack.astype(np.int8), family=scored.family
            )
        )
        replies.append(flows.replies)
        reached = max(reached, flows.table.select(pl.max("row") + 1).item() or 0)
        end = reached if flows.pending is None else min(reached, flows.pending)
        if end > written:
            rows, left = _with_further_records(pl.concat(scores), pl.concat(replies), end)
            yield _in_place(rows, written, end)
            scores, replies, written = [rows.filter(pl.col("row") >= end)], [left], end
    end = counts.rows + counts.rejected + joined
    yield _in_place(_with_further_records(pl.concat(scores), pl.concat(replies), end)[0], written, end)
    if counts.rejected:
        _log.warning(
            "%s records could not be read and have no score (%s).",
            counts.rejected,
            counts.describe_rejected(),
        )


def _with_further_records(
    scores: pl.DataFrame, replies: pl.DataFrame, end: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Give the further records of each connection before row `end` its score.

    Also return the records that are left.
    """
    is_due = pl.col("row") < end
    answers = replies.filter(is_due).join(scores, "row").drop("row").rename({"reply": "row"})
    return pl.concat([scores, answers]), replies.filter(~is_due)


def _in_place(scores: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    """Return one row for each record from `start` to `end`, with nulls where there is no score."""
    places = pl.int_range(start, end, dtype=pl.UInt64, eager=True).alias("row")
    if not places.equals(scores["row"]):
        scores = places.to_frame().join(scores, "row", "left", maintain_order="left")
    return scores.drop("row")


def write_scores(scores: Iterable[pl.DataFrame], path: Path) -> tuple[int, int]:
    """Write CSV, or Parquet if the name ends in that. Return the rows written and how many are attacks."""
    rows = attacks = 0
    parquet: list[pl.DataFrame] = []
    with replacing(path) as stream:
        for number, batch in enumerate(scores):
            rows, attacks = rows + batch.height, attacks + int(batch["attack"].sum())
            if path.suffix.lower() == ".parquet":
                parquet.append(batch)
            else:
                # A data set's own label must not run as a formula in a spreadsheet.
                as_text = pl.col("family").str.replace(f"^({FORMULA_START})", "'$1")
                batch.with_columns(as_text).write_csv(stream, include_header=number == 0, float_precision=6)
        if parquet:
            pl.concat(parquet, rechunk=False).write_parquet(stream)
    return rows, attacks


def outcomes_of(model: Model, scored: Scored) -> Outcomes:
    if "label" not in scored.table.columns:
        return Outcomes()
    truth = class_names(scored.table["label"], model.labels)
    return Outcomes.of(truth, model.classes, scored.predicted, scored.score)


def evaluate_flows(model: Model, batches: Iterable[Flows]) -> dict[str, Any]:
    """Return the metrics on the labelled rows, with the confusion counts and what was left out."""
    scorer, outcomes, counts = Scorer(model), Outcomes(), ReadCounts()
    sources: dict[str, None] = {}
    labels: set[str] = set()
    for flows in with_context(batches):
        counts += flows.counts
        sources[flows.source] = None
        outcomes += outcomes_of(model, scorer.score_in_context(flows))
        labels.update(flows.table.get_column("label", default=pl.Series()).drop_nulls().unique())
    if not outcomes.rows:
        raise FedidsError(
            f"{', '.join(sources)}: no row has a label, so there is nothing to compare with. "
            "Name the labels with --label-column or --label-file, or use `fedids score`."
        )
    return {
        **outcomes.metrics(),
        "confusion": outcomes.confusion(),
        "unlabelled": counts.rows - outcomes.rows,
        "rejected": counts.rejected,
        "unknown_labels": sorted(label for label in labels if not is_known(label)),
    }
