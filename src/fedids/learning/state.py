"""What a federation has learned so far. Every site and keeper sees the same state."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedids.core.errors import FedidsError
from fedids.features.inputs import Floats

NEVER = -1


@dataclass(frozen=True, eq=False)
class State:
    """The model after `round` updates, with what the strategy carries between rounds.

    `moments` is [0 to 2, weights]: the server optimiser's. `control` is the mean control variate, or empty.
    A block's control variates count only the rounds after its entry in `resets`, and `last_seen` gives the
    round in which each site last added to them.
    """

    round: int
    weights: Floats
    moments: Floats
    control: Floats
    resets: NDArray[np.int32]
    last_seen: NDArray[np.int32]

    def to_bytes(self) -> bytes:
        return save({name: np.array(value, order="C", copy=None) for name, value in vars(self).items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            arrays = load(content)
            return cls(round=int(arrays.pop("round")), **arrays)
        except (SafetensorError, KeyError, TypeError) as error:
            raise FedidsError(f"a round's state is damaged ({error})") from error
