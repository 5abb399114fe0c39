"""Measures the three-data-set run's time and memory, with its files tiled to the papers' 5.4 million rows.

    python -m benchmarks.size [--millions 1.35 5.4] [--rounds N]

Tiled rows repeat, so the accuracy of these runs means nothing.
"""

import argparse
import gzip
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import FEDIDS, cost_of, table, three_sites
from fedids.learning.settings import Training

# The papers' mix: 2.8 million rows of CICIDS2017, 2.5 million of UNSW-NB15 and 149,000 of NSL-KDD.
SHARES = {"cic": 2.8 / 5.449, "unsw": 2.5 / 5.449, "kdd": 0.149 / 5.449}


def tile(source, target, rows, has_header):
    lines = (gzip.open if source.suffix == ".gz" else open)(source, "rb").readlines()
    header, body = lines[:has_header], lines[has_header:]
    with target.open("wb") as file:
        file.writelines(header)
        for done in range(0, rows, len(body)):
            file.writelines(body[: rows - done])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="+", default=[1.35, 5.4])
    parser.add_argument("--rounds", type=int, default=Training().rounds)
    options = parser.parse_args()
    results = []
    for millions in options.millions:
        with tempfile.TemporaryDirectory() as name:
            command = [*FEDIDS, "simulate", "--out", Path(name) / "run", "--rounds", options.rounds]
            for site, paths in three_sites().items():
                tiled = Path(name) / f"{site}.csv"
                tile(paths[0], tiled, round(1e6 * millions * SHARES[site]), site != "kdd")
                command += ["--site", f"{site}={tiled}"]
            cost = cost_of([command], stdout=subprocess.DEVNULL)
        results.append(
            [millions, f"{cost.seconds:.0f}", f"{cost.seconds / millions:.0f}", f"{cost.gigabytes:.2f}"]
        )
    table(["million rows", "seconds", "seconds a million", "GB"], results)


if __name__ == "__main__":
    main()
