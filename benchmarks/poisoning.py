"""What one attacker costs under the default defence. Masks and the ledger change no model, and are left out.

    python -m benchmarks.poisoning RESULTS.csv [--seed 80] [--only TEXT] [--minutes N]

Each finished run adds a row to RESULTS.csv, so a later call goes on where this one stopped. It then prints a
summary; `--minutes 0` only prints. Thresholds were chosen on seeds from 100 up.
"""

import argparse
import csv
import logging
import time
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import DATA, files, table
from fedids.features.context import HostContext
from fedids.features.inputs import features_of
from fedids.flows import ReadOptions, read_flows
from fedids.learning.local import LocalLearner
from fedids.learning.plan import make_plan
from fedids.learning.settings import Training
from fedids.learning.site_data import SiteData
from fedids.simulation import backdoor
from fedids.simulation.attackers import AttackSettings, choose, corrupt
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario
from fedids.simulation.testing import outcomes_on
from tests.defence import screener

CAPTURES = DATA.parent / "captures"
ROWS, ROUNDS = 30_000, 30
# In place of an attack: nobody attacks, or the attacker's site stays away.
NOBODY, ABSENT = "nobody", "absent"
EVERYWHERE = ("label-flip x2", "sleeper", "backdoor", "informed")
AT_FOUR_SITES = ("label-flip", "sign-flip", "scale", "noise", "alie", "ipm", "free-rider")


class Case(NamedTuple):
    data: str
    partition: str
    sites: int
    seed: int
    attack: str
    rounds: int = ROUNDS
    defence: str = "sketch"


def cases(seed):
    """The two data sets take turns, and each setting has a seed of its own."""
    settings = [
        (("nsl-kdd", "cicids2017")[number % 2], partition, sites, seed + number)
        for number, (sites, partition) in enumerate(product((4, 6, 10), ("iid", "label", "dirichlet")))
    ]
    for setting in settings:
        yield from (Case(*setting, attack) for attack in (NOBODY, ABSENT, *EVERYWHERE))
    for number, sites in enumerate((3, 4, 5, 6, 8, 12, 20)):
        yield Case("zeek", "captures", sites, seed + number, NOBODY, 60)
    yield from (Case("kddtest", "iid", 6, seed, attack, 12) for attack in (ABSENT, "sleeper"))
    for number, (sites, data) in enumerate(product((4, 6), ("nsl-kdd", "cicids2017"))):
        yield Case(data, "dirichlet", sites, seed + 10 + number, NOBODY, 60)
    for setting in (settings[0], settings[2]):
        yield from (Case(*setting, attack) for attack in AT_FOUR_SITES)
        yield from (Case(*setting, attack, defence="none") for attack in (NOBODY, *EVERYWHERE))


@cache
def pool(data):
    paths = files("nsl-kdd")[1:] if data == "kddtest" else files(data)[:1]
    flows = read_flows(paths, ReadOptions())
    rows = np.random.default_rng(0).permutation(flows.table.height)[:ROWS]
    return replace(flows, table=flows.table[np.sort(rows)])


@cache
def captures():
    """The start of each small Zeek log. Only an infected host's TCP flows count as attacks."""
    tables = []
    for capture in pl.read_csv(CAPTURES / "truth.csv").iter_rows(named=True):
        path = CAPTURES / capture["file"]
        if "conn.log" in path.name and path.stat().st_size < 2.5e6:
            flows = HostContext().extend(read_flows([path], ReadOptions()).table.head(6000))
            bad = pl.col("src_ip").is_in((capture["malicious"] or "").split()) & (pl.col("protocol") == 6)
            tables.append(
                flows.with_columns(label=pl.when(bad).then(pl.lit("botnet")).otherwise(pl.lit("benign")))
            )
    return tables


def unlike_sites(sites, seed):
    """Captures of different lengths, with at least one all benign and one with many attacks."""
    generator = np.random.default_rng(seed)
    while True:
        drawn = np.resize(generator.permutation(len(captures())), sites)
        tables = [captures()[n].head(generator.choice([300, 1000, 3000, 6000])) for n in drawn]
        shares = [backdoor.is_attack(rows).mean() for rows in tables]
        if min(shares) == 0 and max(shares) > 0.3:
            return {f"site-{n:02}": SiteData(f"site-{n:02}", rows, seed) for n, rows in enumerate(tables)}


