"""Whole processes against Flower with PyTorch, on NSL-KDD with ten sites.

    .venv-bench/bin/python -m benchmarks.race [workload] [skew] [--rounds N]

workload: both train the same MLP on the same rows, five epochs a round at batch 64.
skew: each site has one attack family. The peer keeps that recipe, we use our defaults, and the goal is 98%.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import FEDIDS, cost_of, files, prepared, table

EPOCHS, BATCH, GOAL = 5, 64, 0.98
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


def report(title, results):
    print(title, "\n")
    rows = []
    for name, (cost, history) in results.items():
        goal = next((f"{seconds:.1f} s" for accuracy, seconds in history if accuracy >= GOAL), "never")
        best = max(accuracy for accuracy, _ in history)
        rows.append([name, len(history), f"{cost.seconds:.1f}", f"{cost.gigabytes:.2f}", f"{best:.2%}", goal])
    table(["", "rounds", "seconds", "GB", "best validation accuracy", f"to {GOAL:.0%}"], rows)
    theirs, *ours = results
    for name in ours:
        print(f"{name}: {results[theirs][0].seconds / results[name][0].seconds:.1f} times faster in all\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="*", default=["workload", "skew"])
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "workload" in options.races:
            work = [
                "--rounds",
                options.rounds,
                "--set",
                f"local_epochs={EPOCHS}",
                "--set",
                f"batch_size={BATCH}",
            ]
            results = {
                "Flower with PyTorch": flower(folder, "iid", options.rounds),
                "fedids": fedids(folder / "workload", *work),
            }
            report("IID, equal work", results)
        if "skew" in options.races:
            results = {
                "Flower with PyTorch": flower(folder, "label", options.rounds),
                "fedids": fedids(folder / "skew", "--partition", "label"),
            }
            report("One attack family a site", results)


if __name__ == "__main__":
    main()
