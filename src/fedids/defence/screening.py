"""The sketch defence, which judges updates from their sketches alone, and keeps each site's trust.

An update that fails a check is excluded, and its site loses trust. A site with too little is barred for the
rest of the training.
"""

from dataclasses import dataclass, replace
from statistics import median_low

from pydantic import TypeAdapter

from fedids.core.errors import FedidsError
from fedids.defence import measures, probes
from fedids.defence.checks import CHECKS, Evidence
from fedids.defence.interface import Defence, Screened, SketchedRound, Verdict
from fedids.defence.reputation import History, Reputation
from fedids.defence.thresholds import Screening
from fedids.learning.algorithm import Correction, algorithm_of
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.secagg.layout import Probes

_DIGITS = 3
_STORED = TypeAdapter(History)


@dataclass(frozen=True)
class SketchDefence(Defence):
    adversarial_training: bool = False

    def check(self, plan: Plan) -> None:
        check_weights_are_sent(plan)

    def probes(self, plan: Plan, state: State, seed: int) -> Probes:
        corrected = algorithm_of(plan).correction(plan, state)
        return probes.rows(plan, state, seed) if corrected else super().probes(plan, state, seed)

    def screen(self, round: SketchedRound) -> Screened:
        plan, limits, history = round.plan, round.thresholds, _STORED.validate_python(round.reputations)
        correction = algorithm_of(plan).correction(plan, round.state)
        history = replace(history, sites=dict.fromkeys(round.sketches, Reputation()) | history.sites)
        if correction:
            history = _with_updates(history, round, correction)
        sites, barred = dict(history.sites), _barred(history.sites)

        objections = {site: f"it was barred because {sites[site].barred_for}" for site in barred}
        if round.sketches.keys() - barred:
            evidence = _evidence(history, round, correction, barred)
            for check in CHECKS.values():
                objections = check(evidence) | objections
        # No site is barred if the rest could not train alone. Its exclusions go on, and end the training.
        verdicts, spare = {}, len(plan.sites) - len(barred) > plan.smallest_block
        for site in round.sketches:
            reason = objections.get(site, "")
            sites[site] = _judged(sites[site], reason, limits, spare)
            verdicts[site] = Verdict(accepted=not reason, reason=reason, trust=sites[site].trust)
        history = replace(history, sites={site: _rounded(sites[site]) for site in sorted(sites)})
        stored = _STORED.dump_python(history, mode="json", exclude_defaults=True)
        return Screened(verdicts, stored, _barred(sites))


def check_weights_are_sent(plan: Plan) -> None:
    if plan.layout.segments is not plan.blocks:
        raise FedidsError(
            f"this defence reads changes of weights, and {plan.training.strategy} sends something else. "
            "Choose another defence."
        )


def _barred(sites: dict[str, Reputation]) -> frozenset[str]:
    return frozenset(site for site, own in sites.items() if own.barred_for)


def _with_updates(history: History, round: SketchedRound, correction: Correction) -> History:
    """Return the history with earlier updates counted as they were summed, and this round's noted as
    `offered`.
    """
    if history.since != correction.since:
        sites = {site: replace(own, gradient=(), offered=()) for site, own in history.sites.items()}
    else:
        sites = {site: own.settled(*round.summed.get(site, (0, 0))) for site, own in history.sites.items()}
    for site, change in measures.gradient_changes(round, correction.distance).items():
        sites[site] = replace(sites[site], offered=tuple(change.tolist()), offered_for=round.state.round + 1)
    first = history.first_gradient
    if first is None:
        first = median_low(sketch.norm() for sketch in round.sketches.values()) / correction.distance
    return History(correction.since, first, sites)


def _evidence(
    history: History, round: SketchedRound, correction: Correction | None, barred: frozenset[str]
) -> Evidence:
    plan, allowances = round.plan, measures.allowances(round)
    first = max(
        history.first_gradient or 0, min(round.thresholds.first_gradient, plan.training.gradient_clip)
    )
    norms = {}
    for site, sketch in round.sketches.items():
        base = round.bases[site]
        then = algorithm_of(plan).correction(plan, base)
        reference = first * then.distance if then else plan.reference_norm(base.round)
        if site not in barred:
            norms[site] = sketch.norm() / allowances[site] / reference
    cosines = {s: c for s, c in measures.momentum_cosines(round).items() if s in norms} if correction else {}
    sites = {
        site: own.settled(own.offered_for, 1)
        for site, own in history.sites.items()
        if site not in barred and (own.offered or own.gradient)
    }
    total = sum(round.weights[site] for site in sites)
    weights = {site: round.weights[site] / total for site in sites}
    progress = round.state.round / plan.training.rounds
    decay = plan.training.learning_rate / plan.training.rate_after(round.state.round)
    return Evidence(round.thresholds, norms, cosines, allowances, sites, weights, first, progress, decay)


def _judged(own: Reputation, objection: str, limits: Screening, spare: bool) -> Reputation:
    if objection:
        trust = round(own.trust * limits.penalty, _DIGITS)
        barred_for = own.barred_for or (objection if spare and trust < limits.barred_below else "")
        return replace(own, trust=trust, barred_for=barred_for, offered=())
    if own.first_benign is None and own.offered:
        own = replace(own, first_benign=own.settled(own.offered_for, 1).benign)
    return replace(own, trust=min(1.0, round(own.trust + limits.recovery, _DIGITS)))


def _rounded(own: Reputation) -> Reputation:
    """Round a reputation's numbers to keep them short, since every round's block holds them."""
    gradient, offered = (tuple(round(x, _DIGITS + 1) for x in v) for v in (own.gradient, own.offered))
    return replace(own, gradient=gradient, offered=offered)
