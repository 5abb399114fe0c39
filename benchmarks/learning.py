"""Measures quality on real data, with every default on: secure aggregation, the defence and the ledger.

    python -m benchmarks.learning [TOPIC...] [--seeds 2 3 4] [--keep FOLDER] [--workers N]

`--keep` stores each run's metrics, so that a later call goes on where this one stopped. A figure is the mean
and range over the seeds. Seed 1 is left out, since the trees were tuned on it.
"""

import argparse
import json
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import files, table, three_sites
from fedids.simulation.config import make_config
from fedids.simulation.simulate import Worse, simulate

POOLS = {"NSL-KDD": "nsl-kdd", "CICIDS2017": "cicids2017"}
KINDS = ("local", "federated", "personalised", "centralised")
SHARED_ONLY = {"baselines": False, "personalisation": "off"}


def pooled(**variants):
    return {
        f"{name}, {variant}": {"pool": files(data), **settings}
        for name, data in POOLS.items()
        for variant, settings in variants.items()
    }


def slow_site():
    slow = {"pool": files("nsl-kdd"), "slow": {"site-01": 10}, **SHARED_ONLY}
    return {
        f"NSL-KDD, {partition}, {mode}": {**slow, "partition": partition, **settings}
        for partition in ("iid", "label")
        for mode, settings in (("synchronous", {}), ("asynchronous", {"buffer": 9, "rounds": 100}))
    }


def networks():
    return {path.name.split("-")[1]: path for path in files("netflow-v2")}


def personalisers():
    """Per-FedAvg's own step beside trees and tuning, on 20,000 rows of each source."""
    cases = {
        "four networks": {"site": networks()},
        "NSL-KDD, label": {"pool": files("nsl-kdd"), "partition": "label"},
    }
    ways = (("scaffold", "trees"), ("scaffold", "tune"), ("maml", "adapt"), ("maml", "tune"))
    return {
        f"{name}, {strategy} and {way}": case
        | {"strategy": strategy, "personalisation": way, "most_rows": 20_000, "baselines": False}
        for name, case in cases.items()
        for strategy, way in ways
    }


def transfer():
    training, test = files("nsl-kdd")
    cases = {"KDDTrain+ to KDDTest+": {"pool": [training], "data.test": [test]}}
    for name, path in networks().items():
        others = {other: paths for other, paths in networks().items() if other != name}
        cases[f"{name} left out"] = {"site": others, "data.test": [path]}
    return {name: {**settings, **SHARED_ONLY} for name, settings in cases.items()}


def spread(values, style):
    mean, low, high = (format(value, style) for value in (fmean(values), min(values), max(values)))
    return mean if low == high else f"{mean} ({low.rstrip('%')} to {high.rstrip('%')})"


def over_seeds(runs, kind, figure, style, site=None):
    models = [run["models"][kind] for run in runs]
    return spread([(model["sites"][site] if site else model["all"])[figure] for model in models], style)


def by_kind(results):
    def cell(runs, kind):
        if kind not in runs[0]["models"]:
            return ""
        accuracy = over_seeds(runs, kind, "family_accuracy", ".2%")
        return f"{accuracy} / {over_seeds(runs, kind, 'macro_f1', '.3f')}"

    kinds = [kind for kind in KINDS if any(kind in runs[0]["models"] for runs in results.values())]
    rows = [[name, *(cell(runs, kind) for kind in kinds)] for name, runs in results.items()]
    table(["family accuracy / macro F1", *kinds], rows)


def by_site(figure, style, results):
    for name, runs in results.items():
        rows = [
            [site or "all rows", *(over_seeds(runs, kind, figure, style, site) for kind in KINDS)]
            for site in (*runs[0]["sites"], None)
        ]
        table([f"{name}: {figure}", *KINDS], rows)


def detection(results):
    figures = ("accuracy", "recall", "false_positive_rate", "f1")
    rows = [
        [name, *(over_seeds(runs, "federated", f, ".1%") for f in figures)] for name, runs in results.items()
    ]
    table(["shared model", *figures], rows)


def virtual_time(results):
    """The goal is a tenth of a point below the validation accuracy that the synchronous run ends with."""

    def to_goal(metrics, synchronous):
        goal = synchronous["rounds"][-1]["accuracy"] - 0.001
        return next(
            (r["virtual_seconds"] for r in metrics["rounds"] if (r["accuracy"] or 0) >= goal), math.inf
        )

    by_kind(results)
    rows = [
        [
            name,
            f"{fmean(metrics['rounds'][-1]['virtual_seconds'] for metrics in runs):.0f}",
            f"{fmean(map(to_goal, runs, results[name.replace('asynchronous', 'synchronous')])):.0f}",
        ]
        for name, runs in results.items()
    ]
    table(["virtual seconds", "in all", "to the goal"], rows)


def topics():
    skewed = {"partition": "label", **SHARED_ONLY}
    strategies = {name: {"strategy": name, **skewed} for name in ("fedavg", "fedprox", "fedadam")}
    dirichlet = {f"alpha {a}": {"partition": "dirichlet", "alpha": a, **SHARED_ONLY} for a in (0.5, 0.1)}
    return {
        "partitions": (pooled(label={"partition": "label"}, iid={}), by_kind),
        "three": ({"three data sets": {"site": three_sites()}}, partial(by_site, "accuracy", ".2%")),
        "netflow": ({"four networks": {"site": networks()}}, partial(by_site, "f1", ".4f")),
        "dirichlet": (pooled(**dirichlet), by_kind),
        "missing": (pooled(missing={"failure": 0.3, **skewed}), by_kind),
        "slow": (slow_site(), virtual_time),
        "privacy": (
            {
                f"NSL-KDD, epsilon {e}": {"pool": files("nsl-kdd"), "epsilon": e, **SHARED_ONLY}
                for e in (3, 1)
            },
            by_kind,
        ),
        "cnn-lstm": (pooled(**{"cnn-lstm": {"model": "cnn-lstm", **SHARED_ONLY}}), by_kind),
        "transfer": (transfer(), detection),
        "maml": (personalisers(), by_kind),
        "strategies": (pooled(**strategies), by_kind),
    }


def run(settings, seed, path):
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            try:
                simulate(make_config(None, {**settings, "seed": seed}), Path(folder))
            except Worse:
                print(f"{path.stem}: the model was withheld", flush=True)
            path.write_text(Path(folder, "metrics.json").read_text())
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = topics()
    parser.add_argument("topics", nargs="*", default=list(known), help=", ".join(known))
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool,
    ):
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        pending = {
            (name, seed): pool.submit(run, settings, seed, folder / f"{name} {seed}.json")
            for topic in options.topics
            for name, settings in known[topic][0].items()
            for seed in options.seeds
        }
        for topic in options.topics:
            cases, show = known[topic]
            results = {name: [pending[name, seed].result() for seed in options.seeds] for name in cases}
            rounds = [entry for runs in results.values() for metrics in runs for entry in metrics["rounds"]]
            void, excluded = sum(bool(r["void"]) for r in rounds), sum(len(r["excluded"]) for r in rounds)
            print(f"## {topic}\n\n{len(rounds):,} rounds, {void} void, {excluded} exclusions\n")
            for name, runs in results.items():
                if investigated := sum(bool(metrics["investigation"]) for metrics in runs):
                    print(f"{name}: {investigated} of {len(runs)} runs were investigated.\n")
            show(results)


if __name__ == "__main__":
    main()
