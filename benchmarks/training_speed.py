"""Measures the rows trained in a processor second, beside PyTorch with the same MLP, inputs and Adam.

taskset -c 0 .venv-bench/bin/python -m benchmarks.training_speed
"""

import os
import time
from itertools import pairwise

import numpy as np
import torch

from benchmarks import torch_peer
from benchmarks.common import files, prepared, table
from fedids.learning.local.batches import shuffled
from fedids.learning.local.trainer import Trainer
from fedids.learning.rounds import start

BATCH = 64
TURNS = 5


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    if len(os.sched_getaffinity(0)) > 1:
        raise SystemExit("Start it with taskset -c 0, so that every library has one core.")
    plan, scenario = prepared(pool=files("nsl-kdd"), sites=1)
    examples = scenario.sites["site-1"].examples(plan)
    steps, network = len(examples.training) // BATCH, plan.architecture
    rows = examples.training[: steps * BATCH]
    tensors = torch.tensor(examples.inputs[rows]), torch.tensor(examples.classes[rows]).long()
    widths = (network.inputs, *network.hidden, network.classes)
    weights, square = start(plan, 0).weights, np.ones((2048, 2048), np.float32)

    def ours(optimiser, rate):
        trainer = Trainer(network, examples.positions, plan.width, optimiser, BATCH)
        chunks = shuffled([examples], examples.positions, plan.width, BATCH, steps, [0])
        trainer.run(weights, chunks, np.full(steps, rate, np.float32))

    works = {
        "PyTorch, the paper's recipe": lambda: torch_peer.recipe(
            torch_peer.network(widths), *tensors, BATCH, 1
        ),
        "PyTorch, tuned": lambda: torch_peer.tuned(torch_peer.network(widths), *tensors, BATCH, 1),
        "fedids, Adam": lambda: ours("adam", 0.001),
        "fedids, SGD (the default)": lambda: ours("sgd", 0.1),
        "product": lambda: square @ square,
    }
    # Taking turns lets a busy moment of the machine fall on all alike, and the best turn omits compiling.
    turns = [{name: timed(work) for name, work in works.items()} for _ in range(TURNS)]
    seconds = {name: min(turn[name] for turn in turns) for name in works}
    matrix_rate = 2 * len(square) ** 3 / seconds.pop("product")
    # Forward, and backward to weights and to inputs, which the first layer does without.
    operations = 6 * sum(a * b for a, b in pairwise(widths)) - 2 * widths[0] * widths[1]
    recipe, tuned, *_ = seconds.values()
    print(
        f"Widths {widths}, {len(rows):,} rows, batch {BATCH}; matrix rate {matrix_rate / 1e9:.0f} GFLOP/s\n"
    )
    table(
        ["loop", "rows a second", "times the recipe", "times tuned", "over a dense loop at the matrix rate"],
        [
            [
                name,
                f"{len(rows) / spent:,.0f}",
                f"{recipe / spent:.1f}",
                f"{tuned / spent:.1f}",
                f"{len(rows) * operations / spent / matrix_rate:.2f}",
            ]
            for name, spent in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
