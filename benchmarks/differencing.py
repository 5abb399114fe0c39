"""How near the sums of a real training come to one site's update or gradient, whoever is left out of them.

    python -m benchmarks.differencing [--seed 40]

The best combination of all sums is chosen with the answer in hand, which a coordinator cannot do. So it is
also given for an outsider: a site that answers every round, and is never summed.
"""

import argparse
import logging

import numpy as np

from benchmarks.common import table
from benchmarks.poisoning import dealt
from fedids.learning.local import LocalLearner
from fedids.learning.plan import make_plan
from fedids.learning.rounds import Contribution, advance, start
from fedids.learning.settings import Training

SITES, ROUNDS = 9, 30
SCHEDULES = {
    "nobody": lambda members, done, chance: members,
    "each site in turn": lambda members, done, chance: np.roll(members, done)[1:],
    "3 of 8, the most allowed": lambda members, done, chance: chance.permutation(members)[:5],
    "5 of 8, by sampling": lambda members, done, chance: chance.permutation(members)[:3],
}


def play(sites, schedule, seed):
    """For each round, [sites, 2, weights]: the update and gradient of each summed site, and the outsider."""
    learners = {name: LocalLearner(site, adversarial=True) for name, site in sites.items()}
    training, chance = Training(rounds=ROUNDS), np.random.default_rng(seed)
    plan = make_plan(training, {name: learner.offer(training) for name, learner in learners.items()}, 3)
    *members, outsider = learners
    state, rounds, gradients = start(plan, seed), [], dict.fromkeys(learners, 0)
    while state.round < ROUNDS:
        present = list(schedule(members, state.round, chance) if state.round else members)
        updates = {site: learners[site].train(plan, state).vector for site in (*present, outsider)}
        correction = training.algorithm.correction(plan, state)
        for site, update in updates.items():
            gradients[site] = gradients[site] - update / correction.distance - correction.vector
        learners[outsider]._memory.carried["control"][:] = gradients[outsider]  # as if it were summed
        rounds.append(np.array([(update, gradients[site]) for site, update in updates.items()]))
        mean, counted = rounds[-1][:-1, 0].mean(0), [Contribution(site, 1, state) for site in present]
        state = advance(plan, state, mean, counted, dict.fromkeys(members, 1), frozenset(), True)
        for site in present:
            learners[site].settle(1.0, state.round)
    return rounds


def nearest(vectors, sums):
    """The largest cosine that any combination of the sums has to each vector."""
    basis = np.linalg.qr(np.transpose(sums))[0]
    return np.linalg.norm(vectors @ basis, axis=-1) / np.linalg.norm(vectors, axis=-1)


def spread(cosines):
    return f"{np.median(np.concatenate(cosines)):.2f}, {np.concatenate(cosines).max():.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=40)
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
            sums = [both[:-1, 0].sum(0) for both in rounds]
            own = [nearest(both[:-1, at], [total]) for both, total in zip(rounds, sums, strict=True)]
            summed = nearest(np.vstack([both[:-1, at] for both in rounds]), sums)
            outside = nearest(np.array([both[-1, at] for both in rounds]), sums)
            rows.append([name, spread(own), spread([summed]), spread([outside])])
        table(["left out", "its round's sum", "best combination", "the same, for the outsider"], rows)


if __name__ == "__main__":
    main()
