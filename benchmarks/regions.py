"""What two tiers cost, on NSL-KDD.

python -m benchmarks.regions accuracy   # 100 sites in ten regions, beside the same sites in one federation
python -m benchmarks.regions parent     # the parent's traffic and time, as regions and their sites grow
python -m benchmarks.regions scale      # a round of 10,000 sites; eight minutes, and 8 GB of disk
"""

import argparse
import os
import statistics
import tempfile
import time
from itertools import chain
from pathlib import Path

import polars as pl

from benchmarks.protocol import DATA, learners
from fedids.core.machine import cores
from fedids.federation.embedded_regions import Tiers
from fedids.federation.history import RoundRecord, read_rounds
from fedids.federation.region import RegionSite
from fedids.flows import read_flows
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.entries import Head
from fedids.ledger.store import LEDGER_FILE
from fedids.ledger.tiers import REGIONS
from fedids.simulation.config import make_config
from fedids.simulation.region_processes import in_processes
from fedids.simulation.simulate import simulate

ROWS = 125


def accuracy(data: Path, partitions: list[str], seeds: list[int]) -> None:
    """Default settings. The shared model is tested on the fifth of the rows that is held out."""
    print("partition  seed  regions  accuracy  family accuracy  excluded")
    for partition in partitions:
        for seed in seeds:
            for regions in (None, 10):
                settings = {"pool": data, "data.sites": 100, "partition": partition, "seed": seed}
                settings |= {"regions": regions, "baselines": False, "personalisation": "off"}
                with tempfile.TemporaryDirectory() as folder:
                    metrics = simulate(make_config(None, settings), Path(folder)).metrics
                figures = metrics["models"]["federated"]["all"]
                excluded = {name for entry in metrics["rounds"] for name in entry["excluded"]}
                print(
                    f"{partition:9}  {seed:4}  {regions or 'flat':>7}  {figures['accuracy']:8.2%}  "
                    f"{figures['family_accuracy']:15.2%}  {', '.join(sorted(excluded)) or 'none'}",
                    flush=True,
                )


def dealt(table: pl.DataFrame, regions: int, each: int) -> dict[str, dict[str, LocalLearner]]:
    sites = list(learners(table, regions * each, ROWS).items())
    for _, learner in sites:
        learner.adversarial = Rules().defender.adversarial_training
    return {f"region{n:03}": dict(sites[n * each : (n + 1) * each]) for n in range(regions)}


def parent(table: pl.DataFrame, rounds: int = 4) -> None:
    """Each region has its sum before the parent asks, so that only the parent's tier is timed."""
    print("regions  sites  MB a round, to and from regions  with keepers  processor seconds")
    for regions, each in ((5, 3), (5, 100), (10, 3), (20, 3)):
        with (
            tempfile.TemporaryDirectory() as folder,
            Tiers(Path(folder), seed=0).in_threads(dealt(table, regions, each)) as both,
        ):
            federation = both.parent
            coordinator, records, seconds = federation.coordinator, list[RoundRecord](), []
            coordinator.begin(Training(rounds=rounds), Schedule())
            while coordinator.chain.phase == "open":
                ledger, snapshot = coordinator.ledger, coordinator.chain.run.snapshot
                for site in federation.sites.values():
                    assert isinstance(site, RegionSite)
                    site.region.run_round(
                        ledger.prove(0), Head.from_bytes(ledger.head), snapshot.plan, snapshot.state
                    )
                began = time.process_time()
                for _ in range(3):
                    coordinator.step(records.append)
                seconds.append(time.process_time() - began)
        last = records[-1]
        assert len(last.accepted) == regions
        print(
            f"{regions:7}  {regions * each:5}  {(last.bytes_up + last.bytes_down) / 1e6:31.3f}  "
            f"{last.keeper_bytes / 1e6:12.3f}  {statistics.median(seconds[2:]):17.3f}",
            flush=True,
        )


def usage() -> tuple[float, float]:
    """The processor seconds and the peak gigabytes of this process and its children, added up."""
    seconds = peak = 0.0
    children = (path.read_text().split() for path in Path("/proc/self/task").glob("*/children"))
    for process in (Path("/proc", pid) for pid in ("self", *chain.from_iterable(children))):
        ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
        seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        peak += int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return seconds, peak


def scale(table: pl.DataFrame, regions: int, each: int) -> None:
    """Default settings, with 125 rows a site. The first round also encodes the rows and compiles."""
    print(f"{regions * each:,} sites in {regions} regions, in {cores()} processes")
    print("round  seconds  processor seconds  sites summed  peak GB", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        in_processes(Tiers(Path(folder), seed=0), dealt(table, regions, each), cores()) as both,
    ):
        coordinator, records = both.parent.coordinator, list[RoundRecord]()
        coordinator.begin(Training(), Schedule())
        for number in range(3):
            began, before = time.perf_counter(), usage()[0]
            while coordinator.chain.round == number:
                coordinator.step(records.append)
            seconds, (spent, peak) = time.perf_counter() - began, usage()
            if number:
                ledgers = (Path(folder, REGIONS, name, LEDGER_FILE) for name in records[-1].accepted)
                summed = sum(len(read_rounds(ledger)[-1].accepted) for ledger in ledgers)
                print(
                    f"{number:5}  {seconds:7.1f}  {spent - before:17.1f}  {summed:12,}  {peak:7.2f}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("topic", choices=["accuracy", "parent", "scale"])
    parser.add_argument("--data", type=Path, default=DATA, help="NSL-KDD's training file")
    parser.add_argument("--partitions", nargs="+", default=["iid", "dirichlet"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--regions", type=int, default=100)
    parser.add_argument("--each", type=int, default=100, help="sites in a region")
    options = parser.parse_args()
    if options.topic == "accuracy":
        accuracy(options.data, options.partitions, options.seeds)
    elif options.topic == "parent":
        parent(read_flows([options.data]).table)
    else:
        scale(read_flows([options.data]).table, options.regions, options.each)


if __name__ == "__main__":
    main()
