"""The sketch defence: verdicts on updates from their sketches alone, and each site's trust.

An update that fails a check is excluded, and its site loses trust. A site with too little is barred: it goes
on sending updates, which are checked but not summed, until enough of them have passed.
"""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from fedids.core.errors import FedidsError
from fedids.defence import probes
from fedids.defence.checks import CHECKS, Peers, with_first_update
from fedids.defence.interface import Defence, Reputations, Screened, SketchedRound, Verdict
from fedids.defence.reputation import Reputation
from fedids.defence.statistics import SketchStatistics, statistics_of
from fedids.defence.thresholds import Screening
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.secagg.layout import Probes

_TRUST_DIGITS = 3


@dataclass(frozen=True)
class _Remembered:
    reset: int  # the round in which control variates last started afresh
    sites: dict[str, Reputation]


_STORED = TypeAdapter(_Remembered)


@dataclass(frozen=True)
class SketchDefence(Defence):
    adversarial_training: bool = False

    def check(self, plan: Plan) -> None:
        if plan.layout.segments is not plan.blocks:
            raise FedidsError(
                f"the sketch defence reads changes of weights, and {plan.training.strategy} sends something "
                "else. Choose another defence."
            )

    def probes(self, thresholds: Screening, plan: Plan, state: State) -> Probes:
        return probes.rows(thresholds, plan, state)

    def screen(self, round: SketchedRound) -> Screened:
        training, limits, updates = round.plan.training, round.thresholds, statistics_of(round)
        correction = training.algorithm.correction(round.plan, round.state)
        reset = correction.since if correction else 0
        known = dict.fromkeys(updates, Reputation()) | _recall(round.reputations, reset)
        good = {site: update for site, update in updates.items() if not known[site].barred_for} or updates
        counted = {site: past for site, past in known.items() if not past.barred_for}
        counted |= {site: known[site].after(update, limits) for site, update in good.items()}
        peers = Peers(limits, training, correction is not None, round.state.round, good, counted)

        verdicts = {}
        for site, update in updates.items():
            now, reason = _judge(peers, update, known[site])
            if now.first_cosine is None:
                now = with_first_update(peers, update, now)
            known[site] = replace(now, seen=round.state.round)
            verdicts[site] = Verdict(accepted=not reason, reason=reason, trust=now.trust)
        remembered = _Remembered(reset, dict(sorted(known.items())))
        barred = frozenset(site for site, past in known.items() if past.barred_for)
        return Screened(verdicts, _STORED.dump_python(remembered, exclude_defaults=True), barred)


def _recall(reputations: Reputations, reset: int) -> dict[str, Reputation]:
    remembered = _STORED.validate_python(reputations) if reputations else _Remembered(reset, {})
    if remembered.reset == reset:
        return remembered.sites
    return {site: past if past.barred_for else past.afresh() for site, past in remembered.sites.items()}


def _judge(peers: Peers, update: SketchStatistics, past: Reputation) -> tuple[Reputation, str]:
    """The site's reputation from now on, and the reason for excluding its update, if there is one."""
    limits = peers.limits
    for name, check in CHECKS.items():
        if reason := check.objection(peers, update, past):
            keeps = limits.severe_penalty if check.severe and not past.barred_for else limits.mild_penalty
            now = replace(past, trust=round(past.trust * keeps, _TRUST_DIGITS))
            if not now.barred_for and now.trust < limits.barred_below:
                now = replace(now.afresh(), barred_for=name, bars=now.bars + 1)
            return now.failing(update, limits) if now.barred_for else now, reason
    now = replace(
        past, trust=min(1.0, round(past.trust + limits.recovery / max(1, past.bars), _TRUST_DIGITS))
    )
    if not now.barred_for:
        return now.after(update, limits), ""
    if now.trust < limits.readmitted_at:
        return now.after(update, limits), "its update passes, but it has not yet earned back enough trust"
    return replace(now.afresh(), barred_for="").after(update, limits), ""
