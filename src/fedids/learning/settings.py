"""The settings of a training. Every site sees the same ones, and the keepers sign them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field, ValidationInfo, model_validator

from fedids.core.plugins import Registry
from fedids.core.records import STORED, Document, Name
from fedids.core.settings import with_options
from fedids.models.model import Labels
from fedids.models.networks import NETWORKS, Network
from fedids.secagg.layout import Layout

# Noise is added once a step, so private training takes few steps on large batches.
_PRIVATE_DEFAULTS: dict[str, Any] = {"batch_size": 512, "local_steps": 10}
_PRIVATE_RATES = {"sgd": 0.7, "adam": 0.01}
# These apply under "auto" momentum. The sites' mean is less noisy than one site, so the server steps further.
_PRIVATE_SERVER = {"server_rate": 2.0, "momentum_limit": 0.6}


class AlgorithmTraits(Protocol):
    """What the settings and the plan need to know of an algorithm. `Algorithm` describes each member."""

    @property
    def defaults(self) -> Mapping[str, Any]: ...

    @property
    def options(self) -> Mapping[str, float]: ...

    equal_steps: bool
    running_totals: bool
    adapts: bool

    def check(self, training: "Training") -> None: ...

    def layout(self, plan: Any) -> Layout: ...


STRATEGIES: Registry[AlgorithmTraits] = Registry("algorithm", {})
"""Maps each name that `strategy` takes to its algorithm. The module `strategies` adds the built-in ones."""


class Training(Document):
    """docs/configuration.md describes each setting."""

    model: Name = "mlp"
    hidden: tuple[Annotated[int, Field(ge=1, le=2048)], ...] = Field((128, 64), min_length=1, max_length=8)
    sequence_steps: int = Field(8, ge=2, le=32)
    labels: Labels = "family"
    scaling: Literal["signed-log", "min-max", "standard"] = "signed-log"
    pca: int | None = Field(None, ge=1)

    rounds: int = Field(60, ge=1, le=100_000)
    strategy: str = Field("scaffold", max_length=64)
    algorithm_options: dict[Name, float] = Field(default_factory=dict)
    server_rate: float = Field(1.0, gt=0)
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = 0.0
    momentum_limit: float = Field(0.85, ge=0, lt=1)  # This bounds the momentum that "auto" chooses.
    absence_limit: float = Field(10.0, ge=1)  # A site may miss this many turns in a row.
    weight_limit: float = Field(1e4, gt=0, le=1e6)  # A larger weight means that training has diverged.

    optimiser: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = Field(0.1, gt=0)
    schedule: Literal["decay", "constant"] = "decay"
    batch_size: int = Field(128, ge=1, le=16_384)
    local_steps: int | None = Field(None, ge=1, le=10_000_000)
    local_epochs: float | None = Field(None, gt=0, le=1000)
    fewest_steps: int = Field(40, ge=1, le=10_000)  # This applies if no length of a round is set.
    gradient_clip: float = Field(4.0, gt=0)
    proximal: float = Field(0.0, ge=0)
    weight_decay: float = Field(0.0, ge=0)

    personalisation: Literal["trees", "tune", "adapt", "fedper", "off"] = "trees"

    epsilon: float | None = Field(None, ge=0.3, le=1000)
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    row_clip: float = Field(1.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or info.context == STORED:
            return given
        strategy = str(given.get("strategy", "scaffold"))
        algorithm = STRATEGIES[strategy]
        model = str(given.get("model", algorithm.defaults.get("model", "mlp")))
        defaults = {**algorithm.defaults, **NETWORKS[model].defaults}
        optimiser = given.get("optimiser", defaults.get("optimiser", "sgd"))
        if optimiser != defaults.get("optimiser", "sgd"):
            defaults["learning_rate"] = 0.003 if optimiser == "adam" else 0.1
        if given.get("epsilon") is not None:
            defaults |= {**_PRIVATE_DEFAULTS, "learning_rate": _PRIVATE_RATES.get(str(optimiser), 1.0)}
            if (defaults | given).get("server_momentum") == "auto":
                defaults |= _PRIVATE_SERVER
        if given.get("local_epochs") is not None:
            defaults.pop("local_steps", None)
        options = with_options(given.get("algorithm_options", {}), algorithm.options, strategy)
        return defaults | given | {"algorithm_options": options}

    @model_validator(mode="after")
    def _refuse_conflicts(self, info: ValidationInfo) -> Self:
        private = self.epsilon is not None
        conflicts = {
            "local_steps and local_epochs both set the length of a round; give one": (
                self.local_steps and self.local_epochs
            ),
            "pca works on standardised inputs; set scaling = 'standard'": (
                self.pca and self.scaling != "standard"
            ),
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
        if info.context != STORED:
            self.check_parts()
        return self

    def check_parts(self) -> None:
        """Raise ValueError unless the model and the algorithm are installed, and can work with these
        settings.
        """
        sizes = self.network.hidden_sizes
        if sizes and len(sizes) != len(self.hidden):
            raise ValueError(f"the {self.model} takes {len(sizes)} hidden sizes: {' and '.join(sizes)}")
        if self.personalisation == "adapt" and not self.algorithm.adapts:
            raise ValueError(f"{self.strategy} has no adaptation step; use personalisation = 'tune'")
        self.algorithm.check(self)

    @property
    def algorithm(self) -> AlgorithmTraits:
        return STRATEGIES[self.strategy]

    @property
    def network(self) -> Network:
        return NETWORKS[self.model]

    def option(self, name: str) -> float:
        """Return one of the algorithm's own settings."""
        return self.algorithm_options.get(name, self.algorithm.options[name])

    def momentum_for(self, sites: float) -> float:
        """Return the server momentum for weights that are averaged over so many sites.

        Averaging dilutes what one site alone knows, and momentum restores it. With few sites there is little
        to restore, and momentum only amplifies their noise.
        """
        if self.server_momentum != "auto":
            return self.server_momentum
        return min(self.momentum_limit, max(0.0, 1 - 1.5 / sites))

    def rate_after(self, rounds_done: int) -> float:
        """Return the local learning rate.

        Under "decay" it is steady for half of the rounds, and then falls.
        """
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * min(1.0, max(2 * (1 - rounds_done / self.rounds), 2 / self.rounds))
