"""Which flows of a scored batch are flagged, and as what."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.storage import check_format_version
from fedids.detection.grouping import PERIOD
from fedids.detection.incidents import ANOMALY, INDICATOR, KINDS
from fedids.detection.normal import Normal
from fedids.features.families import family_of
from fedids.features.inputs import Floats
from fedids.models.model import Model
from fedids.models.scoring import Scored

FORMAT_VERSION = 1
FAMILY = pl.Enum(list(KINDS))
# Strength is minus the logarithm of the probability of benign, which still ranks flows that all score 1.
EVEN_ODDS = math.log(2)


@dataclass(frozen=True)
class Calibration:
    """A site's thresholds, on strength by family and on the anomaly score, and what they were set from."""

    incidents_per_day: float
    days: float
    flows: int
    thresholds: Mapping[str, float]
    normal: Normal
    incidents: Mapping[str, int]
    """What the thresholds give on the calibration logs, by family."""

    @classmethod
    def of(cls, model: Model) -> Self | None:
        if "calibration" not in model.notes:
            return None
        notes = dict(model.notes["calibration"])
        check_format_version("the model's calibration", notes.pop("format_version"), FORMAT_VERSION)
        return cls(**{**notes, "normal": Normal.from_notes(notes["normal"])})

    def notes(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def flag(
    scored: Scored, calibration: Calibration | None, listed: NDArray[np.bool_] | None = None
) -> pl.DataFrame:
    """The flagged flows: `at` (the place in the batch), family, strength, score, addresses, times and period.

    The classifier speaks first, then the watchlist (`listed`), then the anomaly score.
    """
    thresholds = calibration.thresholds if calibration else {}
    families = [family_of(name) or "other" for name in scored.classes[1:]]
    limits = np.array([np.inf, *(thresholds.get(family, EVEN_ODDS) for family in families)], np.float32)
    family = np.array([0, *map(list(KINDS).index, families)], np.uint8)[scored.predicted]
    strength = -np.log(scored.probabilities[:, 0] + np.float32(1e-37))
    score = scored.score.copy()
    flagged = strength > limits[scored.predicted]

    def add(rows: NDArray[np.bool_], name: str, strengths: Floats, scores: Floats) -> None:
        rows = rows & ~flagged
        family[rows], strength[rows], score[rows] = list(KINDS).index(name), strengths[rows], scores[rows]
        flagged[rows] = True

    if listed is not None:
        add(listed, INDICATOR, np.ones_like(score), np.ones_like(score))
    if calibration and ANOMALY in thresholds:
        unusual = calibration.normal.anomaly_scores(scored.view.features, scored.table)
        limit = thresholds[ANOMALY]
        add(unusual > limit, ANOMALY, unusual, unusual / (unusual + limit))

    at = np.flatnonzero(flagged)
    return _places(scored.table, at).with_columns(
        at=pl.Series(at, dtype=pl.UInt32),
        family=pl.Series(list(KINDS), dtype=FAMILY).gather(family[at]),
        strength=strength[at],
        score=score[at],
    )


def _places(table: pl.DataFrame, at: NDArray[np.intp]) -> pl.DataFrame:
    types = {"src_ip": pl.String, "dst_ip": pl.String, "dst_port": pl.Int32, "duration": pl.Float64}
    start = pl.col("start").dt.epoch("us") if "start" in table.columns else pl.lit(None, pl.Int64)
    places = table.select(
        "row",
        start.fill_null(time.time_ns() // 1000).alias("start"),
        *(name if name in table.columns else pl.lit(None, kind).alias(name) for name, kind in types.items()),
    )[at]
    # Sensors write a flow when it ends, so ends arrive nearly in order where starts do not.
    end = pl.col("start") + (pl.col("duration").fill_null(0) * 1e6).cast(pl.Int64)
    return places.with_columns(end=end, began=pl.col("start") // PERIOD, period=end // PERIOD)
