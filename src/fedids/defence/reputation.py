"""What the sketch defence remembers of each site. It is stored on the ledger, under these fields' names."""

from dataclasses import dataclass, field, replace

from fedids.secagg.sketches import norm_of

Projected = tuple[float, ...]  # These are a vector's products with the probes.


@dataclass(frozen=True)
class Reputation:
    """`gradient` is the site's control variate, which is its latest gradient and the sum of its updates."""

    trust: float = 1.0
    barred_for: str = ""
    first_benign: float | None = None
    """This is what `benign` was after the site's first update."""
    gradient: Projected = ()
    offered: Projected = ()
    """This is what the site's last update adds to `gradient`, if it is summed."""
    offered_for: int = 0
    """This is the round of the state that the last update would go into."""

    def settled(self, summed_into: int, credit: float) -> "Reputation":
        """Return the reputation with the last update counted as the ledger counted it."""
        if not self.offered or summed_into != self.offered_for:
            return replace(self, offered=())
        before = self.gradient or (0.0,) * len(self.offered)
        gradient = tuple(old + credit * new for old, new in zip(before, self.offered, strict=True))
        return replace(self, gradient=gradient, offered=())

    @property
    def benign(self) -> float:
        """How hard the gradient pulls the model towards calling everything benign."""
        return -self.gradient[0] if self.gradient else 0.0

    @property
    def length(self) -> float:
        return max(abs(self.benign), norm_of(self.gradient[1:]) if self.gradient[1:] else 0.0)


@dataclass(frozen=True)
class History:
    since: int = 0
    """This is the round in which the control variates were last reset."""
    first_gradient: float | None = None
    """This is the length of the median site's first gradient."""
    sites: dict[str, Reputation] = field(default_factory=dict)
