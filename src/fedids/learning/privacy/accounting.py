"""Keeps a site's privacy budget, with dp-accounting's Rényi accountant."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from fedids.core.errors import FedidsError

# The orders are whole, since dp-accounting sums a slow series for others, and logs whenever that fails.
_ORDERS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 24, 32, 48, 64, 128)
_MOST_NOISE = 1000.0


class BudgetSpent(FedidsError):
    """Another round would take the site past its epsilon."""


@dataclass(frozen=True)
class GaussianRelease:
    """Stands for `steps` Gaussian releases with `noise` times the sensitivity, each on a Poisson sample at
    `rate`.
    """

    rate: float
    noise: float
    steps: int

    def event(self) -> Any:
        import dp_accounting  # It takes a second to import, and most runs have no use for it.

        sampled = dp_accounting.PoissonSampledDpEvent(self.rate, dp_accounting.GaussianDpEvent(self.noise))
        return dp_accounting.SelfComposedDpEvent(sampled, self.steps)


@dataclass(frozen=True)
class PrivacyAccount:
    """Lists everything that a site has ever released about its rows, over all trainings."""

    releases: tuple[GaussianRelease, ...] = ()

    def plus(self, release: GaussianRelease) -> Self:
        if self.releases and replace(self.releases[-1], steps=release.steps) == release:
            merged = replace(release, steps=release.steps + self.releases[-1].steps)
            return replace(self, releases=(*self.releases[:-1], merged))
        return replace(self, releases=(*self.releases, release))

    def epsilon(self, delta: float) -> float:
        return _epsilon(self.releases, delta)

    def spend(self, release: GaussianRelease, epsilon: float, delta: float) -> Self:
        after = self.plus(release)
        if after.epsilon(delta) > epsilon:
            raise self._spent(epsilon, delta)
        return after

    def noise_for(self, rate: float, steps: int, epsilon: float, delta: float) -> float:
        """Return the least noise, to a part in a thousand, with which `steps` more steps stay within
        `epsilon`.
        """
        low, high = 0.1, _MOST_NOISE
        self.spend(GaussianRelease(rate, high, steps), epsilon, delta)
        while high / low > 1.001:
            middle = (low * high) ** 0.5
            fits = self.plus(GaussianRelease(rate, middle, steps)).epsilon(delta) <= epsilon
            low, high = (low, middle) if fits else (middle, high)
        return high

    def _spent(self, epsilon: float, delta: float) -> BudgetSpent:
        return BudgetSpent(
            f"the privacy budget is used up: epsilon {self.epsilon(delta):.3f} of {epsilon:g} is spent, "
            "and more training would exceed it"
        )


@cache
def _epsilon(releases: tuple[GaussianRelease, ...], delta: float) -> float:
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant(_ORDERS)
    for release in releases:
        accountant.compose(release.event())
    return float(accountant.get_epsilon(delta))
