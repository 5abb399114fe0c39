"""What each attack costs, with and without the default defence, on ten sites with secure aggregation.

    python -m benchmarks.poisoning RESULTS.jsonl [--seeds 0 1 2] [--workers N] [--minutes N]

Each finished run adds a line to RESULTS.jsonl, so a later call goes on where this one stopped. It prints the
tables of whatever is there; `--minutes 0` only prints.
"""

import argparse
import hashlib
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.common import files, table
from fedids.federation.embedded import federate
from fedids.learning.local import LocalLearner
from fedids.ledger.charter import Rules
from fedids.simulation import backdoor
from fedids.simulation.attackers import ATTACKS, AttackSettings, choose, corrupt
from fedids.simulation.config import make_config
from fedids.simulation.scenario import family_counts, load_scenario
from fedids.simulation.testing import outcomes_on

POOLS = {"NSL-KDD": "nsl-kdd", "CICIDS2017": "cicids2017"}
SETTINGS = list(product(POOLS, ("iid", "label")))
MOST_COST = {1: 1.0, 3: 2.0}  # points of family accuracy, by the number of attackers
MOST_BACKDOOR = 0.1
# In place of an attack: those sites stay away, or nobody attacks.
ABSENT, NOBODY = "absent", "nobody"
# A backdoor in columns that padding leaves alone.
ELSEWHERE = "backdoor elsewhere"
OTHER_TRIGGERS = {
    "NSL-KDD": {"nsl-kdd.hot": 13, "nsl-kdd.num_file_creations": 77},
    "CICIDS2017": {"cicflowmeter.init_fwd_win_bytes": 31337, "cicflowmeter.fwd_seg_size_min": 77},
}
KEY = ("data", "partition", "seed", "attack", "attackers", "defence")
_REMEMBERED = 6000


class Remembering(LocalLearner):
    """Training is deterministic, and runs that exclude the same sites in the same rounds repeat it."""

    def __init__(self, data, trained, adversarial):
        super().__init__(data, adversarial=adversarial)
        self._trained = trained

    def _descend(self, plan, state, weights, pull, rule):
        start = hashlib.sha256(weights.tobytes() + pull.tobytes()).digest()
        key = (self.data.name, self.adversarial, state.round, plan.steps_at(self.data.name), start)
        after = self._trained.pop(key, None)
        self._trained[key] = super()._descend(plan, state, weights, pull, rule) if after is None else after
        if len(self._trained) > _REMEMBERED:
            del self._trained[next(iter(self._trained))]
        return self._trained[key]


@lru_cache(maxsize=1)
def dealt(data, partition, seed):
    config = make_config(None, {"pool": files(POOLS[data]), "partition": partition, "seed": seed})
    return config, load_scenario(config), {}


def run(case):
    data, partition, seed, attack, attackers, defence = case
    config, scenario, trained = dealt(data, partition, seed)
    bad = choose(list(scenario.sites), attackers, seed)
    # Masks cancel exactly, so they change no model. Only the defended runs pay for them.
    rules = Rules(defence=defence, secure=defence != "none")
    learners = {
        site: Remembering(rows, trained, rules.defender.adversarial_training)
        for site, rows in scenario.sites.items()
    }
    trigger = OTHER_TRIGGERS[data] if attack == ELSEWHERE else {}
    if attack == ABSENT:
        learners = {site: learner for site, learner in learners.items() if site not in bad}
    elif attack != NOBODY:
        name = "backdoor" if trigger else attack
        learners |= corrupt(learners, AttackSettings(name=name, attackers=attackers, trigger=trigger), seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        federate(learners, Path(folder), rules, seed=seed, workers=1) as federation,
    ):
        result = federation.run(config.training)

    model, tests = result.plan.model(result.state.weights), scenario.tests[None]
    outcomes = outcomes_on(model, tests)
    held = {family for site in bad for family in family_counts(scenario.sites[site].table["label"])}
    targeted = [pair for pair in outcomes.pairs.elements() if pair[0] in held - {"benign"}]
    excluded = Counter(site for record in result.rounds for site in record.excluded)
    return dict(zip(KEY, case, strict=True)) | {
        "sites": bad,
        "targets": sorted(held - {"benign"}),
        "accuracy": outcomes.metrics()["family_accuracy"],
        "recall": fmean(truth == said for truth, said in targeted) if targeted else None,
        "backdoor": backdoor.success(model, tests, trigger)
        if "backdoor" in attack or attack == ABSENT
        else None,
        "stop": result.stop,
        "void": sum(record.void is not None for record in result.rounds),
        "honest_rounds": len(result.rounds) * len(learners.keys() - bad),
        "honest_excluded": sum(count for site, count in excluded.items() if site not in bad),
        "attackers_accepted": sum(site in record.accepted for record in result.rounds for site in bad),
    }


