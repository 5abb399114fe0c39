"""Measures what attackers cost, through the whole protocol: masks, keepers, judgements and any investigation.

    python -m benchmarks.poisoning RESULTS.csv [--seeds 1,2,3] [--only REGEX] [--minutes N]

Each finished run adds a row to RESULTS.csv, so a later call goes on where this one stopped. It then prints a
summary; `--minutes 0` only prints. Thresholds were chosen on seeds from 100 up.
"""

import argparse
import csv
import logging
import re
import tempfile
import time
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import DATA, files, table
from fedids.features.context import HostContext
from fedids.features.inputs import features_of
from fedids.federation.embedded import federate
from fedids.federation.shared_model import with_candidates
from fedids.flows import ReadOptions, read_flows
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.learning.privacy.bounds import FEWEST_ROWS
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules
from fedids.simulation.attackers import AttackSettings, choose, corrupt
from fedids.simulation.attacks import backdoor
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario
from fedids.simulation.testing import outcomes_on
from tests.federation.rig import silence

CAPTURES = DATA.parent / "captures"
ROWS, ROUNDS = 30_000, 30
# In place of an attack: nobody attacks, the attackers' sites stay away, or the coordinator drops updates.
NOBODY, ABSENT, DROPPING = "nobody", "absent", "dropping"
POISONERS = ("label-flip x2", "sleeper", "informed")
SCHEMERS = ("wreck", "frame", "false-alarm")


class Case(NamedTuple):
    data: str
    partition: str
    sites: int
    seed: int
    attack: str
    attackers: int = 1
    defence: str = "blind"


def cases(seeds):
    """The two data sets take turns among the nine settings. The further attacks are run in two of them."""
    settings = [
        (("nsl-kdd", "cicids2017")[number % 2], partition, sites)
        for number, (sites, partition) in enumerate(product((4, 6, 10), ("iid", "label", "dirichlet")))
    ]
    for seed, setting in product(seeds, settings):
        yield from (Case(*setting, seed, attack) for attack in (NOBODY, ABSENT, *POISONERS, "backdoor"))
        yield from (Case(*setting, seed, "backdoor", 1, defence) for defence in ("sketch", "ensemble"))
        yield Case(*setting, seed, NOBODY, 1, "sketch")
        if setting[0] == "cicids2017":
            yield Case(*setting, seed, NOBODY, 1, "sketch-only")
    for seed, setting in product(seeds, (settings[2], settings[4])):
        yield from (Case(*setting, seed, attack) for attack in SCHEMERS)
        yield Case(*setting, seed, DROPPING, 1, "ensemble")
        if setting[2] > 4:  # where two are a minority
            yield from (Case(*setting, seed, attack, 2) for attack in (ABSENT, "informed", "frame"))
    for seed, defence in product(seeds, ("blind", "sketch")):
        # Its families overlap, so that honest sites have cause to object.
        for setting in (("dirichlet", 3), ("dirichlet", 4), ("label", 6), ("dirichlet", 10)):
            yield Case("unsw-nb15", *setting, seed, NOBODY, 1, defence)
        for attack in (NOBODY, "informed", "label-flip x2"):
            yield Case("unsw-nb15", "iid", 4, seed, attack, 1, defence)
            yield Case("nsl-kdd", "iid", 3, seed, attack, 1, defence)  # too few sites for an investigation
    yield from (Case("unsw-nb15", "iid", 4, seed, ABSENT) for seed in seeds)
    for seed, sites in product(seeds, (3, 4, 5, 8, 12)):
        yield Case("zeek", "captures", sites, seed, NOBODY)


@cache
def pools(data):
    """The rows that are dealt to the sites, and all others."""
    flows = read_flows(files(data)[:1], ReadOptions())
    rows = np.split(np.random.default_rng(0).permutation(flows.table.height), [ROWS])
    return [replace(flows, table=flows.table[np.sort(part)]) for part in rows]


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
    for drawn in count(seed, 1000):  # a site with too few rows would not train
        config = make_config(None, {"sites": sites, "partition": partition, "alpha": 0.1, "seed": drawn})
        scenario = load_scenario(config, {None: pools(data)[0]})
        if min(len(site.training) for site in scenario.sites.values()) >= FEWEST_ROWS:
            break
    return scenario.sites, scenario.tests[None]


def random_trigger(flows, seed):
    columns = [feature.column for feature in features_of(flows) if feature.is_number]
    return dict(
        zip(
            np.random.default_rng(seed).choice(columns, 3, replace=False).tolist(),
            (777, 31337, 77),
            strict=True,
        )
    )


def drop_updates(federation, victim):
    """In two rounds of four, another site's updates are lost, except where the victim is left out."""

    def dropped(statement):
        chain = federation.coordinator.chain
        return statement.kind == "Train" and statement.round % 4 > 1 and victim not in chain.run.plan.left_out

    silence(federation, min(federation.sites.keys() - {victim}), dropped, heard=True)


def trained(learners, defence, seed, meddle=None):
    """The result of a training, or of its investigation if a site objects."""
    with (
        tempfile.TemporaryDirectory() as folder,
        federate(learners, Path(folder), Rules(defence=defence), seed=seed, workers=0) as federation,
    ):
        if meddle:
            meddle(federation)
        return federation.run(Training(rounds=ROUNDS)), federation.coordinator.chain.run.barred


