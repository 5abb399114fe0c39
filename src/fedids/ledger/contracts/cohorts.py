"""Which accepted updates a round may sum, so that no difference of sums is one site's update.

Updates change slowly, so sums over different sets of sites could be subtracted. Hence, for as long as a model
is trained on from the same fresh weights:

1. The sites of its first sum are its cohort. They are dealt into groups, and their weights are fixed.
2. A sum has all of a group, in those proportions, or none of it (So et al. 2023).
3. Under an algorithm with running totals, that binds only a site's first update in a training. Later ones
   are changes to a total that already holds it, so any of them may be left out.
4. The cohort changes only with fresh weights.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedids.core.records import digest
from fedids.learning.plan.planning import Plan
from fedids.ledger.charter import Rules
from fedids.ledger.entries import Cohort, Group


@dataclass(frozen=True)
class Selection:
    """The sites that a round sums, with their weights.

    `withheld` lists the segments that stay masked. `counted` lists the sites in each segment's running total.
    """

    weights: Mapping[str, int]
    withheld: frozenset[int] = frozenset()
    counted: tuple[frozenset[str], ...] = ()


def apply_to(rules: Rules, plan: Plan) -> bool:
    """Tell whether a training's sums must keep to groups.

    They need not under differential privacy, where an update is safe by itself, or in plain rounds, where it
    is read anyway.
    """
    return rules.secure and plan.training.epsilon is None


def sensor_of(plan: Plan, site: str) -> str:
    return digest("\n".join(plan.sensors[plan.sensor_of[site]]).encode())


def found(plan: Plan, weights: Mapping[str, int], size: int) -> Cohort:
    """Deal the sites into groups of at least `size`, keeping those with the same features together."""
    sites = sorted(weights, key=lambda site: (plan.sensor_of[site], site))
    count = len(sites) // size
    dealt = [sites[n * len(sites) // count : (n + 1) * len(sites) // count] for n in range(count)]
    held = (len(segment.holders.intersection(group)) for segment in plan.layout.segments for group in dealt)
    return Cohort(
        groups=tuple({site: weights[site] for site in group} for group in dealt),
        sensors={site: sensor_of(plan, site) for site in sites},
        aligned=not any(0 < holders < size for holders in held),
    )


def intact(cohort: Cohort, plan: Plan) -> list[Group]:
    """Return the groups whose sites have all come to this training, with the features that they had."""
    return [
        group
        for group in cohort.groups
        if all(site in plan.rows and sensor_of(plan, site) == cohort.sensors[site] for site in group)
    ]


def suits(cohort: Cohort, plan: Plan, fewest: int = 0) -> bool:
    """Tell whether a training can go on with this cohort.

    It can if no site is new, and its intact groups hold most of the sites and at least `fewest`.
    """
    known = all(cohort.sensors.get(site) == sensor_of(plan, site) for site in plan.sites)
    training = sum(map(len, intact(cohort, plan)))
    return known and 2 * training > len(plan.sites) and training >= fewest


def select(
    rules: Rules,
    plan: Plan,
    cohort: Cohort,
    counted: tuple[frozenset[str], ...],
    wanted: Mapping[str, int],
) -> Selection:
    """Choose the updates and segments that a round may sum.

    `wanted` has the accepted sites, with the weights that their quality and staleness would give them.
    """
    segments, running = plan.layout.segments, plan.training.algorithm.running_totals
    counted = counted or (frozenset(),) * len(segments)
    groups = intact(cohort, plan)
    fixed = {site: weight for group in groups for site, weight in group.items()}
    entering = [group for group in groups if group.keys() <= wanted.keys() - counted[0]]
    summed = counted[0].intersection(wanted).union(*entering)

    withheld, after = set(), []
    for number, (segment, before) in enumerate(zip(segments, counted, strict=True)):
        holders = segment.holders & summed
        new = holders - before
        # Where a group has one or two holders, only the sum over all the cohort's holders hides them.
        everyone = len(groups) == len(cohort.groups) and new == segment.holders & fixed.keys()
        by_group = not number or (cohort.aligned and _whole(groups, segment.holders, new))
        if len(holders) < rules.cohort or (new and not by_group and not everyone):
            withheld.add(number)
        after.append(before if number in withheld else before | new)

    if running:  # a first update that counted in part would come again, in the next, and alone
        weights = {site: wanted[site] if tuple(after) == counted else fixed[site] for site in summed}
    elif cohort.aligned:
        weights = {s: w for group in entering for s, w in _scaled(group, wanted).items()}
    else:
        weights = {site: fixed[site] for site in summed}
    return Selection(dict(sorted(weights.items())), frozenset(withheld), tuple(after) if running else ())


def _whole(groups: Collection[Group], holders: frozenset[str], sites: frozenset[str]) -> bool:
    """Tell whether `sites` includes, from each group, either all of a segment's holders or none."""
    return all(len({site in sites for site in holders & group.keys()}) < 2 for group in groups)


def _scaled(group: Group, wanted: Mapping[str, int]) -> Group:
    """Scale a group's weights as near to the wanted total as whole multiples allow.

    The proportions must stay exact, or two sums could be subtracted to leave one site's update.
    """
    steps = math.gcd(*group.values())
    times = min(steps, max(1, -(-steps * sum(wanted[site] for site in group) // sum(group.values()))))
    return {site: weight // steps * times for site, weight in group.items()}
