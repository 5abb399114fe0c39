"""The real data sets, and measuring whole processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedids.datasets.catalogue import find_data_set
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import make_plan
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario

DATA = Path(os.environ.get("FEDIDS_DATA", Path(__file__).resolve().parents[2] / "shared/data"))
FEDIDS = [sys.executable, "-m", "fedids"]


def files(name):
    return list(find_data_set(name, DATA).paths)


def three_sites():
    """The three-data-set run: CICIDS2017, UNSW-NB15 and KDDTrain+."""
    return {"cic": files("cicids2017"), "unsw": files("unsw-nb15"), "kdd": files("nsl-kdd")[:1]}


def prepared(**settings):
    """The plan and the scenario of a run, as `simulate` would make them."""
    config = make_config(None, settings)
    scenario = load_scenario(config)
    offers = {site: LocalLearner(data).schema(config.training) for site, data in scenario.sites.items()}
    return make_plan(config.training, offers, config.rules.cohort), scenario


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


def cost_of(commands, **options):
    """Runs the commands side by side. Memory is their peak proportional set size: shared pages count once."""
    began, peak = time.perf_counter(), 0
    processes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
    try:
        while running := [process for process in processes if process.poll() is None]:
            if any(process.returncode for process in processes):
                break
            peak = max(peak, sum(map(_kilobytes, running)))
            with suppress(subprocess.TimeoutExpired):
                running[0].wait(0.5 * len(running))
        if failed := [process.args for process in processes if process.returncode]:
            raise SystemExit(f"failed: {' '.join(failed[0])}")
    finally:
        for process in processes:
            process.kill()
    return Cost(time.perf_counter() - began, peak * 1024 / 1e9)


def _kilobytes(process):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return 0


def table(headings, rows):
    """Prints Markdown."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
