"""How a federation trains. Every site sees, and the keepers sign, the same settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedids.learning.strategies import STRATEGIES, Strategy
from fedids.models.model import Labels

_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {"mlp": {}, "cnn-lstm": {"hidden": (32, 32)}}
# Noise is added once a step, so private training takes few steps on large batches.
_PRIVATE_DEFAULTS: dict[str, Any] = {"batch_size": 512, "local_steps": 10}
_PRIVATE_RATES = {"sgd": 1.0, "adam": 0.01}

_MOST_MOMENTUM = 0.85


class Training(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Literal["mlp", "cnn-lstm"] = "mlp"
    hidden: tuple[Annotated[int, Field(ge=1, le=2048)], ...] = Field((128, 64), min_length=1, max_length=8)
    sequence_steps: int = Field(8, ge=2, le=32)
    labels: Labels = "family"
    scaling: Literal["signed-log", "min-max", "standard"] = "signed-log"
    pca: int | None = Field(None, ge=1)

    rounds: int = Field(60, ge=1, le=100_000)
    strategy: str = "scaffold"
    server_rate: float = Field(1.0, gt=0)
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = 0.0

    optimiser: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = Field(0.1, gt=0)
    schedule: Literal["decay", "constant"] = "decay"
    batch_size: int = Field(128, ge=1, le=16_384)
    local_steps: int | None = Field(None, ge=1, le=10_000_000)
    local_epochs: float | None = Field(None, gt=0, le=1000)
    gradient_clip: float = Field(4.0, gt=0)
    proximal: float = Field(0.0, ge=0)
    weight_decay: float = Field(0.0, ge=0)

    personalisation: Literal["tune", "fedper", "off"] = "tune"

    epsilon: float | None = Field(None, ge=0.3, le=1000)
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    row_clip: float = Field(1.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        strategy = str(given.get("strategy", "scaffold"))
        if strategy not in STRATEGIES:
            raise ValueError(f"there is no strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
        defaults = {**STRATEGIES[strategy].defaults, **_MODEL_DEFAULTS.get(str(given.get("model")), {})}
        optimiser = given.get("optimiser", defaults.get("optimiser", "sgd"))
        if optimiser != defaults.get("optimiser", "sgd"):
            defaults["learning_rate"] = 0.003 if optimiser == "adam" else 0.1
        if given.get("epsilon") is not None:
            defaults |= {**_PRIVATE_DEFAULTS, "learning_rate": _PRIVATE_RATES.get(str(optimiser), 1.0)}
        if given.get("local_epochs") is not None:
            defaults.pop("local_steps", None)
        return defaults | given

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        private = self.epsilon is not None
        conflicts = {
            "local_steps and local_epochs both set the length of a round; give one": self.local_steps
            and self.local_epochs,
            f"{self.strategy} reads gradients from the updates, which needs optimiser = 'sgd'": (
                self.rule.control_variates and self.optimiser != "sgd"
            ),
            "the CNN-LSTM takes two hidden sizes: convolution channels and LSTM units": (
                self.model == "cnn-lstm" and len(self.hidden) != 2
            ),
            "pca works on standardised inputs; set scaling = 'standard'": self.pca
            and self.scaling != "standard",
            f"scaling = '{self.scaling}' uses statistics that epsilon does not cover; use 'signed-log'": (
                private and self.scaling != "signed-log"
            ),
            "labels = 'own' sends label names that epsilon does not cover; use 'family' or 'binary'": (
                private and self.labels == "own"
            ),
        }
        for reason, holds in conflicts.items():
            if holds:
                raise ValueError(reason)
        return self

    @property
    def rule(self) -> Strategy:
        return STRATEGIES[self.strategy]

    def momentum_for(self, sites: float) -> float:
        """The server momentum of weights that are averaged over so many sites.

        Averaging dilutes what one site alone knows, and momentum restores it. With few sites there is little
        to restore, and momentum only amplifies their noise.
        """
        if self.server_momentum != "auto":
            return self.server_momentum
        return min(_MOST_MOMENTUM, max(0.0, 1 - 1.5 / sites))

    def rate_after(self, rounds_done: int) -> float:
        """The local learning rate: under "decay", steady for half of the rounds and then falling."""
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * min(1.0, max(2 * (1 - rounds_done / self.rounds), 2 / self.rounds))
