"""A trained model, with everything that scoring needs, and its view for one sensor."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.context import DOUBTFUL_PEER
from fedids.features.families import family_of
from fedids.features.inputs import Feature, Floats, Integers, positions
from fedids.features.scaling import Scaling
from fedids.features.sequences import gather
from fedids.models.ensemble import Ensemble
from fedids.models.networks import Architecture
from fedids.models.trees import Trees

BENIGN = "benign"
Labels = Literal["family", "binary", "own"]

# Below this share of a training sensor's features, the model would be guessing.
LEAST_SHARE = 0.7
# A pass takes this many rows, so that the activations stay in the processor's cache.
_PASS_ROWS = 2048


def _class_of(label: str, labels: Labels) -> str | None:
    """Return the class that a data set's label trains, or None if the row counts as unlabelled."""
    family = family_of(label)
    if family is None or family == BENIGN or labels == "family":
        return family
    return "attack" if labels == "binary" else label


def class_names(labels: pl.Series, kind: Labels) -> pl.Series:
    """Return each row's class, or null where it is unlabelled."""
    names = {label: _class_of(label, kind) for label in labels.drop_nulls().unique()}
    return labels.replace_strict(names, default=None, return_dtype=pl.String)


@dataclass(frozen=True, eq=False)
class Model:
    """`classes[0]` is benign. `sensors` lists the feature names of each kind of site that trained it.

    `notes` (JSON) and `extras` (arrays) carry provenance and a site's calibration. `trees` are the stages
    in which a site revises the network's answers. The result of an investigation is an `ensemble`, which
    scores in place of `weights`.
    """

    features: tuple[Feature, ...]
    sensors: tuple[tuple[str, ...], ...]
    classes: tuple[str, ...]
    labels: Labels
    architecture: Architecture
    scaling: Scaling
    weights: Floats
    notes: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    trees: tuple[Trees, ...] = ()
    ensemble: Ensemble | None = None

    @property
    def trained_on(self) -> list[str] | None:
        """The classes that the model had rows of. A deployed federation's model does not say."""
        classes: list[str] | None = self.notes.get("trained_on", self.notes.get("known_classes"))
        return classes

    @property
    def all_weights(self) -> Floats:
        """The weights, or a row for each candidate."""
        return self.ensemble.weights if self.ensemble else self.weights

    @cached_property
    def reads_peers(self) -> bool:
        """Whether one of the model's inputs comes from the peers' names."""
        return any(feature.name == DOUBTFUL_PEER for feature in self.features)

    def description(self) -> dict[str, Any]:
        return {
            "features": [asdict(feature) for feature in self.features],
            "sensors": self.sensors,
            "classes": self.classes,
            "labels": self.labels,
            "architecture": asdict(self.architecture),
            "notes": self.notes,
        }

    def tensors(self) -> dict[str, NDArray[Any]]:
        tensors = {
            **self.architecture.unflatten(self.weights),
            **{f"scaling.{name}": array for name, array in vars(self.scaling).items() if array is not None},
            **{f"extras.{name}": array for name, array in self.extras.items()},
        }
        if self.ensemble:
            tensors |= {f"ensemble.{name}": array for name, array in vars(self.ensemble).items()}
        for stage, trees in enumerate(self.trees):
            tensors |= {f"trees.{stage}.{name}": array for name, array in trees.tensors().items()}
        return {name: np.ascontiguousarray(array) for name, array in tensors.items()}

    @cached_property
    def hash(self) -> str:
        """SHA-256 of all that the model holds, calibration included."""
        digest = hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode())
        for name, array in sorted(self.tensors().items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()

    def with_notes(self, **notes: Any) -> Self:
        return replace(self, notes={**self.notes, **notes})

    def view(self, features: Sequence[Feature]) -> "View":
        """Return the model as it applies to a sensor that has only `features`."""
        inputs = positions(features, self.features)
        scaling = self.scaling.of(inputs)
        trees = tuple(stage.on(inputs) for stage in self.trees) if self._trees_can_read(features) else ()
        if scaling.projection is not None:
            inputs = np.arange(scaling.width)
        common, predictor = self._common(features), Predictor(self.architecture, self.weights, inputs)
        if self.ensemble:
            alone = (replace(self, weights=own, trees=(), ensemble=None) for own in self.ensemble.weights)
            candidates = tuple(model.view(features) for model in alone)
            return View(tuple(features), scaling, predictor, trees, None, self.ensemble, candidates)
        return View(
            tuple(features),
            scaling,
            predictor,
            trees,
            replace(self, trees=()).view(common) if len(common) < len(features) else None,
        )

    def _common(self, features: Sequence[Feature]) -> Sequence[Feature]:
        """Return the features without the columns of each format that the network has also learned to do
        without.

        Where the sites had several sensors, a format's columns tell the network which site a flow is from.
        That can pass for a sign that the flow is benign, and hide what was learned at another sensor.
        """
        formats = {feature.name: feature.format for feature in self.features}
        bare = any(not any(map(formats.get, sensor)) for sensor in self.sensors)
        if len(set(formats.values()) - {None}) + bare < 2 or not self.scaling.log.any():
            return features
        optional = {name for name in set(formats.values()) if name and can_do_without(name, features)}
        return [feature for feature in features if feature.format not in optional]

    def _trees_can_read(self, features: Sequence[Feature]) -> bool:
        """Return whether the trees can score this sensor. They know only their own site's sensors."""
        owners = np.repeat(np.arange(len(self.features)), [feature.width for feature in self.features])
        used = {self.features[owner] for stage in self.trees for owner in owners[stage.forest.used_inputs]}
        formats = {feature.format for feature in used if feature.format} or {None}
        return any({f for f in used if f.format in (None, name)} <= set(features) for name in formats)


def can_do_without(format_name: str, features: Sequence[Feature]) -> bool:
    """Return whether a format's own columns are optional: the other features have host context, or are the
    most.
    """
    common = [feature.name for feature in features if not feature.format]
    own = sum(feature.format == format_name for feature in features)
    has_context = any(name.startswith("host.") for name in common)
    return has_context or len(common) >= LEAST_SHARE * (len(common) + own)


class Predictor:
    """Runs a network on the given `inputs` only, as if the others were zero."""

    def __init__(self, architecture: Architecture, weights: Floats, inputs: Integers) -> None:
        self.architecture = architecture
        self.weights = architecture.unflatten(weights)
        self.weights["input.weight"] = self.weights["input.weight"][inputs]
        self.step_of_input = architecture.step_of_input[inputs]

    def probabilities(self, inputs: Floats, rows: Integers | None = None) -> Floats:
        """Return [rows, classes] from scaled inputs.

        If given, `rows` selects row numbers, or sequences of them.
        """
        count = len(inputs if rows is None else rows)
        logits = np.empty((self.architecture.classes, count), np.float32)
        for start in range(0, count, _PASS_ROWS):
            part = slice(start, start + _PASS_ROWS)
            batch = inputs[part] if rows is None else gather(inputs, rows[part])
            logits[:, part] = self.architecture.logits(np, self.weights, batch, self.step_of_input).T
        return softmax(logits)


def softmax(logits: Floats) -> Floats:
    """Return probabilities [rows, classes] from `logits` [classes, rows], which are overwritten."""
    logits -= logits.max(axis=0)
    np.exp(logits, out=logits)
    logits /= sum(logits)  # NumPy's own sum rounds differently for a single flow.
    return logits.T


@dataclass(frozen=True, eq=False)
class View:
    """A model as it applies to one sensor's features.

    `common` is a second view without the format's own columns, which may add an alarm but not veto one.
    `candidates` are the views of an `ensemble`'s candidates.
    """

    features: tuple[Feature, ...]
    scaling: Scaling
    predictor: Predictor
    trees: tuple[Trees, ...]
    common: "View | None"
    ensemble: Ensemble | None = None
    candidates: "tuple[View, ...]" = ()

    def probabilities(self, inputs: Floats, rows: Integers | None = None) -> Floats:
        """Return the network's probabilities, before any trees.

        The arguments are those of `Predictor.probabilities`.
        """
        if self.ensemble:
            return self.ensemble.union([view.probabilities(inputs, rows) for view in self.candidates])
        whole = self.predictor.probabilities(inputs, rows)
        if self.common is None:
            return whole
        fewer = inputs[:, positions(self.common.features, self.features)]
        return less_benign(whole, self.common.probabilities(fewer, rows))


def less_benign(first: Floats, second: Floats) -> Floats:
    """Return, for each flow, whichever of the two sets of probabilities gives less to benign."""
    return np.where(second[:, 0] < first[:, 0], second.T, first.T).T


def decide(probabilities: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Return each flow's attack score and class.

    It is benign up to a score of one half, and else the likeliest attack.
    """
    score = 1 - probabilities[:, 0]
    classes = np.zeros(len(score), np.intp)
    flagged = np.flatnonzero(score > 0.5)
    classes[flagged] = 1 + probabilities[flagged, 1:].argmax(axis=1)
    return score, classes
