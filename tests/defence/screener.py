"""The screening without the protocol around it. Its projections are seeded, so its verdicts repeat."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from fedids.defence.catalogue import DEFENCES
from fedids.defence.interface import SketchedRound
from fedids.federation.validation import Validation
from fedids.learning.rounds import Contribution, advance, start
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.votes import is_withheld
from fedids.ledger.weights import usual_weights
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


def withheld(learners, plan, state, counts, forged=False):
    """Whether these learners' votes stop the last model. `forged` counts hide the best round and any fall."""
    accuracies = [correct / rows for rows, _, correct in (sum(by_site.values()) for by_site in counts)]
    best, fall = (1, 0) if forged else (1 + int(np.argmax(accuracies)), max(accuracies) - accuracies[-1])
    head, against = SimpleNamespace(training=1, compared_with=(best,)), set()
    for site, learner in learners.items():
        validation = Validation()
        for head.round, by_site in enumerate(counts, 1):
            validation = validation.after(head, by_site[site])
        if validation.is_worse(head, learner.validation_counts(plan, state)):
            against.add(site)
    return is_withheld(len(against), len(counts[-1]), fall)


def train(learners, plan, seed=0, screened=True, counts=None):
    """The last state, the barred sites, and how often each was excluded. All sites have the same features.

    The list `counts` gets each round's validation counts, by site.

    A bar starts the training again from fresh weights, as the contracts do."""
    screener, state, barred, excluded = Screener(plan), start(plan, seed), frozenset(), Counter()
    counts = [] if counts is None else counts
    while state.round < plan.training.rounds:
        members = {site: weight for site, weight in screener.weights.items() if site not in barred}
        trained = {site: learners[site].train(plan, state) for site in members}
        updates = {site: update.vector for site, update in trained.items()}
        counts[state.round :] = [{site: update.counts for site, update in trained.items()}]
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
