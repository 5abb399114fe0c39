"""Five honest, self-labelled sites, of which one alone has a bot: is it barred, is the bot learned, and can
a reader of the ledger tell which site it is?

    python -m benchmarks.lone_site [--seed 1] [--runs 30] [--defence blind]

The reader is given more than any real one has: the site's true update of every round, to look for in what
the keepers opened of each upload. It also has the bot's flows, to score with an investigation's candidates.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import table
from benchmarks.poisoning import CAPTURES, admitted
from fedids.federation.embedded import federate
from fedids.learning.plan.examples import scaled_inputs
from fedids.learning.plan.site_data import SiteData
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules
from fedids.ledger.store import LEDGER_FILE
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario
from tests.federation.opened_rows import Watched, most_like

NETWORKS = {
    "server": ["server-04-19"],
    "ipv6": ["ipv6"],
    "office": ["m57-11-18"],
    "homes": ["ctu-normal-20", "ctu-normal-7-bittorrent", "iot23-benign-4-1", "ctu-sme-benign"],
    "campus": ["ctu50-008", "ctu50-010"],
}
BOTS = ("ctu-128-1-miuref", "ctu-140-1-bunitu", "ctu-153-1-dridex", "ctu-238-1-trickbot", "ctu-246-1-dridex")
BOT_SHARE = 0.02


def self_labelled():
    """The rows that each network, and each bot's capture, labels for itself."""
    captures = NETWORKS | {bot: [bot] for bot in BOTS}
    home = ["10.0.0.0/8", "192.168.0.0/16", *pl.read_csv(CAPTURES / "truth.csv")["home"].drop_nulls()]
    paths = {site: [CAPTURES / f"{name}.conn.log.gz" for name in names] for site, names in captures.items()}
    config = make_config(None, {"data.site": paths, "home": home, "self_labels": True})
    return {name: site.table for name, site in load_scenario(config).sites.items()}


def attack_scores(model, rows):
    view = model.view(model.features)
    return 1 - view.probabilities(scaled_inputs(view.features, view.scaling, rows))[:, 0]


def run(tables, seed, defence):
    chance = np.random.default_rng(seed)
    site, bot = chance.choice(list(NETWORKS)), tables[chance.choice(BOTS)]
    calls = bot.filter(label="botnet").sample(fraction=1, shuffle=True, seed=seed)
    count = round(BOT_SHARE * tables[site]["label"].count())
    rows = {name: tables[name] for name in NETWORKS}
    rows[site] = pl.concat([rows[site], calls[:count]], how="diagonal_relaxed")
    learners = {name: Watched(SiteData(name, own, seed)) for name, own in rows.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        federate(learners, Path(folder), Rules(defence=defence), seed=seed, workers=0) as federation,
    ):
        result, chain = federation.run(Training()), federation.coordinator.chain
        likeness = most_like(Path(folder, LEDGER_FILE), site, learners[site].updates)
    unseen, candidates = calls[count:], result.state.candidates
    models = admitted(result, [learner for name, learner in learners.items() if name != site])
    scores = {
        n: attack_scores(result.plan.model(weights), unseen).mean() for n, weights in candidates.items()
    }
    return {
        "seed": seed,
        "site": site,
        "bot's rows": count,
        "barred": bool(chain.run.barred),
        "withheld": not result.usable,
        "investigated": bool(candidates),
        "recall elsewhere": round(
            np.mean([(attack_scores(model, unseen) > 0.5).mean() for model in models]), 2
        ),
        "named by opened rows": max(likeness, key=likeness.get) == site,
        "named by candidates": bool(scores) and site in result.left_out[min(scores, key=scores.get)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--defence", default="blind")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    tables, seeds = self_labelled(), range(arguments.seed, arguments.seed + arguments.runs)
    runs = pl.DataFrame([run(tables, seed, arguments.defence) for seed in seeds])
    table(runs.columns, runs.rows())
    totals = runs.select(pl.col(pl.Boolean).sum(), (pl.col("recall elsewhere") > 0.5).sum().alias("learned"))
    table(totals.columns, totals.rows())


if __name__ == "__main__":
    main()
