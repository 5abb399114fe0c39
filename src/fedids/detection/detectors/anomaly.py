"""The detector of flows that lie far from the site's calibrated baseline. It needs no training on attacks."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedids.detection.detector import Batch, Finding
from fedids.detection.incidents.families import ANOMALY, KINDS
from fedids.detection.incidents.incident import Driver
from fedids.detection.incidents.severity import strength_of
from fedids.detection.limits import FLOWS_TO_A_PEER
from fedids.detection.model.explanation import drivers


def detect(batch: Batch) -> Iterator[Finding]:
    if batch.scored is None or batch.calibration is None or ANOMALY not in batch.calibration.thresholds:
        return
    usual, limit = batch.calibration.normal, batch.calibration.thresholds[ANOMALY]
    features = batch.scored.view.features
    scores = usual.anomaly_scores(features, batch.table)
    flagged = np.flatnonzero(
        (scores > limit) & ~(batch.contacts["found"] | batch.contacts["one_way"]).to_numpy()
    )
    rank = scores[flagged]

    def explain(table: pl.DataFrame) -> list[tuple[Driver, ...]]:
        return drivers(features, usual, table, np.column_stack([usual.surprise(f, table) for f in features]))

    yield Finding(
        family=ANOMALY,
        title=KINDS[ANOMALY].title,
        text="far from this site's normal traffic",
        strength=strength_of(KINDS[ANOMALY].severity),
        flows=batch.contacts[flagged].with_columns(score=rank / (rank + limit), rank=rank),
        least_flows=FLOWS_TO_A_PEER,
        explain=explain,
    )
