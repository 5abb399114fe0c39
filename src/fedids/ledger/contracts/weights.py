"""Who is asked in a round, and how much each accepted update counts. Weights are whole numbers."""

import hashlib
import math
from collections.abc import Mapping, Sequence

from fedids.core.records import require
from fedids.learning.plan.planning import Plan
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import cohorts
from fedids.secagg.ring import WEIGHT_LIMIT

MOST_SITES_A_ROUND = 4000
_HEAVIEST = 1024


def sample_size(rules: Rules, schedule: Schedule, sites: int) -> int:
    return min(sites, max(rules.cohort, schedule.buffer or 0, round(schedule.sample * sites)))


def sample(units: Sequence[Sequence[str]], size: int, seed: int, round: int) -> frozenset[str]:
    """Draw at least `size` sites, taking all or none of each of the `units`."""
    drawn: set[str] = set()
    for unit in sorted(
        units, key=lambda unit: hashlib.sha256(f"{seed} {round} {min(unit)}".encode()).digest()
    ):
        if len(drawn) < size:
            drawn.update(unit)
    return frozenset(drawn)


def usual_weights(rules: Rules, schedule: Schedule, plan: Plan) -> dict[str, int]:
    """Give each site a weight by the rows that it claims, within the rules' `weight_ratio`.

    The cap is set around the median, so that no one site's claim moves the others' weights.
    """
    rows, all_at_once = plan.rows, schedule.buffer or cohorts.apply_to(rules, plan)
    most = len(rows) if all_at_once else sample_size(rules, schedule, len(rows))
    require(
        most <= MOST_SITES_A_ROUND,
        f"a round can sum up to {MOST_SITES_A_ROUND} sites, not {most}; sample them, "
        "in synchronous private or plain rounds",
    )
    heaviest = min(_HEAVIEST, (WEIGHT_LIMIT - 1) // most)
    if schedule.weights != "rows":
        return dict.fromkeys(rows, heaviest)
    claims, ratio = sorted(rows.values()), rules.weight_ratio
    median = claims[(len(claims) - 1) // 2]
    cap = min(claims[-1], max(median * math.sqrt(ratio), claims[0] * ratio))
    # Small claims are scaled by a whole number, which keeps their proportions exact.
    scale = heaviest // cap or heaviest / cap
    return _within_ratio({site: min(claim, cap) * scale for site, claim in rows.items()}, ratio)


def round_weights(
    rules: Rules, usual: Mapping[str, int], quality: Mapping[str, float], staleness: Mapping[str, int]
) -> dict[str, int]:
    wanted = {site: usual[site] * quality[site] / math.sqrt(1 + staleness[site]) for site in quality}
    return _within_ratio(wanted, rules.weight_ratio)


def _within_ratio(wanted: Mapping[str, float], ratio: float) -> dict[str, int]:
    lightest = max(1, math.ceil(round(max(wanted.values())) / ratio))
    return {site: max(lightest, round(weight)) for site, weight in wanted.items()}
