"""Races whole processes against Flower with the tuned PyTorch loop, on NSL-KDD with ten sites.

    .venv-bench/bin/python -m benchmarks.race [workload] [skew] [--rounds N] [--turns N]

The two sides take turns, and always run the same number of rounds.
workload: both train the same MLP on the same rows, five epochs a round at batch 64.
skew: each site has one attack family. The peer keeps that recipe, and our rounds have their shorter default.
"""

import argparse
import compileall
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import FEDIDS, cost_of, files, prepared, table

EPOCHS, BATCH, GOAL = 5, 64, 0.98
RACES = {
    "workload": (
        "IID, equal work",
        "iid",
        ["--set", f"local_epochs={EPOCHS}", "--set", f"batch_size={BATCH}"],
    ),
    "skew": ("One attack family a site, unequal work", "label", []),
}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def flower(folder, partition, rounds):
    """The cost, and each round's validation accuracy with the seconds since the start."""
    plan, scenario = prepared(pool=files("nsl-kdd"), partition=partition)
    sites = {site: data.examples(plan) for site, data in scenario.sites.items()}
    for site, rows in sites.items():
        np.savez(folder / site, inputs=rows.inputs[rows.training], classes=rows.classes[rows.training])
    np.savez(
        folder / "validation",
        inputs=np.concatenate([rows.inputs[rows.validation] for rows in sites.values()]),
        classes=np.concatenate([rows.classes[rows.validation] for rows in sites.values()]),
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    widths = [plan.width, *plan.training.hidden, len(plan.classes)]
    setup = {"widths": widths, "sites": len(sites), "epochs": EPOCHS, "batch": BATCH}
    (folder / "setup.json").write_text(json.dumps({**setup, "rounds": rounds, "port": port}))
    commands = [[sys.executable, "-m", "benchmarks.flower_peer", folder, name] for name in ("server", *sites)]
    offline = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    began = time.time()
    cost = cost_of(commands, env=os.environ | offline, **QUIET)
    history = json.loads((folder / "history.json").read_text())
    return cost, [(entry["accuracy"], entry["time"] - began) for entry in history]


def fedids(folder, *options):
    """Secure aggregation, the defence and the ledger are on. The peer has no baselines or personalisation."""
    data = [part for path in files("nsl-kdd") for part in ("--data", path)]
    command = [*FEDIDS, "simulate", "--out", folder, *data, "--no-baselines", "--set", "personalisation=off"]
    cost = cost_of([[*command, *options]], **QUIET)
    rounds = json.loads((folder / "metrics.json").read_text())["rounds"]
    # Reading, testing and the report are all charged before the first round.
    ends = np.cumsum([entry["seconds"] for entry in rounds])
    ends += cost.seconds - ends[-1]
    return cost, [(entry["accuracy"], end) for entry, end in zip(rounds, ends, strict=True)]


def warm_up():
    """Compile fedids' bytecode, as pip did the peer's, and its Numba loops, as a user's first run does."""
    compileall.compile_dir(Path(find_spec("fedids").origin).parent, quiet=1)
    _, cost, _ = timed(fedids, "--rounds", 3)
    print(f"A first run of three rounds took {cost.seconds:.1f} s, with any compiling.\n", flush=True)


def timed(side, *arguments):
    """A side's processor seconds, and its result, from a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        before = os.times()
        cost, history = side(Path(folder), *arguments)
        after = os.times()
    spent = after.children_user + after.children_system - before.children_user - before.children_system
    return spent, cost, history


def race(title, partition, options, rounds, turns):
    print(f"{title}, {rounds} rounds\n", flush=True)
    rows, ratios = [], []
    for turn in range(1, turns + 1):
        results = {
            "Flower": timed(flower, partition, rounds),
            "fedids": timed(fedids, "--partition", partition, "--rounds", rounds, *options),
        }
        for name, (spent, cost, history) in results.items():
            goal = next((f"{seconds:.1f} s" for accuracy, seconds in history if accuracy >= GOAL), "never")
            best = max(accuracy for accuracy, _ in history)
            figures = f"{cost.seconds:.1f}", f"{spent:.1f}", f"{cost.gigabytes:.2f}", f"{best:.2%}"
            rows.append([f"{name}, turn {turn}", *figures, goal])
        ratios.append(results["Flower"][1].seconds / results["fedids"][1].seconds)
    table(["", "seconds", "processor seconds", "GB", "best validation accuracy", f"to {GOAL:.0%}"], rows)
    print(f"fedids is {median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f})\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    warm_up()
    for name in options.races:
        race(*RACES[name], options.rounds, options.turns)


if __name__ == "__main__":
    main()
