"""Every threshold of the defences. The ledger records them all, and audits use the recorded values."""

import math
from typing import Annotated, Any

from pydantic import Field, model_validator

from fedids.core.records import Record

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]

_LEAN_LIMIT = 0.4  # the default of format version 1


class Screening(Record):
    """docs/defence.md has the formulas."""

    size_limit: Positive = 1.25  # the bound in a blind training, in reference norms

    # The sketch defence's size check.
    norm_ratio: float = Field(default=3.3, gt=1)  # an update's norm over the median one
    largest_norm: Positive = 2.0  # of an honest update, in reference norms
    most_excused: float = Field(default=10.0, ge=1)  # by a site's claimed number of rows

    # The checks on a site's gradient. Their limits are multiples of the gradient at untrained weights.
    first_gradient: Positive = 0.3  # the least that this is taken to be
    gradient_limit: Positive = 3.2
    gradient_weight: Share = 0.25  # a site with a smaller share of the mean gets a limit that much higher
    late_allowance: float = Field(default=2.0, ge=1)  # gradients grow as the rate decays, and move less
    steady_norm: Positive = 0.8  # the longest update, in reference norms, that gets that allowance
    benign_limit: Positive = 0.75
    benign_weight: Share = 0.13  # likewise
    settled_after: Share = 0.7  # of the rounds. Until then honest sites may be at odds over what is benign.
    strongest_share: Share = 0.5  # of the longest weighted gradient, below which a site is only resisting
    fewest_sites: int = Field(default=4, ge=1)  # among fewer, an exclusion would end the training

    # The check on reversal.
    opposed_cosine: float = Field(default=-0.75, ge=-1, lt=0)
    negligible_norm: Positive = 0.1

    # Trust.
    penalty: Share = 0.4  # the share of it that an excluded site keeps
    recovery: Share = 0.1  # for each update that passes
    barred_below: Share = 0.2

    def longest_gradient(self, weight: float, decay: float) -> float:
        """`decay` is the first learning rate over the present one."""
        late = min(math.sqrt(decay), self.late_allowance)
        return self.gradient_limit * max(1, self.gradient_weight / weight) * late

    def most_benign(self, weight: float) -> float:
        return self.benign_limit * max(1, self.benign_weight / weight)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, given: Any) -> Any:
        """Its dissent check is gone, and a raised `lean_limit` raises `benign_limit` as many times."""
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if name not in ("lean_limit", "dissent_ratio")}
        if isinstance(lean := given.get("lean_limit"), int | float) and lean > _LEAN_LIMIT:
            kept.setdefault("benign_limit", cls.model_fields["benign_limit"].default * (lean / _LEAN_LIMIT))
        return kept
