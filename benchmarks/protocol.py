"""Measures what masking, screening and the ledger cost.

    python -m benchmarks.protocol overhead   # ten sites on NSL-KDD, beside bare training and averaging
    python -m benchmarks.protocol scale      # 100 to 1,000 sites

The overhead workload is ten sites with 10,078 random rows each, five epochs at batch 64, Adam and FedAvg.
"""

import argparse
import resource
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedids.federation.embedded import federate
from fedids.federation.history import RoundRecord
from fedids.flows import read_flows
from fedids.learning.local.devices import worker_count
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import make_plan
from fedids.learning.plan.site_data import VALIDATION_SHARE, SiteData
from fedids.learning.rounds import start
from fedids.learning.settings import Training

DATA = Path(__file__).resolve().parents[2] / "shared/data/nsl-kdd/KDDTrain+.txt.gz"
WARM_UP = 2


def learners(table: pl.DataFrame, sites: int, rows: int) -> dict[str, LocalLearner]:
    names = (f"site{number:04}" for number in range(sites))
    return {name: LocalLearner(SiteData(name, table.sample(rows, seed=n), 0)) for n, name in enumerate(names)}


def overhead(table: pl.DataFrame, rounds: int, durable: bool) -> None:
    """Bare and protected rounds alternate, so that both meet the same load."""
    rows = round(10_078 / (1 - VALIDATION_SHARE))
    training = Training(
        strategy="fedavg", optimiser="adam", local_epochs=5, batch_size=64, rounds=WARM_UP + rounds
    )
    bare = learners(table, 10, rows)
    plan = make_plan(training, {name: learner.schema(training) for name, learner in bare.items()}, 3)
    state, bare_seconds = start(plan, 0), []

    def bare_round(_: RoundRecord) -> None:
        nonlocal state
        began = time.perf_counter()
        updates = list(pool.map(lambda learner: learner.train(plan, state).vector, bare.values()))
        state = replace(state, round=state.round + 1, weights=state.weights + np.mean(updates, axis=0))
        bare_seconds.append(time.perf_counter() - began)

    with (
        ThreadPoolExecutor(worker_count()) as pool,
        tempfile.TemporaryDirectory() as folder,
        federate(learners(table, 10, rows), Path(folder), seed=0, durable=durable) as federation,
    ):
        records = federation.run(training, observer=bare_round).rounds[WARM_UP:]
    assert not any(record.void for record in records)
    pairs = list(zip(bare_seconds[WARM_UP:], (record.seconds for record in records), strict=True))
    low, middle, high = statistics.quantiles(100 * (full / plain - 1) for plain, full in pairs)
    print(f"{plan.size:,} weights, median of {rounds} rounds")
    print(f"bare round       {statistics.median(plain for plain, _ in pairs):.3f} s")
    print(f"protected round  {statistics.median(full for _, full in pairs):.3f} s")
    print(f"added            {middle:.1f}% (quartiles {low:.1f} and {high:.1f})")
    print(f"a site's upload  {max(record.largest_upload for record in records) / 1e6:.3f} MB")
    print(f"to each site     {records[-1].bytes_down / 10e6:.3f} MB")
    print(f"keepers, in all  {records[-1].keeper_bytes / 1e6:.3f} MB")


def scale(table: pl.DataFrame, counts: list[int]) -> None:
    """Default settings, on 125 rows a site. The second round of each run is timed."""
    print("sites  seconds  ms a site  MB up a site  MB down a site  accepted  peak GB")
    for sites in counts:
        with (
            tempfile.TemporaryDirectory() as folder,
            federate(learners(table, sites, 125), Path(folder), seed=0) as federation,
        ):
            last = federation.run(Training(rounds=2)).rounds[-1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        milliseconds, up, down = 1e3 * last.seconds / sites, last.bytes_up / 1e6, last.bytes_down / 1e6
        print(
            f"{sites:5}  {last.seconds:7.2f}  {milliseconds:9.1f}  {up / sites:12.3f}  {down / sites:14.3f}"
            f"  {len(last.accepted):8}  {peak:7.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("topic", choices=["overhead", "scale"])
    parser.add_argument("--data", type=Path, default=DATA, help="NSL-KDD's training file")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--durable", action="store_true", help="wait for the disk, as a deployment does")
    parser.add_argument("--sites", type=int, nargs="+", default=[100, 300, 1000])
    options = parser.parse_args()
    table = read_flows([options.data]).table
    if options.topic == "overhead":
        overhead(table, options.rounds, options.durable)
    else:
        scale(table, options.sites)


if __name__ == "__main__":
    main()
