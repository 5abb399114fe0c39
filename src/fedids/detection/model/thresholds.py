"""The thresholds that a calibration sets on a model's scores, and the limits that no budget may pass."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from fedids.core.storage import check_format_version
from fedids.detection.incidents.families import ANOMALY
from fedids.detection.model.baseline import Baseline
from fedids.models.model import Model

FORMAT_VERSION = 1
# The classifier ranks a flow by minus the logarithm of its probability of being benign, which still tells
# apart flows that all score 1.
EVEN_ODDS, LIKELY = math.log(2), math.log(4)
# Evidence is strong if the classifier is 95% confident, or one number lies ten spreads above its normal
# range.
CONFIDENT, GROSS_ANOMALY = math.log(20), 100.0


def highest_threshold(family: str) -> float:
    return GROSS_ANOMALY if family == ANOMALY else CONFIDENT


@dataclass(frozen=True)
class Calibration:
    """A site's thresholds, by family and on the anomaly score, and what they were set from."""

    incidents_per_day: float
    days: float
    flows: int
    thresholds: Mapping[str, float]
    normal: Baseline
    incidents: Mapping[str, int]
    """The number of incidents that the thresholds give on the calibration logs, by family."""

    @classmethod
    def of(cls, model: Model) -> Self | None:
        if "calibration" not in model.notes:
            return None
        notes = dict(model.notes["calibration"])
        check_format_version("the model's calibration", notes.pop("format_version"), FORMAT_VERSION)
        limited = {name: min(value, highest_threshold(name)) for name, value in notes["thresholds"].items()}
        return cls(**{**notes, "thresholds": limited, "normal": Baseline.from_notes(notes["normal"])})

    def notes(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}
