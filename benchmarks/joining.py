"""What joining adds for sites without labels: each real Zeek capture is left out of the federation in turn.

python -m benchmarks.joining [--seed N] [NAME...]

The captures' own labels are dropped. Each site labels itself once, as `simulate` would in every run.
Masks are off, since they change no result. The campus is no Zeek log, so it is only ever left out.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from datetime import timedelta

import polars as pl

import fedids
from benchmarks.common import table
from benchmarks.detect_hosts import captures, first_day, replay
from fedids.flows import read_flows
from fedids.labelling.labels import MODEL_LABELLED, balanced, self_labelled
from fedids.labelling.survey import Survey

HOUR = timedelta(hours=1)
FAMILIES = ("dridex", "trickbot")  # the only ones in two captures


def site_of(flows, home):
    labelled = balanced(self_labelled(flows.table, Survey([flows], home)))
    return replace(flows, table=labelled.drop(MODEL_LABELLED))


def train(sites, seed):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"secure": False, "baselines": False, "personalisation": "off", "test_share": 0}
        run = fedids.train(sites=sites, out=f"{folder}/run", seed=seed, **settings)
    return run.model, sum(len(entry["excluded"]) for entry in run.metrics["rounds"])


def first_hour(flows, began):
    """What the sensor had logged by then."""
    ended = pl.col("start") + pl.duration(microseconds=pl.col("duration").fill_null(0) * 1e6)
    return replace(flows, table=flows.table.filter(ended <= began + HOUR))


def left_out(capture, flows, model):
    named = {}
    for host in (*capture.malicious, *capture.benign):
        day, began = first_day(flows, host)
        spans = {"hour": first_hour(day, began), "day": day} if host in capture.malicious else {"day": day}
        row = {"capture": capture.name, "malicious": host in capture.malicious}
        for span, part in spans.items():
            for way, used in (("alone", None), ("joined", model)):
                key = part.table.height, way
                named[key] = named[key] if key in named else replay(part, capture.home, used)[1]
                row[f"{way}, {span}"] = host in named[key]
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    logs = {capture.name: read_flows(capture.path) for capture in captures()}
    logs = {
        name: replace(flows, table=flows.table.drop("label", strict=False)) for name, flows in logs.items()
    }
    sites = {
        one.name: site_of(logs[one.name], one.home) for one in captures() if logs[one.name].format == "zeek"
    }
    rows = []
    for capture in captures():
        if not arguments.names or any(name in capture.name for name in arguments.names):
            model, exclusions = train(
                {n: site for n, site in sites.items() if n != capture.name}, arguments.seed
            )
            for row in left_out(capture, logs[capture.name], model):
                rows.append(row)
                print(row, f"{exclusions} exclusions", flush=True)
    hosts = pl.DataFrame(rows, infer_schema_length=None)
    known = pl.col("capture").str.contains_any(list(FAMILIES))
    groups = {
        "infected, of a family that another site had": hosts.filter("malicious", known),
        "infected, of a family that none had": hosts.filter("malicious", ~known),
        "benign": hosts.remove("malicious"),
    }
    ways = [name for name in hosts.columns if "," in name]
    table(
        ["hosts", "all", *ways],
        [[name, own.height, *(own[way].sum() for way in ways)] for name, own in groups.items()],
    )


if __name__ == "__main__":
    main()
