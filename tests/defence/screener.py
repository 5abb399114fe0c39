"""The screening without the protocol around it. Its projections are seeded, so its verdicts repeat."""

from collections import Counter

import numpy as np

from fedids.defence.catalogue import DEFENCES
from fedids.defence.interface import SketchedRound
from fedids.learning.rounds import Contribution, advance, start
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts.weights import usual_weights
from fedids.secagg import ring


class Screener:
    def __init__(self, plan):
        self.plan, self.defence, self.reputations, self.summed = plan, DEFENCES["sketch"], {}, {}
        self.weights = usual_weights(Rules(), Schedule(), plan)

    def screen(self, state, updates, credit=1.0):
        """The accepted updates count as summed, at `credit` times their usual weight."""
        plan, layout, probes = self.plan, self.plan.layout, self.defence.probes(self.plan, state, 0)
        words = {site: layout.encode_update(site, vector, np.zeros(3)) for site, vector in updates.items()}
        rows = ring.signed(layout.sketch(words.items(), state.round.to_bytes(32), probes))
        sketches = dict(zip(words, map(layout.read_sketch, rows), strict=True))
        bases = dict.fromkeys(sketches, state)
        screened = self.defence.screen(
            SketchedRound(plan, state, sketches, bases, probes, self.weights, self.summed, self.reputations)
        )
        self.reputations = screened.reputations
        for site, verdict in screened.verdicts.items():
            if verdict.accepted and credit:
                self.summed[site] = state.round + 1, credit
        return screened


def train(learners, plan, seed=0, screened=True):
    """The last state, the barred sites, and how often each was excluded. All sites have the same features.

    A bar starts the training again from fresh weights, as the contracts do."""
    screener, state, barred, excluded = Screener(plan), start(plan, seed), frozenset(), Counter()
    while state.round < plan.training.rounds:
        members = {site: weight for site, weight in screener.weights.items() if site not in barred}
        updates = {site: learners[site].train(plan, state).vector for site in members}
        if screened:
            outcome = screener.screen(state, updates)
            updates = {site: updates[site] for site in updates if outcome.verdicts[site].accepted}
            excluded.update(members.keys() - updates)
            if outcome.barred != barred:
                plan = screener.plan = plan.model_copy(update={"restarts": plan.restarts + 1})
                state, barred, screener.summed = start(plan, seed + plan.restarts), outcome.barred, {}
                continue
        mean = np.average(list(updates.values()), 0, [members[site] for site in updates])
        counted = [Contribution(site, members[site], state) for site in updates]
        state = advance(plan, state, mean, counted, members, frozenset(), True)
        for site in updates:
            learners[site].settle(1.0, state.round)
    return state, barred, excluded
