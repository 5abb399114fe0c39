"""What a site remembers between rounds."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np
from safetensors.numpy import load, save

from fedids.features.inputs import Floats
from fedids.learning.accounting import GaussianRelease, PrivacyAccount


def _nothing() -> Floats:
    return np.zeros(0, np.float32)


@dataclass
class Memory:
    """`control` is the site's control variate as of the state of `round`. `own_weights` and `own_moments`
    cover the weights that stay at the site. `sent` is the last update and `sent_control` the mean control
    variate that it used; they wait for the `credit` that the update got in round `summed_in`."""

    account: PrivacyAccount = field(default_factory=PrivacyAccount)
    delta: float | None = None
    claimed_rows: int = 0
    plan: str = ""
    noise: float = 0.0
    round: int = 0
    credit: float = 0.0
    summed_in: int = 0
    control: Floats = field(default_factory=_nothing)
    own_weights: Floats = field(default_factory=_nothing)
    own_moments: Floats = field(default_factory=_nothing)
    sent: Floats = field(default_factory=_nothing)
    sent_control: Floats = field(default_factory=_nothing)

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        rest = {name: value for name, value in vars(self).items() if name not in arrays}
        text = json.dumps({**rest, "account": [asdict(release) for release in self.account.releases]})
        return save({**arrays, "rest": np.frombuffer(text.encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load(content)
        rest = json.loads(arrays.pop("rest").tobytes())
        rest["account"] = PrivacyAccount(tuple(GaussianRelease(**release) for release in rest["account"]))
        return cls(**(rest | arrays))
