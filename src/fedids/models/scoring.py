"""Scores a stream of flows with a model, without JAX."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fedids.core.errors import FedidsError
from fedids.features.context import DOUBTFUL_PEER, HostContext, is_placed
from fedids.features.inputs import Feature, Floats, encode, features_of
from fedids.features.profile import SensorCheck
from fedids.features.sequences import History
from fedids.flows import Flows, ReadOptions
from fedids.models.folded import FoldedMlp
from fedids.models.model import LEAST_SHARE, Model, View, decide
from fedids.models.trees import revised

_THREADS = ThreadpoolController()
_log = logging.getLogger("fedids")


class UnfitInput(FedidsError):
    """The input lacks too many of the model's features."""


@dataclass(frozen=True)
class Scored:
    """Holds a batch with its host context, its scores, and the `view` of the model that gave them."""

    table: pl.DataFrame
    view: View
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
        self._check = SensorCheck(model.notes.get("profile"))
        self._views: dict[tuple[Feature, ...], View] = {}

    def score(self, flows: Flows) -> Scored:
        return self.score_in_context(replace(flows, table=self.context.extend(flows.table)))

    def score_in_context(self, flows: Flows) -> Scored:
        """Score flows that already have their host context. Where no names are known, no peer is doubtful."""
        table = flows.table
        if self.model.reads_peers and is_placed(table) and DOUBTFUL_PEER not in table:
            table = table.with_columns(pl.lit(0, pl.Float32).alias(DOUBTFUL_PEER))
        offered = features_of(table)
        if offered not in self._views:
            self._views[offered] = self.model.view(usable_features(self.model, offered, flows))
            if self.model.trees and not self._views[offered].trees:
                _log.warning(
                    "%s lacks columns that the site's trees need, so the network scores it alone",
                    flows.source,
                )
        view = self._views[offered]
        for warning in self._check.warnings(flows):
            _log.warning("%s", warning)
        # These products are too small to share out, and idle BLAS threads spin on the reader's cores.
        with _THREADS.limit(limits=1, user_api="blas"):
            probabilities = revised(
                self._probabilities(view, table), view.trees, lambda rows: encode(view.features, table[rows])
            )
        return Scored(table, view, probabilities, *decide(probabilities), self.model.classes)

    def _probabilities(self, view: View, table: pl.DataFrame) -> Floats:
        if FoldedMlp.fits(view):
            return FoldedMlp.of(view).probabilities(table)
        if view.ensemble and FoldedMlp.fits(view.candidates[0]):
            return view.ensemble.union([FoldedMlp.of(one).probabilities(table) for one in view.candidates])
        inputs = view.scaling.apply(encode(view.features, table))
        if self.model.architecture.reads_sequences:
            return view.probabilities(*self._history.extend(table, inputs))
        return view.probabilities(inputs)


def read_ahead(batches: Iterable[Flows], ahead: int = 2) -> Iterator[Flows]:
    """Yield the batches, while a thread reads so many `ahead` of the one that the caller works on."""
    source = iter(batches)
    with ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, source, None) for _ in range(ahead))
        while (flows := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, source, None))
            yield flows


def with_context(batches: Iterable[Flows]) -> Iterator[Flows]:
    """Yield the batches with their host context, which the reading thread works out, to share the work
    evenly.
    """
    context = HostContext()
    return read_ahead(replace(flows, table=context.extend(flows.table)) for flows in batches)


def usable_features(model: Model, offered: tuple[Feature, ...], flows: Flows) -> tuple[Feature, ...]:
    """Return the features of the training sensor that is most like this input, as far as the input has them.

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
        raise UnfitInput(
            f"{flows.source}: the model cannot score this {flows.format} input, which has only {shared} of "
            f"the {len(sensor)} features that it needs (missing: {listed}). The model knows "
            f"{', '.join(formats) or 'the common record'}; train it with a site that has this format."
        )
    if missing:
        _log.warning(
            "%s is scored without %d of the model's features: %s", flows.source, len(missing), listed
        )
    return tuple(feature for feature in sensor if feature.name in names)


def _by_format(model: Model, sensor: tuple[str, ...]) -> list[list[Feature]]:
    """Split a sensor's features by format, since a site with several formats never saw their columns in one
    row.
    """
    features = [feature for feature in model.features if feature.name in sensor]
    formats = sorted({feature.format for feature in features if feature.format})
    return [[f for f in features if f.format in (None, name)] for name in formats] or [features]


def reading_options(model: Model, options: ReadOptions | None = None) -> ReadOptions:
    """Return options under which a plain table's columns get the types that they had in training."""
    types = {feature.name: not feature.is_number for feature in model.features}
    return replace(options or ReadOptions(), categorical=types)
