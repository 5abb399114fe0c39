"""Restarting a training from fresh weights when its cohort has to change."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

from fedids.learning.plan.planning import Plan
from fedids.learning.rounds import start
from fedids.ledger.chain import Chain, Snapshot, TrainingState
from fedids.ledger.contracts import weights

# A site that missed the first sum may join for this share of the rounds, or for so many if that is more.
_JOINING_SHARE, _JOINING_ROUNDS = 0.25, 4


def next_seed(seed: int, purpose: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:6])


def may_join(run: TrainingState, site: str) -> bool:
    early = run.round - run.began <= max(_JOINING_ROUNDS, _JOINING_SHARE * run.plan.training.rounds)
    return early and site not in run.joined_late and not (run.cohort and site in run.cohort.sensors)


def with_absences(run: TrainingState, asked: Collection[str], accepted: Collection[str]) -> TrainingState:
    """Count one more missed turn for each site that was asked and not accepted, and reset the others'."""
    missed = {site: count for site, count in run.missed.items() if site not in accepted}
    for site in run.in_cohort.intersection(asked).difference(accepted):
        missed[site] = missed.get(site, 0) + 1
    return replace(run, missed=missed)


def with_blockers(run: TrainingState, asked: Collection[str], accepted: Collection[str]) -> TrainingState:
    """Count a round in which no group was whole against the sites that it lacked."""
    lacking = run.in_cohort.intersection(asked).difference(accepted)
    return replace(run, blocked={**run.blocked, **{site: run.blocked.get(site, 0) + 1 for site in lacking}})


def leavers(chain: Chain, run: TrainingState, absences: float) -> dict[str, str]:
    """Return the cohort's sites that must leave it, with the reasons. A site may miss `absences` rounds."""
    leaving = {}
    for site in sorted(run.in_cohort):
        if site in run.barred:
            leaving[site] = "was barred"
        elif site not in chain.members.sites:
            leaving[site] = "was revoked"
        elif run.missed.get(site, 0) > absences or run.blocked.get(site, 0) >= chain.rules.void_limit:
            leaving[site] = "missed too many rounds"
    return leaving


def restart(chain: Chain, run: TrainingState, accepted: Collection[str]) -> tuple[TrainingState, str] | None:
    """Return the restarted training and the reason, or None if this round's verdicts call for no restart.

    A site can cause one restart by joining, and one by leaving. A region may join anew with fewer sites.
    """
    rules, training = chain.rules, run.plan.training
    absences = training.absence_limit + (rules.staleness_limit if run.schedule.buffer else 0)
    leaving = leavers(chain, run, absences)
    joining = [site for site in accepted if run.cohort and may_join(run, site)]
    joining += [region for region in chain.asking_to_restart if region not in run.joined_late]
    dropped = run.dropped.union(leaving)
    sites = run.plan.rows.keys() - run.plan.left_out
    staying = (sites & chain.members.sites.keys()) - dropped - run.barred
    # The coordinator can make any site seem absent, and must not thus come to train a chosen few.
    absent = (dropped & chain.members.sites.keys()) - run.barred
    if not (leaving or joining) or len(staying) < rules.cohort or len(sites - absent) < run.fewest:
        return None
    fresh = replace(
        reinitialise(chain, run, run.plan), dropped=dropped, joined_late=run.joined_late.union(joining)
    )
    reasons = [*(f"{site} {why}" for site, why in leaving.items()), *(f"{site} joins" for site in joining)]
    return fresh, ", ".join(reasons)[:1000]


def reinitialise(chain: Chain, run: TrainingState, plan: Plan) -> TrainingState:
    """Start the training over under `plan`, from weights that it has not had before."""
    plan = plan.model_copy(update={"restarts": plan.restarts + 1, "outside": False})
    state = start(plan, next_seed(run.seed, f"restart {plan.restarts}"))
    return TrainingState(
        schedule=run.schedule,
        seed=run.seed,
        snapshot=Snapshot(plan, state),
        usual=weights.usual_weights(chain.rules, run.schedule, plan),
        spent=run.spent,
        initial=state.weights.tobytes(),
        round=run.round,
        began=run.round,
        progress=run.progress,
        committed_in=run.committed_in,
        reputations=run.reputations,
        barred=run.barred,
        dropped=run.dropped,
        joined_late=run.joined_late,
        compared_with=run.compared_with,
        clock=run.clock,
        fewest=run.fewest,
        candidates=run.candidates,
    )
