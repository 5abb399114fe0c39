"""A site's own part in the default defence: it trains on its attacks padded, and still calls them attacks.

A backdoor teaches that some odd values make any attack benign. No honest row has those values, so nothing
contradicts it. The values that any sender can set are a flow's length and size, so sites contradict those.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedids.features.inputs import Feature, Floats, spans, wave
from fedids.learning.batches import Batches, inputs_of
from fedids.learning.examples import Examples
from fedids.learning.statistics import LOG_SCALE
from fedids.models.model import Predictor

# The logarithm of the most padding: a day, a million packets, a gigabyte.
_LARGEST = {"duration": 11.5, "src_packets": 14.0, "src_bytes": 21.0}
_CHANCE = 0.8  # of each being padded, where there are several
_ONE_ROW_IN = 16
# Together they weigh this share of the real attacks. More would make long benign flows look like attacks.
_WEIGHT = 0.5
_MOST = 320  # a longer round goes through them again
_TRIES_FOR_EACH = 4


@dataclass(frozen=True)
class AdversarialExamples:
    inputs: Floats
    targets: Floats

    @classmethod
    def against(
        cls, model: Predictor, examples: Examples, features: Sequence[Feature], rows: int, seed: Sequence[int]
    ) -> Self | None:
        """Of many tries, those that `model` finds most benign, for a round that trains on so many `rows`."""
        attacks = examples.training[examples.classes[examples.training] > 0]
        # Only signed-log scaling has waves, and only under it is an input's meaning known here.
        names = [feature.name for feature in features if feature.wave and feature.name in _LARGEST]
        count = min(_MOST, rows // _ONE_ROW_IN)
        if not (len(attacks) and names and count):
            return None
        generator = np.random.default_rng([*seed, _MOST])
        tried = generator.choice(attacks, _TRIES_FOR_EACH * count)
        inputs = inputs_of(examples, tried)
        flows, where = inputs if examples.sequences is None else inputs[:, -1], spans(features)
        for name in names:
            logs = generator.uniform(0, _LARGEST[name], len(tried))
            logs *= generator.random(len(tried)) < (_CHANCE if len(names) > 1 else 1)
            padded = np.maximum(logs.astype(np.float32), flows[:, where[name].start] / LOG_SCALE)
            flows[:, where[name]] = np.column_stack([padded * LOG_SCALE, wave(padded)])

        believed = model.probabilities(inputs)
        best = generator.permutation(np.argsort(-believed[:, 0], kind="stable")[:count])
        # Padding may suit another family, so half of the target is whichever attack the model sees.
        family = examples.targets(tried[best])
        seen = believed[best] + 1e-20 * family
        seen[:, 0] = 0
        weight = _WEIGHT * _ONE_ROW_IN * min(len(attacks) / len(examples.training), 0.5)
        return cls(inputs[best], weight * (family + seen / seen.sum(1, keepdims=True)) / 2)

    def among(self, chunks: Iterable[Batches]) -> Iterator[Batches]:
        """The chunks, with a padded attack in the place of every sixteenth row."""
        used = 0
        for chunk in chunks:
            inputs, targets = (
                batches[: chunk.steps].reshape(-1, *batches.shape[2:])[::_ONE_ROW_IN]
                for batches in (chunk.inputs, chunk.targets)
            )
            turns = np.arange(used, used + len(inputs)) % len(self.inputs)
            inputs[..., : self.inputs.shape[-1]], targets[:] = self.inputs[turns], self.targets[turns]
            used += len(turns)
            yield chunk
