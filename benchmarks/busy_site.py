"""A synthetic site of busy hosts, a few of which beacon to port 443, as hourly Zeek logs.

python -m benchmarks.busy_site OUT

Each host has five favourite web services, and also visits many that hardly any other host does.
OUT/truth.json counts the flows and names the infected hosts, each of which has a server of its own.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.detect_logs import FIELDS, write_log

HOME = "10.0.0.0/8"
MIDNIGHT, HOUR = 1_780_358_400, 3600
FAVOURITES, FAVOURITE_SHARE = 5, 0.7
# Servers are numbered: first the popular ones, then the rare ones, and then those of the beacons.
POPULAR, RARE = 2000, 3_000_000


def host_address(number):
    return pl.format("10.{}.{}.{}", 1 + number // 62500, number // 250 % 250, 1 + number % 250)


def server_address(number):
    """Scatter the servers over 60.0.0.0 to 91.255.255.255. No two numbers share an address."""
    place = number * 2_654_435_761 % (1 << 28)
    return pl.format(
        "{}.{}.{}.{}", 60 + place // 2**23, place // 2**15 % 256, place // 128 % 256, 1 + place % 128
    )


def connections(ts, host, server, sent, received, duration, random):
    """Make completed TLS connections from arrays, in the order of their ends and with a log's columns."""
    c = pl.col
    table = pl.DataFrame(
        {
            "ts": ts,
            "host": host,
            "server": server,
            "duration": duration,
            "orig_bytes": sent.astype(np.int64),
            "resp_bytes": received.astype(np.int64),
            "id.orig_p": random.integers(49152, 65536, len(ts)),
            "uid": random.integers(10**16, 10**17, len(ts)),
        }
    )
    same = {"id.resp_p": 443, "proto": "tcp", "service": "ssl", "conn_state": "SF", "history": "ShADadFf"}
    packets = {side: 5 + c(f"{side}_bytes") // 1400 for side in ("orig", "resp")}
    table = table.sort(c("ts") + c("duration")).with_columns(
        host_address(c("host")).alias("id.orig_h"),
        server_address(c("server")).alias("id.resp_h"),
        pl.format("C{}", "uid").alias("uid"),
        *(pl.lit(value).alias(name) for name, value in same.items()),
        *(count.alias(f"{side}_pkts") for side, count in packets.items()),
        *((c(f"{side}_bytes") + 52 * count).alias(f"{side}_ip_bytes") for side, count in packets.items()),
    )
    return table.select(name if name in table else pl.lit("-").alias(name) for name in FIELDS)


def favourites_of(hosts, random):
    popularity = 1 / np.arange(1, POPULAR + 1)
    return random.choice(POPULAR, (hosts, FAVOURITES), p=popularity / popularity.sum())


def browsing(favourites, flows, began, seconds, random):
    """Return the arrays for `connections` of ordinary flows, at random times from `began` on."""
    host = random.integers(len(favourites), size=flows)
    server = np.where(
        random.random(flows) < FAVOURITE_SHARE,
        favourites[host, random.integers(FAVOURITES, size=flows)],
        POPULAR + random.integers(RARE, size=flows),
    )
    sent, received = random.lognormal(7, 1, flows), random.lognormal(9.5, 1.5, flows)
    return began + seconds * random.random(flows), host, server, sent, received, random.lognormal(0, 1, flows)


def write_site(folder, hosts=30_000, beacons=40, hours=24, flows_an_hour=20, period=600, jitter=0.1, seed=0):
    """Write the logs and return the truth. A gap differs from `period` by up to the share `jitter`."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    favourites, infected = favourites_of(hosts, random), random.choice(hosts, beacons, replace=False)
    gaps = period * random.uniform(
        1 - jitter, 1 + jitter, (beacons, int(hours * HOUR / period / (1 - jitter)) + 1)
    )
    gaps[:, 0] = period * random.random(beacons)
    times, total = MIDNIGHT + gaps.cumsum(axis=1), 0
    for hour in range(hours):
        began = MIDNIGHT + hour * HOUR
        beacon, call = np.nonzero((began <= times) & (times < began + HOUR))
        sizes = (random.integers(usual, usual + 40, len(call)) for usual in (700, 1500))
        calls = (
            times[beacon, call],
            infected[beacon],
            POPULAR + RARE + beacon,
            *sizes,
            random.uniform(0.2, 0.4, len(call)),
        )
        ordinary = browsing(favourites, hosts * flows_an_hour, began, HOUR, random)
        flows = connections(*map(np.concatenate, zip(ordinary, calls, strict=True)), random)
        write_log(folder / f"conn.{hour:02}.log", flows)
        total += flows.height
    found = pl.DataFrame({"host": infected, "began": times[:, 0]}).with_columns(
        host=host_address(pl.col("host"))
    )
    truth = {"flows": total, "infected": {host: {"began": began} for host, began in found.rows()}}
    (folder / "truth.json").write_text(json.dumps(truth, indent=1))
    return truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    write_site(parser.parse_args().out)
