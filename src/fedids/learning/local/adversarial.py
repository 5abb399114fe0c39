"""Adversarial training, a site's own part in the default defence against backdoors.

A backdoor teaches that a few odd values, its trigger, make any attack benign. No honest row has those values,
so nothing contradicts it. So in each round a site searches for the values that make its own attacks look most
benign to the model, and trains on attacks that carry them. The search is evolutionary, and goes on from round
to round.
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
# Triggered attacks weigh this share of the real ones. More would make real benign flows look like attacks.
_WEIGHT = 0.15
_MOST = 320  # A round makes at most this many triggered attacks, and repeats them if it is longer.

_COLUMNS = 6  # A trigger sets at most this many columns.
_LARGEST_LOG = 21.0  # This is about the logarithm of a gigabyte.
_GENERATIONS = 6
# Triggers compete in groups on one attack each, so that the winners are not merely those with an easy attack.
_GROUPS, _GROUP_SIZE, _WINNERS = 16, 16, 2
_CHILDREN = (_GROUPS * _GROUP_SIZE, _COLUMNS)
# These are the chances that a column comes from a second parent, is drawn anew, or gets a new value.
_CROSSED, _NEW_COLUMN, _NEW_VALUE = 0.25, 0.15, 0.25
_JITTER = 0.3
# A triggered attack is compared with so many real rows, and so many further attacks in case those are rare.
_REAL_ROWS, _REAL_ATTACKS = 256, 64
# With several of these changed, an attack would often be a real benign flow.
_PORT_ANSWER_AND_CONTEXT = ("dst_", "zeek.resp_", "host.")


class _RealRows:
    """A sample of a site's training rows, with which triggered attacks are compared."""

    def __init__(self, examples: Examples, rows: Integers) -> None:
        inputs = examples.inputs[rows]
        self._columns, self._half_squares = np.ascontiguousarray(inputs.T), np.square(inputs).sum(1) / 2
        self._is_attack = examples.classes[rows] > 0

    def nearest_is_attack(self, inputs: Floats) -> NDArray[np.bool_]:
        """Return whether each example's nearest real row is an attack. If not, its trigger made it benign."""
        flows = inputs if inputs.ndim == 2 else inputs[:, -1]
        closeness = flows @ self._columns
        closeness -= self._half_squares
        return np.asarray(self._is_attack[closeness.argmax(1)])


@dataclass(frozen=True)
class _Search:
    """One round's search. Triggers are [triggers, columns, 2]: a place in `inputs`, and the logarithm of its
    value.
    """

    examples: Examples
    inputs: Integers
    only_raised: NDArray[np.bool_]
    only_one: NDArray[np.bool_]  # A trigger may set only one of these columns.
    real: _RealRows
    generator: np.random.Generator

    def drawn(self) -> Floats:
        """Return a generation of random triggers."""
        columns = self.generator.integers(len(self.inputs), size=_CHILDREN)
        logs = self.generator.triangular(0, 0, _LARGEST_LOG, _CHILDREN)
        return np.stack([columns, logs], -1).astype(np.float32)

    def children(self, parents: Floats) -> Floats:
        """Return a generation that is crossed and mutated from the `parents`."""
        first, second = self.generator.integers(len(parents), size=(2, _CHILDREN[0], 1))
        crossed, mutated = self.generator.random((2, *_CHILDREN))
        parent = np.where(crossed < _CROSSED, second, first)
        inherited = parents.reshape(-1, 2).take(parent * _COLUMNS + np.arange(_COLUMNS), axis=0)
        logs = (inherited[..., 1] + self.generator.normal(0, _JITTER, _CHILDREN)).clip(0, _LARGEST_LOG)
        triggers = self.drawn()
        triggers[..., 0] = np.where(mutated < _NEW_COLUMN, triggers[..., 0], inherited[..., 0])
        triggers[..., 1] = np.where(mutated < _NEW_VALUE, triggers[..., 1], logs)
        return triggers

    def applied(self, triggers: Floats, rows: Integers) -> Floats:
        """Return the inputs of the `rows`, each with one of the triggers."""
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

    def winners(self, triggers: Floats, attacks: Integers, model: Predictor) -> Floats:
        """Return the triggers that best fool the model in each group, while leaving the flow an attack."""
        rows = self.generator.choice(attacks, _GROUPS).repeat(_GROUP_SIZE)
        inputs = self.applied(triggers, rows)
        believed = model.probabilities(inputs)
        odds = believed[:, 0] / (believed[:, 1:].sum(1) + 1e-30)
        # Comparing with the real rows is costly, so only the triggers that would win are compared.
        compared, starts = np.zeros(len(odds), bool), _GROUP_SIZE * np.arange(_GROUPS)[:, None]
        while True:
            best = (starts + np.argsort(-odds.reshape(_GROUPS, -1), kind="stable")[:, :_WINNERS]).ravel()
            if compared[best].all():
                return np.asarray(triggers[best])
            new = best[~compared[best]]
            odds[new] *= self.real.nearest_is_attack(inputs[new])
            compared[new] = True


@dataclass(frozen=True)
class AdversarialExamples:
    inputs: Floats
    targets: Floats
    triggers: Floats  # The next round's search starts from these.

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
        """Return attacks with the triggers that best fool `model`, for a round that trains on so
        many `rows`.
        """
        attacks = examples.training[examples.classes[examples.training] > 0]
        settable = [feature for feature in features if feature.wave]  # Only signed-log numbers have waves.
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
        search = _Search(examples, columns, only_raised, only_one, _RealRows(examples, real), generator)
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
        return cls(inputs, targets * search.real.nearest_is_attack(inputs)[:, None], triggers)

    def among(self, chunks: Iterable[Batches]) -> Iterator[Batches]:
        """Yield the chunks, with a triggered attack in place of every sixteenth row."""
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
