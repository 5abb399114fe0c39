"""Attacks that one site learns in its sensor's format, read in the format of its two partners.

python -m benchmarks.across_sensors [--seed N] [LEARNED:READ...]

Every site labels itself. The first has three infected hosts' first day, and is tested on their second.
The partners have benign traffic only. nfdump needs that program.
"""

import argparse
import logging
import tempfile
from datetime import UTC, datetime
from itertools import permutations
from pathlib import Path

import polars as pl

import fedids
from benchmarks.common import table
from benchmarks.detect_hosts import captures
from benchmarks.sensor_logs import SENSORS
from fedids.flows import read_flows
from fedids.labelling.survey import Survey
from fedids.models.scoring import Scorer

INFECTED = ("ctu-238-1-trickbot", "ctu-128-1-miuref", "ctu-246-1-dridex")
PARTNERS = ("m57-11-18", "ctu-normal-20")
# Rebuilt from synthetic packets, the one host of ctu-normal-20 has a weak finding, and so no benign labels.
PCAP_PARTNERS = ("m57-11-18", "ctu-normal-7-bittorrent")
PAIRS = (*permutations(("zeek", "suricata", "netflow"), 2), *permutations(("nfstream", "nfdump")))
START = datetime(2026, 1, 5, tzinfo=UTC)


def day_of(names, day, sensor, path):
    """One day of some captures, moved to one date, as a sensor's log."""
    logs = [read_flows(capture.path) for capture in captures() if capture.name in names]
    moved = [log.table.with_columns(pl.col("start") - pl.col("start").min() + START) for log in logs]
    rows = (
        pl.concat(moved, how="diagonal")
        .filter((pl.col("start") - START).dt.total_days() == day)
        .sort("start")
    )
    rows = rows.drop("row", "label", strict=False).with_row_index("row").cast({"row": pl.UInt64})
    return SENSORS[sensor](logs[0], rows, path)


def recall(model, log):
    """Of the flows of the behaviours' strong findings, which are model-labelled."""
    flows = read_flows(log)
    attacks = Survey([flows]).judge(flows.table)["family"].is_not_null().to_numpy()
    return Scorer(model).score(flows).attack[attacks].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=lambda text: tuple(text.split(":")), default=PAIRS)
    parser.add_argument("--seed", type=int, default=1)
    arguments, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder, logs = Path(name), {}

        def log(names, day, sensor):
            if (names, day, sensor) not in logs:
                logs[names, day, sensor] = day_of(names, day, sensor, folder / f"{len(logs)}.json")
            return logs[names, day, sensor]

        for learned, read in arguments.pairs:
            partners = PCAP_PARTNERS if read in ("nfstream", "nfdump") else PARTNERS
            sites = {"infected": log(INFECTED, 0, learned), **{one: log((one,), 0, read) for one in partners}}
            try:
                run = fedids.train(
                    sites=sites, out=folder / f"{learned}-{read}", seed=arguments.seed, baselines=False
                )
            except fedids.FedidsError as error:
                print(f"{learned}:{read} did not train: {error}", flush=True)
                continue
            own = recall(run.model, log(INFECTED, 1, learned))
            shared, partner = (
                recall(one, log(INFECTED, 1, read)) for one in (run.model, run.site_models[partners[0]])
            )
            rows.append(
                [
                    learned,
                    read,
                    *(f"{share:.1%}" for share in (own, shared, partner, min(shared, partner) / own)),
                ]
            )
            print(rows[-1], flush=True)
    table(["learned in", "read in", "recall there", "shared model", "partner's model", "kept"], rows)


if __name__ == "__main__":
    main()
