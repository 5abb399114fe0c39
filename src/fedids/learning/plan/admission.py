"""Decides which sites' schemas a training can take, so that a bad one excludes only its own site."""

from collections import Counter
from collections.abc import Mapping
from statistics import median_low

from fedids.core.errors import FedidsError
from fedids.learning.plan.planning import Schema, make_plan
from fedids.learning.settings import Training

# Inputs that one site alone has are still in everybody's model. A site may add this many, or as many
# as the median site has in all.
_OWN_INPUTS = 2000


def unfit(training: Training, offers: Mapping[str, Schema], smallest_block: int) -> dict[str, str]:
    """Return the sites to leave out, each with the reason.

    Where schemas conflict, the more common ones stay.
    """
    offers = {site: offer for site, offer in offers.items() if offer.rows}
    holders = Counter(feature for offer in offers.values() for feature in set(offer.features))
    names = Counter(feature.name for feature in holders.elements())
    widths = [sum(feature.width for feature in offer.features) for offer in offers.values()]
    most, reasons = max(_OWN_INPUTS, median_low(widths or [0])), {}
    for site, offer in offers.items():
        if (own := sum(feature.width for feature in offer.features if holders[feature] == 1)) > most:
            reasons[site] = f"it offers {own:,} inputs that no other site has; the limit is {most:,}"
    rest = {site: offer for site, offer in offers.items() if site not in reasons}
    if not rest or not _obstacle(training, rest, smallest_block):
        return reasons
    labels = Counter(label for offer in rest.values() for label in set(offer.labels))
    sensors = Counter(offer.features for offer in rest.values())

    def oddness(site: str) -> tuple[int, int, int, str]:
        offer = rest[site]
        clashes = max(names[feature.name] - holders[feature] for feature in offer.features)
        return clashes, sum(labels[label] == 1 for label in offer.labels), -sensors[offer.features], site

    taken: dict[str, Schema] = {}
    obstacles: dict[object, str | None] = {}
    for site in sorted(rest, key=oddness):
        kind = (rest[site].features, rest[site].labels, rest[site].sequences)
        if kind not in obstacles:
            obstacles[kind] = _obstacle(training, {**taken, site: rest[site]}, smallest_block)
            if not obstacles[kind]:
                taken[site] = rest[site]
        if obstacle := obstacles[kind]:
            reasons[site] = obstacle
    if not taken:  # The settings are at fault, and not any one site.
        raise FedidsError(next(iter(obstacles.values())))
    return reasons


def _obstacle(training: Training, offers: Mapping[str, Schema], smallest_block: int) -> str | None:
    try:
        make_plan(training, offers, smallest_block)
    except FedidsError as error:
        return str(error)
    return None
