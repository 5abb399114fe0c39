"""Infected and clean hosts in recent captures, with no model and only --home.

python -m benchmarks.detect_modern [NAME...]

The captures lie in ../shared/modern, with truth.csv. Without names, all are measured.
"""

import csv
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from benchmarks import rita
from benchmarks.common import DATA, table
from fedids.detection.engine import Engine
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.contacts import contacts_of
from fedids.detection.ingest.events import events_of
from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions, read_flows

MODERN = DATA.parent / "modern"
MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
RANDOM_CUTS, SEEDS = 4, (1, 2, 3)
ENDED = pl.col("start") + pl.duration(microseconds=pl.col("duration").fill_null(0) * 1e6)


@dataclass(frozen=True)
class Capture:
    name: str
    hours: float
    home: list
    malicious: list
    attack_peers: list
    benign: list

    def read(self):
        """Read the flows in the order in which they ended, and the names in the order of their times."""
        flows = read_flows(MODERN / self.name, ReadOptions(activity=True, quiet=True))
        return replace(flows, table=flows.table.sort(ENDED), names=flows.names.sort("start"))

    def is_the_attackers(self, *texts):
        """Tell whether evidence is about the attack.

        If the truth lists no peer, any evidence counts, and the table shows the reason for a reader to check.
        """
        texts = [text for text in texts if text]
        listed = (text == peer or text.endswith(f".{peer}") for peer in self.attack_peers for text in texts)
        return not self.attack_peers or any(listed)

    def reason(self, incidents):
        """Return the strongest evidence of the attack in a medium or higher incident of the infected host."""
        found = [
            item
            for one in incidents
            if one.severity != "low" and one.host in self.malicious
            for item in one.evidence
            if (item is one.evidence[0] or item.strength >= 1) and self.is_the_attackers(item.peer, item.name)
        ]
        return max(found, key=lambda item: item.strength, default=None)


def captures():
    with (MODERN / "truth.csv").open() as file:
        lists = ("home", "malicious", "attack_peers", "benign")
        return [
            Capture(row["folder"], float(row["hours"]), *(row[key].split() for key in lists))
            for row in csv.DictReader(file)
        ]


def whole(capture):
    """Return the incidents of `fedids detect FOLDER`."""
    return detect(None, MODERN / capture.name, home=capture.home, options=ReadOptions(quiet=True)).incidents


def between(flows, began, ended):
    """Return what a sensor logs in this time."""
    table, names = (
        rows.filter(time.is_between(began, ended, closed="left"))
        for rows, time in ((flows.table, ENDED), (flows.names, pl.col("start")))
    )
    return replace(flows, table=table, names=names)


def followed(parts, home):
    """Give the parts to one detector, and yield the incidents so far after each."""
    with tempfile.TemporaryDirectory() as folder, Store(folder, create=True) as store:
        engine = Engine(None, store, durable=False, home=home)
        for part in parts:
            engine.process([part])
            yield store.incidents(limit=-1)


def extent(flows):
    """Return the capture's first and last time, without the few records whose date is far from the others."""
    times = pl.concat([flows.table["start"], flows.table.select(ENDED).to_series(), flows.names["start"]])
    times = times.filter((times - times.median()).abs() < timedelta(days=2))
    return times.min(), times.max() + timedelta(seconds=1)


def with_names(flows):
    """Give each flow its host's last name for the address, by a plain join and not the detector's."""
    peers = pl.when(pl.col("kind") == "dns").then("answers").otherwise(pl.concat_list("dst_ip"))
    names = flows.names.select("start", "src_ip", "name", dst_ip=peers).explode("dst_ip").drop_nulls()
    return flows.table.with_columns(ended=ENDED).join_asof(
        names.rename({"start": "ended"}), on="ended", by=["src_ip", "dst_ip"], check_sortedness=False
    )


