"""Every threshold of the defences. The ledger records them all, and audits use the recorded values."""

import math
from typing import Annotated, Any

from pydantic import Field, model_validator

from fedids.core.records import Record

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]

_LEAN_LIMIT = 0.4  # This was the default in format version 1.


class Screening(Record):
    """docs/defence.md gives the formulas in which these thresholds appear."""

    size_limit: Positive = 1.25  # This is the bound in a blind training, in reference norms.

    # The sketch defence excludes an update that is longer than both `norm_ratio` times the median update and
    # `largest_norm` reference norms. A site's claimed size may excuse up to `most_excused` times as much.
    norm_ratio: float = Field(default=3.3, gt=1)
    largest_norm: Positive = 2.0
    most_excused: float = Field(default=10.0, ge=1)

    # The limits on a site's gradient are multiples of the gradient at untrained weights.
    first_gradient: Positive = 0.3  # That gradient is taken to be at least this long.
    gradient_limit: Positive = 3.2
    gradient_weight: Share = 0.25  # A site with a smaller share of the mean gets a limit that much higher.
    late_allowance: float = Field(default=2.0, ge=1)  # Gradients grow as the rate decays, and move less.
    steady_norm: Positive = 0.8  # Only an update within so many reference norms gets that allowance.
    benign_limit: Positive = 0.75
    benign_weight: Share = 0.13  # This does for `benign_limit` what `gradient_weight` does above.
    settled_after: Share = 0.7  # Until this share of the rounds, honest sites may disagree on benign.
    strongest_share: Share = 0.5  # A site below this share of the longest gradient is only resisting.
    fewest_sites: int = Field(default=4, ge=1)  # Among fewer, an exclusion would end the training.

    # An update is a reversal if its cosine to the momentum is below the first, and its norm above the second.
    opposed_cosine: float = Field(default=-0.75, ge=-1, lt=0)
    negligible_norm: Positive = 0.1

    # These set how a site's trust changes.
    penalty: Share = 0.4  # An excluded site keeps this share of its trust.
    recovery: Share = 0.1  # Each update that passes adds this much.
    barred_below: Share = 0.2

    def longest_gradient(self, weight: float, decay: float) -> float:
        """Return the limit on a site's gradient.

        `decay` is the first learning rate divided by the present one.
        """
        late = min(math.sqrt(decay), self.late_allowance)
        return self.gradient_limit * max(1, self.gradient_weight / weight) * late

    def most_benign(self, weight: float) -> float:
        return self.benign_limit * max(1, self.benign_weight / weight)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, given: Any) -> Any:
        """Migrate format version 1.

        Its dissent check is gone, and a raised `lean_limit` raises `benign_limit` as many times.
        """
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if name not in ("lean_limit", "dissent_ratio")}
        if isinstance(lean := given.get("lean_limit"), int | float) and lean > _LEAN_LIMIT:
            kept.setdefault("benign_limit", cls.model_fields["benign_limit"].default * (lean / _LEAN_LIMIT))
        return kept