def admitted(result, learners):
    """The model of each of these sites. Those that admit the same candidates share one."""
    model, candidates = result.plan.model(result.state.weights), result.state.candidates
    if not candidates:
        return [model] * len(learners)
    said = [learner.judge(result.plan, result.state) for learner in learners]
    models = {one.refused: with_candidates(model, candidates, result.head, one) for one in said}
    return [models[one.refused] for one in said]


def run(case):
    sites, tests = dealt(*case[:4])
    adversarial = Rules(defence=case.defence).defender.adversarial_training
    learners = {name: LocalLearner(site, adversarial=adversarial) for name, site in sites.items()}
    chosen, trigger = choose(list(sites), case.attackers, case.seed), None
    if tests:
        trigger = random_trigger(tests[0].table, case.seed)
    bad = [] if case.attack in (NOBODY, DROPPING) else chosen
    honest = {name: learner for name, learner in learners.items() if name not in bad}
    if case.attack == ABSENT:
        learners = honest
    elif bad:
        name, _, strength = case.attack.partition(" x")
        attack = AttackSettings(name=name, attackers=len(bad), strength=strength or None, trigger=trigger)
        learners |= corrupt(learners, attack, case.seed)
    meddle = (lambda federation: drop_updates(federation, chosen[0])) if case.attack == DROPPING else None
    result, barred = trained(learners, case.defence, case.seed, meddle)
    models = admitted(result, [learner for name, learner in honest.items() if name in result.plan.rows])
    accuracy = {
        model: outcomes_on(model, tests).metrics()["family_accuracy"] for model in set(models) if tests
    }
    tried = tests and case.attack in ("backdoor", NOBODY)
    honest_cicids = (case.data, case.attack) == ("cicids2017", NOBODY)
    others = honest_cicids and outcomes_on(models[0], pools(case.data)[1:]).metrics()
    return case._asdict() | {
        "accuracy_percent": tests and round(100 * np.mean([accuracy[model] for model in models]), 2),
        "backdoor_percent": round(100 * (backdoor.mean_success(models, tests, trigger) or 0), 1)
        if tried
        else None,
        "false_positive_percent": round(100 * others["false_positive_rate"], 2) if others else None,
        "investigated": int(bool(result.state.candidates)),
        "withheld": int(not result.usable),
        "attackers_barred": len(barred - honest.keys()),
        "honest_barred": len(barred & honest.keys()),
    }


def spread(values):
    return f"{values.mean():.1f} ({values.min():.1f} to {values.max():.1f})" if values.count() else ""


def report(runs):
    setting = ["sites", "partition", "data"]
    same = [*setting, "seed", "attackers"]
    # Two sites cannot train, so among three the cost is against an honest third.
    baseline = pl.col("attack") == pl.when(pl.col("sites") > 3).then(pl.lit(ABSENT)).otherwise(pl.lit(NOBODY))
    alone = runs.filter(baseline, defence="blind").select(*same, alone="accuracy_percent")
    untaught = runs.filter(attack=NOBODY, defence="blind").select(*same, untaught="backdoor_percent")
    runs = runs.join(alone, same, "left").join(untaught, same, "left")
    runs = runs.with_columns(
        cost=pl.col("alone") - pl.col("accuracy_percent"),
        gained=pl.col("backdoor_percent") - pl.col("untaught"),
    )

    def show(title, figure, columns):
        print(f"{title}: the mean and range over the seeds.\n")
        rows = [
            [*key, *(spread(group.filter(**chosen)[figure]) for chosen in columns.values())]
            for key, group in runs.group_by(setting, maintain_order=True)
        ]
        table([*setting, *columns], [row for row in rows if any(row[len(setting) :])])

    for defence in ("blind", "sketch"):
        columns = {attack: {"attack": attack, "attackers": 1, "defence": defence} for attack in POISONERS}
        show(f"Points lost under {defence}", "cost", columns)
    defences = ("sketch", "blind", "ensemble")
    columns = {defence: {"attack": "backdoor", "defence": defence} for defence in defences}
    show("A backdoor's success, in points above that of its trigger when nobody attacks", "gained", columns)
    columns = {attack: {"attack": attack, "attackers": 1} for attack in (*SCHEMERS, DROPPING)}
    columns |= {f"two {attack}": {"attack": attack, "attackers": 2} for attack in ("informed", "frame")}
    show("Points lost to further attacks", "cost", columns)
    columns = {defence: {"attack": NOBODY, "defence": defence} for defence in defences[:2]}
    show("Accuracy without an attacker", "accuracy_percent", columns)
    columns = {defence: {"attack": NOBODY, "defence": defence} for defence in ("sketch-only", "blind")}
    show("False positives on the other rows, without and with triggers", "false_positive_percent", columns)
    counted = ["investigated", "withheld", "attackers_barred", "honest_barred"]
    totals = runs.group_by("defence", "attack", "attackers", maintain_order=True).agg(
        pl.len().alias("runs"), pl.col(counted).sum()
    )
    table(totals.columns, totals.rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--only", default="", help="run the cases whose row matches this")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    path, deadline = arguments.results, time.time() + 60 * arguments.minutes
    done = set(pl.read_csv(path).select(Case._fields).rows()) if path.exists() else set()
    for case in cases([int(seed) for seed in arguments.seeds.split(",")]):
        if (
            case not in done
            and re.search(arguments.only, ",".join(map(str, case)))
            and time.time() < deadline
        ):
            row = run(case)
            with path.open("a") as file:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row)
    report(pl.read_csv(path, infer_schema_length=None).cast({pl.selectors.ends_with("_percent"): pl.Float64}))


if __name__ == "__main__":
    main()
