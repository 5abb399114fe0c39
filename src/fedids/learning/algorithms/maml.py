"""First-order Per-FedAvg (Fallah et al. 2020): train a model that is good after a site's own step.

Each local step looks ahead on one half of its batch, and takes the gradient of the other half there:

    w <- w - rate * grad(w - inner_rate * grad(w; first half); second half)

The update is a change of the weights, as in FedAvg, so it is masked, screened and summed in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.algorithm import LocalRound
from fedids.learning.algorithms.fedavg import FedAvg
from fedids.learning.local.batches import shuffled
from fedids.learning.local.descent import Gradient
from fedids.learning.local.trainer import Trainer
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training
from fedids.models.networks import Array, Weights


@dataclass(frozen=True)
class MetaGradient:
    inner_rate: float

    def __call__(self, gradient: Gradient, weights: Weights, inputs: Array, targets: Array) -> Weights:
        half = len(inputs) // 2
        inner = gradient(weights, inputs[:half], 2 * targets[:half])
        adapted = {name: tensor - self.inner_rate * inner[name] for name, tensor in weights.items()}
        return gradient(adapted, inputs[half:], 2 * targets[half:])


@dataclass(frozen=True)
class PerFedAvg(FedAvg):
    options = MappingProxyType({"inner_rate": 0.05, "adapt_steps": 1.0})
    adapts = True

    def check(self, training: Training) -> None:
        if training.epsilon is not None:
            raise ValueError(
                "maml's look-ahead reads rows that epsilon does not cover; choose another strategy"
            )
        if training.batch_size % 2:
            raise ValueError("maml splits each batch in two, so batch_size must be even")
        if training.option("inner_rate") <= 0 or training.option("adapt_steps") not in range(1, 10_001):
            raise ValueError("maml needs an inner_rate above 0, and a whole adapt_steps from 1 to 10,000")

    def local_change(self, site: LocalRound) -> Floats:
        return site.train(None, MetaGradient(site.plan.training.option("inner_rate")))

    def adapt(self, plan: Plan, examples: Examples, weights: Floats, seed: Sequence[int]) -> Floats:
        training, inputs, width = plan.training, examples.positions, plan.widest_site
        rates = np.full(int(training.option("adapt_steps")), training.option("inner_rate"), np.float32)
        trainer = Trainer(
            plan.architecture, inputs, width, "sgd", training.batch_size, training.gradient_clip
        )
        return trainer.run(
            weights, shuffled([examples], inputs, width, training.batch_size, len(rates), seed), rates
        )
