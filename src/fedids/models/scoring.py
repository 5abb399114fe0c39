"""Scoring a stream of flows on NumPy."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.errors import FedidsError
from fedids.features.context import HostContext
from fedids.features.inputs import Feature, Floats, encode, features_of
from fedids.features.sequences import History
from fedids.flows import Flows, ReadOptions
from fedids.models.model import Model, View, decide

# Below this share of a training sensor's features, the model would be guessing.
LEAST_SHARE = 0.7

_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class Scored:
    """A batch with its host context, the `view` of the model that scored it, and that view's scaled inputs."""

    table: pl.DataFrame
    view: View
    inputs: Floats
    probabilities: Floats
    score: Floats
    predicted: NDArray[np.intp]
    classes: tuple[str, ...]

    @property
    def attack(self) -> NDArray[np.bool_]:
        return self.predicted > 0

    @property
    def family(self) -> pl.Series:
        return pl.Series("family", self.classes).gather(self.predicted)


class Scorer:
    """Scores batches in arrival order. How a stream is cut into batches does not change a score."""

    def __init__(self, model: Model, context: HostContext | None = None) -> None:
        self.model = model
        self.context = context or HostContext()
        self._history = History(model.architecture.steps)
        self._views: dict[tuple[Feature, ...], View] = {}

    def score(self, flows: Flows) -> Scored:
        table = self.context.extend(flows.table)
        offered = features_of(table)
        if offered not in self._views:
            self._views[offered] = self.model.view(usable_features(self.model, offered, flows))
        view = self._views[offered]
        inputs = view.scaling.apply(encode(view.features, table))
        if self.model.architecture.reads_sequences:
            probabilities = view.predictor.probabilities(*self._history.extend(table, inputs))
        else:
            probabilities = view.predictor.probabilities(inputs)
        return Scored(table, view, inputs, probabilities, *decide(probabilities), self.model.classes)


def usable_features(model: Model, offered: tuple[Feature, ...], flows: Flows) -> tuple[Feature, ...]:
    """The features of the training sensor that is most like this input, as far as the input has them.

    The network has only seen inputs in the combinations that its sites had, so no others are mixed in.
    """
    names = {feature.name for feature in offered}
    sensors = [kind for sensor in model.sensors for kind in _by_format(model, sensor)]

    def fit(sensor: list[Feature]) -> tuple[bool, int, float]:
        shared = sum(feature.name in names for feature in sensor)
        return shared / len(sensor) >= LEAST_SHARE, shared, shared / len(sensor)

    sensor = max(sensors, key=fit)
    enough, shared, _ = fit(sensor)
    missing = [feature.name for feature in sensor if feature.name not in names]
    listed = ", ".join(missing[:4]) + (", ..." if len(missing) > 4 else "")
    if not enough:
        formats = sorted({feature.format for kind in sensors for feature in kind if feature.format})
        raise FedidsError(
            f"{flows.source}: the model cannot score this {flows.format} input, which has only {shared} of the "
            f"{len(sensor)} features that it needs (missing: {listed}). The model knows "
            f"{', '.join(formats) or 'the common record'}; train it with a site that has this format."
        )
    if missing:
        _log.warning(
            "%s is scored without %d of the model's features: %s", flows.source, len(missing), listed
        )
    return tuple(feature for feature in sensor if feature.name in names)


def _by_format(model: Model, sensor: tuple[str, ...]) -> list[list[Feature]]:
    """A site that trained on several formats saw each one's columns apart."""
    features = [feature for feature in model.features if feature.name in sensor]
    formats = sorted({feature.format for feature in features if feature.format})
    return [[f for f in features if f.format in (None, name)] for name in formats] or [features]


def reading_options(model: Model, options: ReadOptions | None = None) -> ReadOptions:
    """Options under which a plain table's columns get the types that they had in training."""
    types = {feature.name: not feature.is_number for feature in model.features}
    return replace(options or ReadOptions(), categorical=types)
