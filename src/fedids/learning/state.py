"""What a federation has learned so far. Every site and keeper sees the same state."""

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


@dataclass(frozen=True, eq=False)
class State:
    """The model after `round` updates.

    `moments` is [1 or more, weights]: the server optimiser's, with its momentum first. `carried` is whatever
    else the algorithm keeps between rounds.
    """

    round: int
    weights: Floats
    moments: Floats
    carried: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        arrays = {**self.carried, "round": self.round, "weights": self.weights, "moments": self.moments}
        return save({name: np.array(value, order="C", copy=None) for name, value in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            arrays = load(content)
            return cls(int(arrays.pop("round")), arrays.pop("weights"), arrays.pop("moments"), arrays)
        except (SafetensorError, KeyError, TypeError) as error:
            raise FedidsError(f"a round's state is damaged ({error})") from error


@lru_cache(maxsize=8)
def read_state(content: bytes) -> State:
    """One read-only copy for all the parties of a process, which keep parts of it between rounds."""
    state = State.from_bytes(content)
    for array in (state.weights, state.moments, *state.carried.values()):
        array.flags.writeable = False
    return state
