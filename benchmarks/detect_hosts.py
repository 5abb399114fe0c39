"""Hosts named in their first 24 hours, with no model and only --home, on whole real captures.

python -m benchmarks.detect_hosts [FOLDER]

FOLDER holds the captures and truth.csv, with the columns file, home, malicious and benign.
"""

import csv
import sys
import tempfile
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import polars as pl

from benchmarks import rita
from benchmarks.common import DATA, table
from fedids.detection.engine import Engine
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.contacts import contacts_of
from fedids.detection.ingest.events import events_of
from fedids.detection.store.database import Store
from fedids.flows import read_flows

CAPTURES = DATA.parent / "captures"
STEP = timedelta(minutes=5)
CAMPUS, SERVER = "ctu13-6-menti", "server-04-19"


@dataclass(frozen=True)
class Capture:
    name: str
    path: Path
    home: list
    malicious: list
    benign: list


def captures(folder=CAPTURES):
    with (folder / "truth.csv").open() as file:
        return [
            Capture(
                row["file"].split(".")[0],
                folder / row["file"],
                *(row[key].split() for key in ("home", "malicious", "benign")),
            )
            for row in csv.DictReader(file)
        ]


def first_day(flows, host):
    """Return the capture up to 24 hours after the host's first flow, and the time of that flow."""
    began = flows.table.filter((pl.col("src_ip") == host) | (pl.col("dst_ip") == host))["start"].min()
    return replace(flows, table=flows.table.filter(pl.col("start") < began + timedelta(days=1))), began


def replay(flows, home, model=None, step=None):
    """Return the incidents, and when each host was first named.

    With a step, flows arrive as a sensor logs them.
    """
    ended = pl.col("start") + pl.duration(microseconds=pl.col("duration").fill_null(0) * 1e6)
    parts = [((None,), flows.table)]
    if step:
        parts = flows.table.sort(ended).group_by(ended.dt.truncate(step) + step, maintain_order=True)
    named = {}
    with tempfile.TemporaryDirectory() as folder, Store(folder, create=True) as store:
        engine = Engine(model, store, durable=False, home=home)
        for (time,), part in parts:
            for batch in part.iter_slices(50_000):
                engine.observe([replace(flows, table=batch)])
            engine.commit()
            incidents = store.incidents(limit=-1)
            named = {host.address: time for host in ranked_hosts(incidents) if host.severity != "low"} | named
    return incidents, named


def measure(capture):
    flows, runs = read_flows(capture.path), {}
    for host in (*capture.malicious, *capture.benign):
        day, began = first_day(flows, host)
        if day.table.height not in runs:
            scores = rita.best_scores(
                contacts_of(day.table, events_of(day.table, Home(capture.home), ""), "")
            )
            runs[day.table.height] = replay(day, capture.home), replay(day, capture.home, step=STEP), scores
        (incidents, named), (followed, times), scores = runs[day.table.height]
        own = next((one for one in ranked_hosts(incidents) if one.address == host), None)
        yield {
            "capture": capture.name,
            "host": host,
            "malicious": host in capture.malicious,
            "named": host in named,
            "minutes": (times[host] - began) / timedelta(minutes=1) if host in times else None,
            "severity": own.severity if own else "",
            "evidence": max(own.timeline, key=lambda event: event.strength).title if own else "",
            "rita": scores.get(host, 0.0),
        }
    for how, found in (("read whole", incidents), ("followed", followed)):
        ranking = ranked_hosts(found)
        if capture.name == CAMPUS:
            named = sum(one.home and one.severity != "low" for one in ranking)
            place = [one.address for one in ranking].index(capture.malicious[0]) + 1
            print(f"campus, {how}: {named} campus hosts named, the bot in place {place}")
        if capture.name == SERVER:
            loud = sum(one.severity != "low" for one in found)
            print(f"server, {how}: {loud} of {len(found)} incidents are medium or above")
    if capture.name == CAMPUS:
        place = sorted(scores, key=scores.get, reverse=True).index(capture.malicious[0]) + 1
        low, medium = (sum(score >= least for score in scores.values()) for least in (rita.LOW, rita.MEDIUM))
        print(f"campus, RITA's score: {low} hosts at 0.7 and {medium} at 0.9, the bot in place {place}")


def main(folder):
    hosts = pl.DataFrame([row for capture in captures(folder) for row in measure(capture)])
    shown = hosts.filter(pl.col("malicious") | pl.col("named") | pl.col("minutes").is_not_null())
    shown = shown.with_columns(pl.col("minutes").round().cast(int), pl.col("rita").round(2))
    table(shown.columns, shown.rows())
    # The threshold that does best on these very hosts, which no user could know beforehand.
    gain = pl.when("malicious").then(1).otherwise(-1)
    best = max(
        hosts["rita"], key=lambda least: hosts.select(gain.filter(pl.col("rita") >= least).sum()).item()
    )
    ways = {
        "fedids, read whole": pl.col("named"),
        "fedids, followed": pl.col("minutes").is_not_null(),
        **{
            f"RITA's score at {least:.3f}": pl.col("rita") >= least for least in (rita.LOW, rita.MEDIUM, best)
        },
    }
    groups = hosts.filter("malicious"), hosts.remove("malicious")
    table(
        [
            "",
            *(
                f"of {group.height} {kind}"
                for group, kind in zip(groups, ("malicious", "benign"), strict=True)
            ),
        ],
        [[way, *(group.filter(named).height for group in groups)] for way, named in ways.items()],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else CAPTURES)