def minutes_to_alert(capture, flows):
    """Measure the minutes to an alert, with the logs read every minute.

    They count from the first flow with the attacker, or else from the host's first flow.
    """
    own = with_names(flows).filter(pl.col("src_ip").is_in(capture.malicious))["start", "dst_ip", "name"]
    starts = [start for start, *peer in own.rows() if capture.is_the_attackers(*peer)]
    (first, last), began = extent(flows), min(starts or flows.names["start"])
    times = pl.datetime_range(first, last + MINUTE, MINUTE, eager=True).to_list()[1:]
    parts = (between(flows, time - MINUTE, time) for time in times)
    for time, incidents in zip(times, followed(parts, capture.home), strict=True):
        if capture.reason(incidents):
            return (time - began) / MINUTE
    return None


def cuts(capture, flows):
    """Cut the capture at each hour and at some random times, and take the part before and after each cut."""
    first, last = extent(flows)
    times = [first + HOUR * hour for hour in range(1, int((last - first) / HOUR) + 1)]
    for seed in SEEDS:
        dice = random.Random(f"{capture.name} {seed}")
        times += [first + (last - first) * dice.random() for _ in range(RANDOM_CUTS)]
    return [part for time in times for part in (between(flows, first, time), between(flows, time, last))]


def false_alarms(capture, flows):
    """Find the clean hosts that are named at any cut, with their reasons, and count the cuts."""
    parts = cuts(capture, flows)
    runs = [whole(capture), *(list(followed([part], capture.home))[-1] for part in parts)]
    loud = (one for incidents in runs for one in incidents if one.severity != "low")
    return {one.host: one.evidence[0].text for one in loud if one.host in capture.benign}, len(parts)


def rita_scores(capture, flows):
    """Score each host as RITA would, by name or else by address, without well-known names and vendors'
    ranges.
    """
    knowledge, named = Knowledge(), with_names(flows)
    known = knowledge.facts(named["name"].fill_null(""))["signs"] & signs.WELL_KNOWN > 0
    vendors = [address for address in named["dst_ip"].drop_nulls().unique() if knowledge.vendor_of(address)]
    contacts = contacts_of(named, events_of(named, Home(capture.home), ""), "", names=named["name"])
    counts = ~pl.Series(known) & ~pl.col("dst_ip").is_in(vendors)
    if capture.malicious:
        counts &= pl.Series([capture.is_the_attackers(*peer) for peer in named["dst_ip", "name"].rows()])
    return rita.best_scores(contacts.with_columns(dst_ip=pl.when(counts).then(pl.coalesce("name", "dst_ip"))))


def main(names):
    infected, clean, scores = [], [], {True: [], False: []}
    for capture in captures():
        if names and capture.name not in names:
            continue
        flows = capture.read()
        by_rita = rita_scores(capture, flows)
        scores[bool(capture.malicious)] += [
            by_rita.get(host, 0) for host in capture.malicious or capture.benign
        ]
        if capture.malicious:
            reason = capture.reason(whole(capture))
            minutes = minutes_to_alert(capture, flows) if reason else None
            infected.append((capture, flows.names.height > 0, reason, minutes, scores[True][-1]))
        else:
            alarms, count = false_alarms(capture, flows)
            clean.append(
                [capture.name, len(capture.benign), count, len(alarms), *(alarms.values() or [""])][:5]
            )
    table(
        ["capture", "hours", "names", "minutes", "RITA's score", "reason"],
        [
            [one.name, one.hours, named, minutes and round(minutes), f"{score:.2f}", reason and reason.text]
            for one, named, reason, minutes, score in infected
        ],
    )
    table(["capture", "clean hosts", "cuts", "named at any cut", "first reason"], clean)
    found = [(one, named, minutes) for one, named, reason, minutes, _ in infected if reason]
    long, long_found = (sum(row[0].hours >= 1 for row in rows) for rows in (infected, found))
    print(f"fedids: {len(found)} of {len(infected)} infected, and {long_found} of the {long} longer ones")
    if times := [minutes for _, named, minutes in found if named and minutes is not None]:
        print(f"median minutes to the first alert, where the logs have names: {statistics.median(times):.0f}")
    for least in (rita.LOW, 0.8, rita.MEDIUM):
        hits, alarms = (
            f"{sum(one >= least for one in scores[kind])} of {len(scores[kind])}" for kind in scores
        )
        print(f"RITA's score at {least}: {hits} infected hosts, and {alarms} clean ones on whole captures")


if __name__ == "__main__":
    main(sys.argv[1:])
