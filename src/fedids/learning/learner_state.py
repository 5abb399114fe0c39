"""The state that a site's learner keeps between rounds, and its stored form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from fedids.features.inputs import Floats
from fedids.learning.privacy.accounting import GaussianRelease, PrivacyAccount


def _nothing() -> Floats:
    return np.zeros(0, np.float32)


@dataclass
class LearnerState:
    """A learner's state. The names of its fields are stored.

    `plan` is the digest of the current plan, and `round` is the round of the last state trained from. The
    last update was summed in round `summed_in`, at `credit` times the site's usual weight. `noise` is
    DP-SGD's noise multiplier. `own_weights` and `own_moments` cover the weights that stay at the site.
    `carried` holds the algorithm's arrays, and in an investigation also each candidate's own weights.
    """

    account: PrivacyAccount = field(default_factory=PrivacyAccount)
    delta: float | None = None
    claimed_rows: int = 0
    plan: str = ""
    noise: float = 0.0
    round: int = 0
    credit: float = 0.0
    summed_in: int = 0
    own_weights: Floats = field(default_factory=_nothing)
    own_moments: Floats = field(default_factory=_nothing)
    carried: dict[str, Floats] = field(default_factory=dict)

    @property
    def spent(self) -> float | None:
        return None if self.delta is None else self.account.epsilon(self.delta)

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        rest = {name: value for name, value in vars(self).items() if name not in (*arrays, "carried")}
        text = json.dumps({**rest, "account": [asdict(release) for release in self.account.releases]})
        return save({**self.carried, **arrays, "rest": np.frombuffer(text.encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load(content)
        rest = json.loads(arrays.pop("rest").tobytes())
        rest["account"] = PrivacyAccount(tuple(GaussianRelease(**release) for release in rest["account"]))
        rest |= {name: arrays.pop(name) for name in ("own_weights", "own_moments")}
        return cls(**rest, carried=arrays)
