"""Scoring a stream of flows on NumPy."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.errors import FedidsError
from fedids.features.context import HostContext
from fedids.features.inputs import Feature, Floats, encode, features_of
from fedids.features.sequences import History
from fedids.flows import Flows
from fedids.models.model import Model, View, decide

# Below this share of a training sensor's features, the model would be guessing.
_LEAST_SHARE = 0.7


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
    sensor = max(
        model.sensors, key=lambda s: (len(names & set(s)) / len(s) >= _LEAST_SHARE, len(names & set(s)))
    )
    missing = [name for name in sensor if name not in names]
    if len(missing) > (1 - _LEAST_SHARE) * len(sensor):
        formats = sorted({name.split(".")[0] for s in model.sensors for name in s if "." in name} - {"host"})
        raise FedidsError(
            f"{flows.source}: the model cannot score this {flows.format} input, which has only "
            f"{len(sensor) - len(missing)} of the {len(sensor)} features that it learned from "
            f"(missing: {', '.join(missing[:4])}{', ...' if len(missing) > 4 else ''}). It was trained on "
            f"{', '.join(formats) or 'the common record'}; train with a site that has this format."
        )
    return tuple(feature for feature in model.features if feature.name in names and feature.name in sensor)