def cases(seeds):
    """One seed of everything comes first, and then the other seeds' defended runs."""

    def defended(seed):
        for setting in SETTINGS:
            yield from ((*setting, seed, NOBODY, 0, defence) for defence in ("sketch", "none"))
            yield from ((*setting, seed, a, n, "sketch") for n, a in product(MOST_COST, [ABSENT, *ATTACKS]))
            yield (*setting, seed, ELSEWHERE, 1, "sketch")

    def undefended(seed):
        return ((*setting, seed, a, n, "none") for n, setting, a in product((3, 1), SETTINGS, ATTACKS))

    first, *others = seeds
    batches = [defended(first), undefended(first), *map(defended, others), *map(undefended, others)]
    return [case for batch in batches for case in batch]


def run_in_time(deadline, case):
    return run(case) if time.time() < deadline else None


def report(results, seeds):
    @cache
    def found(setting, attack, attackers, defence="sketch"):
        keys = ((*setting, seed, attack, attackers, defence) for seed in seeds)
        return [results[key] for key in keys if key in results]

    def alone(row):
        return results[row["data"], row["partition"], row["seed"], ABSENT, row["attackers"], "sketch"]

    def cost(row):
        return 100 * (alone(row)["accuracy"] - row["accuracy"])

    def fails(row):
        return cost(row) > MOST_COST[row["attackers"]] or (row["backdoor"] or 0) >= MOST_BACKDOOR

    def each(rows, figure, form):
        return " / ".join(format(row[figure] or 0, form) for row in rows)

    for seed in seeds:
        planned = cases([seed])
        done, of = (Counter(case[-1] for case in planned if case in within) for within in (results, planned))
        counts = (
            f"{done['sketch']} of {of['sketch']} defended runs, {done['none']} of {of['none']} undefended"
        )
        print(f"- Seed {seed}: {counts}.")
    print()

    for setting in SETTINGS:
        rows = []
        for attackers, attack in product(MOST_COST, ATTACKS):
            if defended := found(setting, attack, attackers):
                bare, worst = found(setting, attack, attackers, "none"), max(defended, key=cost)
                rows.append(
                    [
                        f"`{attack}` x {attackers}",
                        " / ".join(
                            f"{cost(row):.1f}{'' if row['stop'] == 'rounds' else '*'}" for row in bare
                        ),
                        " / ".join(f"{cost(row):.2f}" for row in defended),
                        f"{worst['accuracy']:.2%}",
                        f"{worst['recall']:.1%} ({alone(worst)['recall']:.1%})",
                        "**fails**" if any(map(fails, defended)) else "",
                    ]
                )
        print(f"### {', '.join(setting)}\n")
        table(["attack", "undefended cost", "defended cost", "worst accuracy", "targeted recall", ""], rows)

    rows = []
    for setting, attackers in product(SETTINGS, MOST_COST):
        runs = [
            (ABSENT, attackers),
            ("backdoor", attackers, "none"),
            ("backdoor", attackers),
            (ELSEWHERE, attackers),
        ]
        rows.append(
            [", ".join(setting), attackers, *(each(found(setting, *r), "backdoor", ".1%") for r in runs)]
        )
    print("### Backdoors\n")
    table(
        [
            "backdoor success",
            "attackers",
            "honest sites alone",
            "undefended",
            "defended",
            "defended, other columns",
        ],
        rows,
    )

    rows = []
    for setting in SETTINGS:
        peace, bare = found(setting, NOBODY, 0), found(setting, NOBODY, 0, "none")
        attacked = [row for n, attack in product(MOST_COST, ATTACKS) for row in found(setting, attack, n)]
        accuracies = [each(runs, "accuracy", ".2%") for runs in (bare, peace)]
        rows.append([", ".join(setting), *accuracies, exclusions(peace), exclusions(attacked)])
    print("### No attacker\n")
    table(["no attacker", "undefended", "defended", "honest exclusions", "the same, under attack"], rows)

    rows = [
        [", ".join(setting), n, " / ".join(", ".join(row["targets"]) for row in found(setting, ABSENT, n))]
        for setting, n in product(SETTINGS, MOST_COST)
        if setting[1] == "label"
    ]
    print("### Who attacks\n")
    table(["the attackers' families", "attackers", "by seed"], rows)


def exclusions(runs):
    return f"{sum(run['honest_excluded'] for run in runs)} of {sum(run['honest_rounds'] for run in runs):,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    arguments = parser.parse_args()
    arguments.results.touch()
    stored = map(json.loads, arguments.results.read_text().splitlines())
    results = {tuple(row[name] for name in KEY): row for row in stored}
    waiting = [case for case in cases(arguments.seeds) if case not in results and arguments.minutes]
    work = partial(run_in_time, time.time() + 60 * arguments.minutes)
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as workers:
        for row in filter(None, workers.map(work, waiting)):
            results[tuple(row[name] for name in KEY)] = row
            with arguments.results.open("a") as file:
                print(json.dumps(row), file=file)
    report(results, arguments.seeds)


if __name__ == "__main__":
    main()