@lru_cache(maxsize=1)
def dealt(data, partition, sites, seed):
    if data == "zeek":
        return unlike_sites(sites, seed), None
    config = make_config(None, {"sites": sites, "partition": partition, "alpha": 0.1, "seed": seed})
    scenario = load_scenario(config, {None: pool(data)})
    return {name: site for name, site in scenario.sites.items() if len(site.training)}, scenario.tests[None]


def random_trigger(flows, seed):
    columns = [feature.column for feature in features_of(flows) if feature.is_number]
    return dict(
        zip(
            np.random.default_rng(seed).choice(columns, 3, replace=False).tolist(),
            (777, 31337, 77),
            strict=True,
        )
    )


def run(case):
    sites, tests = dealt(*case[:4])
    defended = case.defence == "sketch"
    learners = {name: LocalLearner(site, adversarial=defended) for name, site in sites.items()}
    bad = [] if case.attack == NOBODY else choose(list(sites), 1, case.seed)
    trigger = tests and random_trigger(tests[0].table, case.seed)
    if case.attack == ABSENT:
        del learners[bad[0]]
    elif bad:
        name, _, strength = case.attack.partition(" x")
        attack = AttackSettings(name=name, strength=strength or None, trigger=trigger)
        learners |= corrupt(learners, attack, case.seed)
    training = Training(rounds=case.rounds)
    plan = make_plan(training, {name: learner.offer(training) for name, learner in learners.items()}, 3)
    plan = plan.fitted(sum(learner.statistics(plan) for learner in learners.values()))
    counts = []
    state, barred, excluded = screener.train(learners, plan, case.seed, defended, counts)
    model = plan.model(state.weights)
    triggered = backdoor.success(model, tests, trigger) if case.attack in ("backdoor", ABSENT) else None
    honest = learners.keys() - bad
    voters = {site: learners[site] for site in honest - barred}
    return case._asdict() | {
        "accuracy_percent": tests and round(100 * outcomes_on(model, tests).metrics()["family_accuracy"], 2),
        "backdoor_percent": triggered and round(100 * triggered, 1),
        "attacker_barred": len(barred - honest),
        "honest_barred": len(barred & honest),
        "honest_excluded": sum(excluded[site] for site in honest),
        "withheld": int(screener.withheld(voters, plan, state, counts)),
        "withheld_under_false_counts": int(screener.withheld(voters, plan, state, counts, forged=True)),
    }


def report(runs):
    setting = ["data", "partition", "sites", "seed", "rounds"]
    alone = runs.filter(attack=ABSENT).select(*setting, alone="accuracy_percent")
    runs = runs.join(alone, setting, "left").with_columns(cost=pl.col("alone") - pl.col("accuracy_percent"))

    def cell(row):
        success = f", {row['backdoor_percent']}%" if row["attack"] == "backdoor" else ""
        return f"{row['cost']:.1f}{success}" + "*" * row["attacker_barred"] + "†" * row["withheld"]

    for chosen, attacks in (
        (runs.filter(defence="sketch"), EVERYWHERE),
        (runs.filter(defence="sketch"), AT_FOUR_SITES),
        (runs.filter(defence="none"), EVERYWHERE),
    ):
        rows = []
        for key, group in chosen.filter(pl.col("attack").is_in(attacks)).group_by(
            setting, maintain_order=True
        ):
            cells = {row["attack"]: cell(row) for row in group.iter_rows(named=True)}
            rows.append([*key[:3], *(cells.get(attack, "") for attack in attacks)])
        table([*setting[:3], *attacks], rows)
    quiet = pl.col("attack").is_in([NOBODY, ABSENT])
    for name, chosen in (("Without an attacker", quiet), ("With one", ~quiet)):
        some = runs.filter(chosen, defence="sketch")
        barred, excluded = some["honest_barred"].sum(), some["honest_excluded"].sum()
        print(f"{name}, in {some.height} runs: {barred} honest sites barred, {excluded} updates excluded.")
        print(f"{some['withheld'].sum()} models were withheld.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=80)
    parser.add_argument("--only", default="", help="run the cases whose row holds this text")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    path, deadline = arguments.results, time.time() + 60 * arguments.minutes
    done = set(pl.read_csv(path).select(Case._fields).rows()) if path.exists() else set()
    for case in cases(arguments.seed):
        if case not in done and arguments.only in ",".join(map(str, case)) and time.time() < deadline:
            row = run(case)
            with path.open("a") as file:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row)
    report(pl.read_csv(path, infer_schema_length=None))


if __name__ == "__main__":
    main()
