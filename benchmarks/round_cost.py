"""What a secure round among ten sites costs beyond training: fedids on FLARE, beside Flower's SecAgg+.

Both run as real processes on loopback and move a vector of the same length. Flower's clients do not train,
and ours take one gradient step, so a whole round is counted as overhead.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from fedids.federation.history import read_rounds
from fedids.models.file import load_model
from fedids.simulation.synthetic.traffic import write_labelled_logs
from harness.cluster import Cluster, set_up
from harness.flower_network import run_on_flower
from harness.processes import Processes

SITES = 10


def on_flare(folder: Path, rounds: int) -> tuple[list[float], int]:
    logs = {
        f"{site}-{seed}": log
        for seed in range(2)
        for site, log in write_labelled_logs(folder / f"traffic-{seed}", 1000, seed=seed).items()
    }
    set_up(folder, logs, training={"rounds": rounds + 1, "local_steps": 1, "personalisation": "off"})
    with Cluster(folder) as cluster:
        cluster.run()
        cluster.wait_for("the training ends", lambda: cluster.has_finished(1), 1800)
    records = read_rounds(folder / "coordinator/ledger.sqlite")[1:]  # the first one compiles
    assert all(len(record.accepted) + len(record.excluded) == SITES and not record.void for record in records)
    return [record.seconds for record in records], load_model(
        folder / "coordinator/model.safetensors"
    ).weights.size


def with_secaggplus(folder: Path, rounds: int, size: int) -> list[float]:
    result = folder / "seconds.json"
    nodes = {f"node-{number}": f"number={number}" for number in range(SITES)}
    with Processes(folder / "output") as processes:
        config = f'sites={SITES} rounds={rounds} size={size} out="{result}"'
        run_on_flower(processes, folder / "home", Path(__file__).parent / "secaggplus", nodes, config)
        # An error inside Flower's workflow leaves a thread running, so the run itself would never end.
        processes.wait_for(
            "the run ends", lambda: result.exists() or "Traceback" in processes.log("run"), 1800
        )
        assert result.exists(), processes.log("run")
    return list(json.loads(result.read_text()))


def show(name: str, seconds: list[float]) -> None:
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(
        f"{name}: median {statistics.median(seconds):.2f} s a round ({spread}, {len(seconds)} rounds)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--flower-rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, size = on_flare(Path(folder, "flare"), arguments.rounds)
        show(f"fedids on FLARE, {size:,} weights", ours)
        if arguments.flower_rounds:
            theirs = with_secaggplus(Path(folder, "flower"), arguments.flower_rounds, size)
            show("Flower's SecAgg+", theirs)
            print(f"ratio: {statistics.median(theirs) / statistics.median(ours):.0f}")


if __name__ == "__main__":
    main()
