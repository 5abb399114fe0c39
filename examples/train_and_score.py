"""Train a federation, then load its model, score flows and evaluate it.

python examples/train_and_score.py FLOWS.csv RUN
"""

import sys

import polars as pl

import fedids

flows = pl.read_csv(sys.argv[1]).sample(fraction=1, shuffle=True, seed=0)
new, seen = flows[: len(flows) // 10], flows[len(flows) // 10 :]

# Paths work wherever a data frame does. Each site can bring its own: sites={"north": ..., "south": ...}.
run = fedids.train(data=seen, sites=3, rounds=20, out=sys.argv[2])

model = fedids.load(run.folder / "model.safetensors")
print(fedids.score(model, new).head())
print("accuracy", fedids.evaluate(model, new)["accuracy"])
