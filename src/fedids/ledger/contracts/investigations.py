"""An investigation: a training that is run several times over, each time without some of the sites.

Each run starts from its own fresh weights, and gives a candidate. Whichever site poisons, some candidate
was trained without it. Sites then admit the candidates that suit their traffic, and use their union.
"""

import hashlib
from dataclasses import replace
from itertools import cycle
from statistics import median_low

import numpy as np

from fedids.core.records import Refused, require
from fedids.core.times import DAY
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger import entries
from fedids.ledger.chain import Candidate, Chain, Snapshot, TrainingState
from fedids.ledger.charter import Rules
from fedids.ledger.contracts import restarts
from fedids.ledger.entries import CandidateVotes, Investigation

_MOST_ALONE = 6
"""With up to this many sites, each candidate leaves out one site."""
_CANDIDATES = 5
"""With more sites, there are this many candidates."""
# In this order, any first few of the pairs name each candidate about equally often.
_PAIRS = ((0, 1), (2, 3), (4, 0), (1, 2), (3, 4), (0, 2), (1, 3), (2, 4), (3, 0), (4, 1))


def fewest_sites(rules: Rules) -> int:
    return max(3, rules.cohort + 1)


def left_out(plan: Plan, seed: int) -> list[tuple[str, ...]]:
    """Return the sites that each candidate is trained without.

    In a large federation, each site is left out of two of five candidates, and ten groups of sites get the
    ten different pairs. So for any poisoner, and any site of another group, one candidate has that site and
    lacks the poisoner.
    """
    sites = sorted(plan.sites, key=lambda site: hashlib.sha256(f"{seed} {site}".encode()).digest())
    if len(sites) <= _MOST_ALONE:
        return [(site,) for site in plan.sites]
    dealt = [
        tuple(sorted(site for site, pair in zip(sites, cycle(_PAIRS)) if number in pair))
        for number in range(_CANDIDATES)
    ]
    if len(sites) - max(map(len, dealt)) >= plan.smallest_block:
        return dealt
    # Sums must be larger here, so each site is left out once, in as many groups as that takes.
    count = max(_CANDIDATES, -(-len(sites) // (len(sites) - plan.smallest_block)))
    return [tuple(sorted(sites[number::count])) for number in range(count)]


def obstacle(chain: Chain, note: str) -> str | None:
    """Say why the last training cannot be investigated, if it cannot. `note` is the last checkpoint."""
    review, rules = chain.review, chain.rules
    if chain.charter.parent:
        return "a region's trainings are investigated by its parent"
    if chain.phase != "closed" or not review.objections:
        return "no site has objected to the last training, or it was not a blind one"
    if len(chain.members.sites) < fewest_sites(rules):
        return f"it takes {fewest_sites(rules)} sites, since a sum without one must still hide the others"
    due = (review.investigated_at or -np.inf) + rules.investigation_days * DAY
    if _time_of(chain, note) < due:
        return f"the last investigation was less than {rules.investigation_days:g} days before this training"
    return None


def check_approved(chain: Chain, investigation: Investigation) -> int:
    """Refuse an investigation that is not due or not approved, and return the Unix time that it
    dates from.
    """
    require(investigation.training == chain.training, "the investigation is of another training")
    if reason := obstacle(chain, investigation.note):
        raise Refused(f"there can be no investigation: {reason}")
    entries.check_approvals(chain.charter, investigation)
    return _time_of(chain, investigation.note)


def _time_of(chain: Chain, note: str) -> int:
    """Return the median time of a checkpoint's cosignatures.

    Contracts have no clock, and no single keeper can move the median.
    """
    checkpoint, _ = chain.charter_at(chain.size - 1).verify(note)
    require(checkpoint.size == chain.size, "the investigation does not quote the last checkpoint")
    times = (checkpoint.cosigned_at(note, keeper) for keeper in chain.charter_at(chain.size - 1).keepers)
    return median_low(time for time in times if time is not None)


def first_candidate(plan: Plan, seed: int) -> Plan:
    return plan.model_copy(update={"candidate": 1, "left_out": left_out(plan, seed)[0]})


def after_candidate(chain: Chain, run: TrainingState) -> TrainingState:
    """Begin the next candidate's training or, after the last, stop with a state that holds them all.

    A candidate that failed is passed over, so that its poisoner cannot end the investigation.
    """
    plan, candidates = run.plan, dict(run.candidates)
    if run.stop in ("rounds", "tolerance") and run.summed:
        whole = not run.incomplete and not run.dropped - run.barred
        sites = frozenset(run.summed_in)
        candidates[plan.candidate] = Candidate(run.snapshot.state.weights, sites, plan.left_out, whole)
    staying = (plan.rows.keys() & chain.members.sites.keys()) - run.barred - run.dropped
    for number, absent in list(enumerate(left_out(plan, run.seed), 1))[plan.candidate :]:
        if len(asked := staying.difference(absent)) >= chain.rules.cohort:
            fresh = restarts.reinitialise(
                chain, run, plan.model_copy(update={"candidate": number, "left_out": absent})
            )
            return replace(fresh, candidates=candidates, fewest=chain.rules.quorum_among(len(asked)))
    if not candidates:
        return replace(run, stop="void", message=f"no candidate could be trained; of the last, {run.message}")
    weights = {number: candidate.weights for number, candidate in candidates.items()}
    first = weights[min(weights)]
    state = State(run.snapshot.state.round, first, np.zeros((1, plan.size), np.float32), candidates=weights)
    return replace(
        run,
        snapshot=Snapshot(plan, state),
        candidates=candidates,
        summed_in=dict.fromkeys(
            sorted(frozenset().union(*(one.sites for one in candidates.values()))), run.round
        ),
        best=None,
        stop="rounds",
        message=f"the investigation trained {len(candidates)} candidates",
    )


def count_votes(run: TrainingState) -> dict[int, CandidateVotes]:
    """Count each candidate's objections, and decide whether most sites admit it.

    Only a candidate's own sites can object to it, so a poisoner has no say against the one without it.
    """
    able = [said.refused for said in run.judgements.values() if said.refused is not None]
    refusals = {number: sum(number in refused for refused in able) for number in run.candidates}
    most = max(min(refusals.values()), (len(able) - 1) // 2)
    return {
        number: CandidateVotes(objections=len(_objecting(run, number)), admitted=refusals[number] <= most)
        for number in run.candidates
    }


def _objecting(run: TrainingState, number: int) -> set[str]:
    sites = run.candidates[number].sites
    return {site for site, said in run.judgements.items() if site in sites and number in said.objected_to}


def suspect(run: TrainingState) -> str | None:
    """Return the site that an investigation points to, if there is one.

    Nobody may object to the candidate without that site, and two others must object to every candidate with
    it. Nobody is named if any update or judgement is missing, since the coordinator may have dropped it.
    """
    sites, candidates = run.plan.sites, run.candidates
    complete = len(run.judgements) == len(sites) and all(one.whole for one in candidates.values())
    if not complete or sorted(one.left_out for one in candidates.values()) != [(site,) for site in sites]:
        return None
    objecting = {one.left_out[0]: _objecting(run, number) for number, one in candidates.items()}
    for site in sites:
        if not objecting[site] and all(
            len(objecting[other] - {site}) >= 2 for other in sites if other != site
        ):
            return site
    return None


def can_bar(chain: Chain) -> bool:
    """Tell whether a suspect may be barred, which is only where two sites would not be a minority.

    Two sites in league can make any member the suspect, by poisoning every candidate but the one without it.
    Members that took no part in the investigation count too, since they may all be honest.
    """
    sites = len(chain.members.sites.keys() | chain.run.plan.rows.keys())
    return not chain.rules.regions and (sites - 1) // 2 < 2
