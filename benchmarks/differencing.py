"""Measures how near a training's sums come to one site's update or gradient, whoever is left out of them.

    python -m benchmarks.differencing [--seed 1]

The best combination of all sums is chosen with the answer in hand, which a coordinator cannot do. So it is
also given for an outsider: a site that answers every round, and is never summed.

The last table takes the sums of an investigation's candidates too. It also shows what would happen if
the candidates shared their first weights and batches.
"""

import argparse
import logging

import numpy as np

from benchmarks.common import table
from benchmarks.poisoning import dealt
from fedids.learning.algorithm import algorithm_of
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import make_plan
from fedids.learning.rounds import Contribution, advance, start
from fedids.learning.settings import Training
from fedids.ledger.contracts.investigations import left_out
from fedids.ledger.contracts.restarts import next_seed

SITES, ROUNDS = 9, 30
SCHEDULES = {
    "nobody": lambda members, done, chance: members,
    "each site in turn": lambda members, done, chance: np.roll(members, done)[1:],
    "3 of 8, the most allowed": lambda members, done, chance: chance.permutation(members)[:5],
    "5 of 8, by sampling": lambda members, done, chance: chance.permutation(members)[:3],
}


def plan_of(sites):
    training = Training(rounds=ROUNDS)
    return make_plan(training, {name: LocalLearner(site).schema(training) for name, site in sites.items()}, 3)


def play(sites, schedule, seed, restarts=0, absent=()):
    """For each round, [sites, 2, weights]: the update and gradient of each summed site, and the outsider."""
    learners = {name: LocalLearner(site, adversarial=True) for name, site in sites.items()}
    plan, chance = plan_of(sites).model_copy(update={"restarts": restarts}), np.random.default_rng(seed)
    *members, outsider = (name for name in learners if name not in absent)
    state, rounds, gradients = start(plan, next_seed(seed, restarts)), [], dict.fromkeys(learners, 0)
    while state.round < ROUNDS:
        present = list(schedule(members, state.round, chance) if state.round else members)
        updates = {site: learners[site].train(plan, state).vector for site in (*present, outsider)}
        correction = algorithm_of(plan).correction(plan, state)
        for site, update in updates.items():
            gradients[site] = gradients[site] - update / correction.distance - correction.vector
        learners[outsider]._memory.carried["control"][:] = gradients[outsider]  # as if it were summed
        rounds.append(np.array([(update, gradients[site]) for site, update in updates.items()]))
        mean, counted = rounds[-1][:-1, 0].mean(0), [Contribution(site, 1, state) for site in present]
        state = advance(plan, state, mean, counted, dict.fromkeys(members, 1), frozenset(), True)
        for site in present:
            learners[site].settle(1.0, state.round)
    return rounds


def investigation(sites, seed, fresh):
    """The rounds of all the candidates."""
    members = dict(list(sites.items())[:-1])
    return [
        both
        for number, absent in enumerate(left_out(plan_of(members), seed), 1)
        for both in play(sites, SCHEDULES["nobody"], seed, number * fresh, absent)
    ]


def nearest(vectors, sums):
    """The largest cosine that any combination of the sums has to each vector."""
    basis = np.linalg.qr(np.transpose(sums))[0]
    return np.linalg.norm(vectors @ basis, axis=-1) / np.linalg.norm(vectors, axis=-1)


def spread(cosines):
    return f"{np.median(np.concatenate(cosines)):.2f}, {np.concatenate(cosines).max():.2f}"


def combined(rounds, at):
    """How near the best combination of these rounds' sums comes to the summed sites, and to the outsider."""
    sums = [both[:-1, 0].sum(0) for both in rounds]
    summed = nearest(np.vstack([both[:-1, at] for both in rounds]), sums)
    outside = nearest(np.array([both[-1, at] for both in rounds]), sums)
    return spread([summed]), spread([outside])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    logging.disable(logging.WARNING)
    sites, _ = dealt("nsl-kdd", "label", SITES, seed)
    played = {name: play(sites, schedule, seed) for name, schedule in SCHEDULES.items()}
    for at, target in enumerate(("update", "gradient")):
        threes = [both[n : n + 3, at] for both in played["nobody"] for n in (0, 3, 5)]
        print(f"Cosines to a site's {target}: the median, and the largest.")
        print("One ordinary sum of three:", spread([nearest(three, [three.sum(0)]) for three in threes]))
        rows = []
        for name, rounds in played.items():
            own = [nearest(both[:-1, at], [both[:-1, 0].sum(0)]) for both in rounds]
            rows.append([name, spread(own), *combined(rounds, at)])
        table(["left out", "its round's sum", "best combination", "the same, for the outsider"], rows)

    rows = []
    for count in (4, 6, 8):
        sites, _ = dealt("nsl-kdd", "label", count + 1, seed)
        first = play(sites, SCHEDULES["nobody"], seed)
        rows.append([count, "one training", *combined(first, 0)])
        for name, fresh in (("and its investigation", True), ("the same, from shared weights", False)):
            rows.append([count, name, *combined(first + investigation(sites, seed, fresh), 0)])
    table(["sites", "sums of", "best combination, to an update", "the same, for the outsider"], rows)


if __name__ == "__main__":
    main()
