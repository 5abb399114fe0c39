"""The state of a training: what the federation has learned so far.

Every site and keeper sees the same one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedids.core.errors import FedidsError
from fedids.features.inputs import Floats

_CANDIDATE = "candidate."


@dataclass(frozen=True, eq=False)
class State:
    """The model after `round` rounds.

    `moments` is the server optimiser's [moments, weights], with its momentum first. `carried` is whatever
    else the algorithm keeps between rounds. After an investigation, `candidates` maps each candidate's number
    to its weights, and `weights` are the first candidate's.
    """

    round: int
    weights: Floats
    moments: Floats
    carried: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    candidates: Mapping[int, Floats] = field(default_factory=dict)

    @property
    def all_weights(self) -> Floats:
        """The weights, or a row for each candidate."""
        return (
            np.stack([self.candidates[n] for n in sorted(self.candidates)])
            if self.candidates
            else self.weights
        )

    def to_bytes(self) -> bytes:
        arrays = {**self.carried, "round": self.round, "weights": self.weights, "moments": self.moments}
        arrays |= {f"{_CANDIDATE}{number}": weights for number, weights in self.candidates.items()}
        return save({name: np.array(value, order="C", copy=None) for name, value in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            arrays = load(content)
            names = sorted(name for name in arrays if name.startswith(_CANDIDATE))
            candidates = {int(name.removeprefix(_CANDIDATE)): arrays.pop(name) for name in names}
            number, weights, moments = map(arrays.pop, ("round", "weights", "moments"))
            return cls(int(number), weights, moments, arrays, candidates)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FedidsError(f"a round's state is damaged ({error})") from error


@lru_cache(maxsize=8)
def read_state(content: bytes) -> State:
    """Return a read-only state that all the parties of a process share, since they keep parts of it between
    rounds.
    """
    state = State.from_bytes(content)
    for array in (state.weights, state.moments, *state.carried.values(), *state.candidates.values()):
        array.flags.writeable = False
    return state
