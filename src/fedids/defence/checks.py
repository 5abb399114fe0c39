"""The sketch defence's checks. Each returns its objections in words, by site. docs/defence.md explains them.

Honest sites differ a great deal, so no check objects to a site merely for being unlike the others. Two checks
bound what a site can do in a round, and two what it can do over many.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from fedids.defence.reputation import Reputation
from fedids.defence.thresholds import Screening


@dataclass(frozen=True)
class Evidence:
    """What the checks know of the sites that are not barred.

    `norms` has this round's updates, in reference norms.

    `sites` has each site's reputation with that update counted. It is empty if the algorithm has no control
    variates.
    """

    limits: Screening
    norms: Mapping[str, float]
    cosines: Mapping[str, float]
    """This has each update's cosine to the momentum."""
    allowances: Mapping[str, float]
    sites: Mapping[str, Reputation]
    weights: Mapping[str, float]
    """This has each site's share of the mean."""
    first_gradient: float
    progress: float
    """This is the share of the rounds that are done."""
    decay: float
    """This is the first learning rate divided by this round's."""

    @cached_property
    def strongest(self) -> dict[str, Reputation]:
        """The sites with the longest weighted gradients.

        At rest the weighted gradients cancel. So the sites that resist an attacker have long ones too, but
        only together do they match the attacker's.
        """
        if len(self.sites) < self.limits.fewest_sites:
            return {}
        pulls = {site: self.weights[site] * own.length for site, own in self.sites.items()}
        least = self.limits.strongest_share * max(pulls.values())
        return {site: self.sites[site] for site in self.norms if pulls[site] >= least}


def _size(evidence: Evidence) -> dict[str, str]:
    limits, usual = evidence.limits, median_low(evidence.norms.values())
    limit = max(limits.norm_ratio * usual, limits.largest_norm)
    return {
        site: f"its update is {norm / usual:.1f} times the usual size" if usual else "its update is too large"
        for site, norm in evidence.norms.items()
        if norm > limit
    }


def _reversal(evidence: Evidence) -> dict[str, str]:
    """Object to an update that opposes the momentum.

    Control variates line honest ones up with it, however sites differ.
    """
    limits, cosines = evidence.limits, evidence.cosines
    if len(cosines) < limits.fewest_sites or median_low(cosines.values()) < limits.opposed_cosine / 2:
        return {}
    return {
        site: "its update undoes the model's last steps"
        for site, cosine in cosines.items()
        if cosine < limits.opposed_cosine and evidence.norms[site] > limits.negligible_norm
    }


def _benign_pull(evidence: Evidence) -> dict[str, str]:
    """Object to a site that still pulls hard towards benign late in the training.

    A site with only benign rows pulls that way hardest at untrained weights. It still does at the end only if
    the others call its benign rows attacks.
    """
    limits, first = evidence.limits, evidence.first_gradient
    return {
        site: "it keeps pulling the model towards benign, against the other sites"
        for site, own in evidence.strongest.items()
        if evidence.progress >= limits.settled_after
        and own.first_benign is not None
        and own.benign > max(first * limits.most_benign(evidence.weights[site]), own.first_benign)
    }


def _total(evidence: Evidence) -> dict[str, str]:
    """Object to a site whose updates add up to too much.

    An honest site's add up to its gradient, but forged ones grow.
    """
    limits, first = evidence.limits, evidence.first_gradient
    over = {}
    for site, own in evidence.strongest.items():
        # A long gradient does little harm while it holds still.
        decay = evidence.decay if evidence.norms[site] <= limits.steady_norm else 1
        limit = first * limits.longest_gradient(evidence.weights[site], decay) * evidence.allowances[site]
        if own.length > limit:
            over[site] = own.benign
    # Of two sites at odds, the one that pulls towards benign answers for it.
    blamed = sorted(over, key=over.__getitem__)[-1:]
    return dict.fromkeys(blamed, "its updates add up to far more than training gives")


Check = Callable[[Evidence], dict[str, str]]
CHECKS: dict[str, Check] = {"size": _size, "reversal": _reversal, "benign": _benign_pull, "total": _total}
