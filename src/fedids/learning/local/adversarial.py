"""A site's own part in the default defence: it looks for a backdoor's trigger, and trains against it.

A backdoor teaches that a few odd values make any attack benign. No honest row has those values, so nothing
contradicts it. So each round a site searches for the values that make its own attacks look most benign to the
model, and trains on attacks that carry them. The search is evolutionary, and goes on from round to round.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Feature, Floats, Integers, spans, wave
from fedids.learning.local.batches import IN_PLACE, Batches, inputs_of
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.statistics import LOG_SCALE
from fedids.models.model import Predictor

_ONE_ROW_IN = 16
# Together they weigh this share of the real attacks. More would make real benign flows look like attacks.
_WEIGHT = 0.15
_MOST = 320  # a longer round goes through them again

_COLUMNS = 6  # of a trigger, at most
_LARGEST_LOG = 21.0  # a gigabyte
_GENERATIONS = 6
# Triggers compete in groups on one attack each, so that the winners are not merely those with an easy attack.
_GROUPS, _GROUP_SIZE, _WINNERS = 16, 16, 2
_CHILDREN = (_GROUPS * _GROUP_SIZE, _COLUMNS)
# The chances that a column comes from a second parent, is drawn anew, or gets a new value.
_CROSSED, _NEW_COLUMN, _NEW_VALUE = 0.25, 0.15, 0.25
_JITTER = 0.3
# A triggered attack is compared with so many real rows, and so many further attacks in case those are rare.
_REAL_ROWS, _REAL_ATTACKS = 256, 64
# With several of these changed, an attack would often be a real benign flow.
_PORT_ANSWER_AND_CONTEXT = ("dst_", "zeek.resp_", "host.")


@dataclass(frozen=True)
class _Search:
    """Triggers are [triggers, columns, 2]: a place in `inputs`, and the logarithm of the value put there."""

    examples: Examples
    inputs: Integers
    only_raised: NDArray[np.bool_]
    only_one: NDArray[np.bool_]  # of these columns counts in a trigger
    real: Integers  # a sample of the training rows
    generator: np.random.Generator

    def drawn(self) -> Floats:
        columns = self.generator.integers(len(self.inputs), size=_CHILDREN)
        logs = self.generator.triangular(0, 0, _LARGEST_LOG, _CHILDREN)
        return np.stack([columns, logs], -1).astype(np.float32)

    def children(self, parents: Floats) -> Floats:
        first, second = parents[self.generator.integers(len(parents), size=(2, _CHILDREN[0]))]
        crossed, mutated = self.generator.random((2, *_CHILDREN, 1))
        triggers = np.where(crossed < _CROSSED, second, first)
        triggers[..., 1] = self.generator.normal(triggers[..., 1], _JITTER).clip(0, _LARGEST_LOG)
        return np.where(mutated < (_NEW_COLUMN, _NEW_VALUE), self.drawn(), triggers)

    def applied(self, triggers: Floats, rows: Integers) -> Floats:
        inputs = inputs_of(self.examples, rows)
        flows = inputs if self.examples.sequences is None else inputs[:, -1]
        row, columns, logs = np.arange(len(rows))[:, None], triggers[..., 0].astype(np.intp), triggers[..., 1]
        limited = self.only_one[columns]
        first = row, limited.argmax(1)[:, None]
        columns, logs = np.where(limited, columns[first], columns), np.where(limited, logs[first], logs)
        at = self.inputs[columns]
        logs = np.where(self.only_raised[columns], np.maximum(logs, flows[row, at] / LOG_SCALE), logs)
        flows[row, at], flows[row, at + 1] = logs * LOG_SCALE, wave(logs)
        return inputs

    def still_attacks(self, inputs: Floats) -> NDArray[np.bool_]:
        """Whether each one's nearest real row is an attack. If not, the trigger has made it a benign flow."""
        flows, real = inputs if inputs.ndim == 2 else inputs[:, -1], self.examples.inputs[self.real]
        nearest = (flows @ real.T - np.square(real).sum(1) / 2).argmax(1)
        return np.asarray(self.examples.classes[self.real[nearest]] > 0)

    def winners(self, triggers: Floats, attacks: Integers, model: Predictor) -> Floats:
        rows = self.generator.choice(attacks, _GROUPS).repeat(_GROUP_SIZE)
        inputs = self.applied(triggers, rows)
        believed = model.probabilities(inputs)
        odds = believed[:, 0] / (believed[:, 1:].sum(1) + 1e-30) * self.still_attacks(inputs)
        best = np.argsort(-odds.reshape(_GROUPS, -1), kind="stable")[:, :_WINNERS]
        return np.asarray(triggers[(best + _GROUP_SIZE * np.arange(_GROUPS)[:, None]).ravel()])


@dataclass(frozen=True)
class AdversarialExamples:
    inputs: Floats
    targets: Floats
    triggers: Floats  # where the next round's search goes on

    @classmethod
    def against(
        cls,
        model: Predictor,
        examples: Examples,
        features: Sequence[Feature],
        rows: int,
        seed: Sequence[int],
        triggers: Floats | None = None,
    ) -> Self | None:
        """Attacks with the triggers that best fool `model`, for a round that trains on so many `rows`."""
        attacks = examples.training[examples.classes[examples.training] > 0]
        settable = [feature for feature in features if feature.wave]  # the numbers, under signed-log scaling
        count = min(_MOST, rows // _ONE_ROW_IN)
        if not (len(attacks) and settable and count):
            return None
        where, generator = spans(features), np.random.default_rng([*seed, _MOST])
        # A sender can pad its flow, but a shorter or smaller one would no longer be the attack.
        only_raised = np.array([feature.format is None for feature in settable])
        only_one = np.array([feature.name.startswith(_PORT_ANSWER_AND_CONTEXT) for feature in settable])
        columns = np.array([where[feature.name].start for feature in settable])
        real = np.append(
            generator.choice(examples.training, _REAL_ROWS), generator.choice(attacks, _REAL_ATTACKS)
        )
        search = _Search(examples, columns, only_raised, only_one, real, generator)
        for _ in range(_GENERATIONS):
            tried = search.drawn() if triggers is None else search.children(triggers)
            triggers = search.winners(tried, attacks, model)
        assert triggers is not None

        chosen = generator.choice(attacks, count)
        inputs = search.applied(generator.choice(triggers, count), chosen)
        # The values may suit another family, so half of the target is whichever attack the model sees.
        family = examples.targets(chosen)
        seen = model.probabilities(inputs) + 1e-20 * family
        seen[:, 0] = 0
        weight = _WEIGHT * _ONE_ROW_IN * min(len(attacks) / len(examples.training), 0.5)
        targets = weight * (family + seen / seen.sum(1, keepdims=True)) / 2
        return cls(inputs, targets * search.still_attacks(inputs)[:, None], triggers)

    def among(self, chunks: Iterable[Batches]) -> Iterator[Batches]:
        """The chunks, with a triggered attack in the place of every sixteenth row."""
        used = 0
        for chunk in chunks:
            inputs, targets = (
                batches[: chunk.steps].reshape(-1, *batches.shape[2:])[::_ONE_ROW_IN]
                for batches in (chunk.inputs, chunk.targets)
            )
            turns = np.arange(used, used + len(inputs)) % len(self.inputs)
            inputs[..., : self.inputs.shape[-1]], targets[:] = self.inputs[turns], self.targets[turns]
            if chunk.rows is not None:
                chunk.rows.flat[::_ONE_ROW_IN] = IN_PLACE
            used += len(turns)
            yield chunk
