"""What each attack costs, with and without the default defence, on ten sites with secure aggregation.

    python -m benchmarks.poisoning RESULTS.jsonl [--seeds 0 1 2] [--workers N] [--minutes N]

Each finished run adds a line to RESULTS.jsonl, so a later call goes on where this one stopped. It writes
whatever is there to RESULTS.csv, and prints a summary; `--minutes 0` only prints.
"""

import argparse
import hashlib
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean

import polars as pl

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
ATTACKERS = (1, 3)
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
            yield from ((*setting, seed, a, n, "sketch") for n, a in product(ATTACKERS, [ABSENT, *ATTACKS]))
            yield (*setting, seed, ELSEWHERE, 1, "sketch")

    def undefended(seed):
        return ((*setting, seed, a, n, "none") for n, setting, a in product((3, 1), SETTINGS, ATTACKS))

    first, *others = seeds
    batches = [defended(first), undefended(first), *map(defended, others), *map(undefended, others)]
    return [case for batch in batches for case in batch]


def run_in_time(deadline, case):
    return run(case) if time.time() < deadline else None


def report(results, path):
    """Writes a row for each run, and prints each attack's worst cost."""

    def cost(row):
        alone = results.get((row["data"], row["partition"], row["seed"], ABSENT, row["attackers"], "sketch"))
        return (
            round(100 * (alone["accuracy"] - row["accuracy"]), 2)
            if alone and row["attack"] in ATTACKS
            else None
        )

    runs = pl.DataFrame(
        [
            {name: row[name] for name in KEY}
            | {
                "cost_points": cost(row),
                "backdoor_percent": row["backdoor"] and round(100 * row["backdoor"], 1),
                "accuracy_percent": round(100 * row["accuracy"], 2),
            }
            for _, row in sorted(results.items())
        ],
        infer_schema_length=None,
    )
    runs.write_csv(path)
    columns = list(product(ATTACKERS, ("none", "sketch")))
    worst = [
        [
            attack,
            *(runs.filter(attack=attack, attackers=n, defence=d)["cost_points"].max() for n, d in columns),
        ]
        for attack in ATTACKS
    ]
    table(["worst cost", *(f"{n} attacking, {defence}" for n, defence in columns)], worst)
    for name, attacked in (("Without attackers", False), ("Under attack", True)):
        chosen = [
            row
            for row in results.values()
            if row["defence"] == "sketch"
            and (row["attack"] in ATTACKS if attacked else row["attack"] == NOBODY)
        ]
        excluded, sent = (sum(row[name] for row in chosen) for name in ("honest_excluded", "honest_rounds"))
        print(f"{name}, {excluded} of {sent:,} honest updates were excluded.")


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
    report(results, arguments.results.with_suffix(".csv"))


if __name__ == "__main__":
    main()
