"""What joining adds for sites without labels. Real captures are dealt to sites, and each is left out in turn.

python -m benchmarks.joining [--seeds N...] [--sites N...] [--no-context] [--no-sightings] [--without NAME...]

The captures' own labels are dropped, and there are no verdicts. Each capture labels itself once. The other
sites train as a federation does by default, but without masks and ledger, and judge the model.
The left-out site then runs it on the first day of each of its captures, alone and with the others' sightings.
"""

import argparse
import logging
import random
import statistics
import tempfile
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from benchmarks import detect_hosts, detect_modern
from benchmarks.common import table
from benchmarks.detect_modern import ENDED, MINUTE, between
from fedids.detection.engine import Engine
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home
from fedids.detection.store.database import Store
from fedids.features.context import DOUBTFUL_PEER, HostContext
from fedids.flows import Flows, ReadOptions, read_flows
from fedids.intelligence.exchange.embedded import exchange_in_process
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.feeds.matching import Watchlists
from fedids.labelling.labels import balanced, self_labelled
from fedids.labelling.survey import Survey
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import make_plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.rounds import Contribution, advance, start
from fedids.learning.settings import Training
from fedids.ledger.contracts.judgements import a_tenth
from fedids.ledger.contracts.weights import usual_weights
from fedids.simulation.config import make_config

DAY = timedelta(days=1)
# Sites exchange only the last day's sightings, so every capture is moved to begin at this time.
DAWN = datetime(2026, 1, 5, tzinfo=UTC)
# The families that are in several captures, by parts of the captures' names.
FAMILIES = {
    "Dridex": ("dridex",),
    "TrickBot": ("trickbot",),
    "Cobalt Strike": ("-cs", "comfoo"),
    "iodine": ("iodine",),
}
ONE_MACHINE = (("comfoo",), ("numinon", "merlin"), ("dnscat2", "dns-crawl"))
# The minutes after an infection at which the incidents are looked at.
LOOKS = (*range(1, 61), *range(65, 241, 5), *range(270, 1441, 30))
SOON = 15


@dataclass
class Capture:
    truth: detect_modern.Capture
    flows: Flows
    context: bool

    @classmethod
    def read(cls, truth, path, context):
        flows = read_flows(path, ReadOptions(activity=True, quiet=True))
        rows = flows.table.drop("label", strict=False).sort(ENDED)
        hosts = [*truth.malicious, *truth.benign]
        first = rows.filter(pl.col("src_ip").is_in(hosts) | pl.col("dst_ip").is_in(hosts))["start"].min()
        moved = pl.col("start") + (DAWN - first)
        flows = replace(
            flows, table=rows.with_columns(moved), names=flows.names.with_columns(moved).sort("start")
        )
        return cls(truth, flows, context)

    @property
    def machine(self):
        name = self.truth.name
        return next((parts[0] for parts in ONE_MACHINE if any(part in name for part in parts)), name)

    @property
    def family(self):
        of_name = (key for key, parts in FAMILIES.items() if any(part in self.truth.name for part in parts))
        return next(of_name, None) if self.truth.malicious else None

    @cached_property
    def rows(self):
        whole = HostContext().extend(self.flows.table)
        rows = balanced(self_labelled(whole, Survey([self.flows], self.truth.home))).drop_nulls("label")
        return rows if self.context else rows.drop(DOUBTFUL_PEER, strict=False)

    @cached_property
    def day(self):
        """A host that is in the log for less than a day keeps all of it, however late it came."""
        hosts = self.flows.table.filter(pl.col("src_ip").is_in(self.truth.benign))
        latest = hosts.group_by("src_ip").agg(pl.min("start"))["start"].max() or DAWN
        return between(self.flows, DAWN - DAY, latest + DAY)

    @cached_property
    def infected_at(self):
        """The first flow with the attacker, or else the host's first that is no DNS, NTP or broadcast."""
        own = detect_modern.with_names(self.day).filter(pl.col("src_ip").is_in(self.truth.malicious))
        flags = events.events_of(own, Home(self.truth.home), "")["flags"]
        own = own.filter(flags & (events.UNICAST | events.HOUSEKEEPING) == events.UNICAST)
        peers = own["start", "dst_ip", "name"].rows()
        return min((time for time, *peer in peers if self.truth.is_the_attackers(*peer)), default=DAWN)

    @cached_property
    def alone(self):
        return self.outcome(None)

    def outcome(self, model, exchanged=None):
        """`exchanged` is a state folder with the federation's listings and vouches."""
        (incidents,) = self.followed([self.day], model, exchanged)
        named = {one.host for one in incidents if one.severity != "low" and one.role == "source" and one.home}
        if not self.truth.reason(incidents):
            return Outcome(len(incidents), named, None)
        times = [DAWN - DAY, *(self.infected_at + look * MINUTE for look in LOOKS)]
        parts = (between(self.day, *span) for span in pairwise(times))
        seen = zip(LOOKS, self.followed(parts, model, exchanged), strict=True)
        return Outcome(
            len(incidents), named, next((at for at, so in seen if self.truth.reason(so)), LOOKS[-1])
        )

    def followed(self, parts, model, exchanged):
        with tempfile.TemporaryDirectory() as folder, Store(folder, create=True) as store:
            for file in exchanged.glob("vouches*") if exchanged else ():
                Path(folder, file.name).symlink_to(file)
            watchlist = Watchlists(state=exchanged, clock=clock) if exchanged else None
            engine = Engine(model, store, watchlist, durable=False, home=self.truth.home)
            for part in parts:
                engine.process([part])
                yield store.incidents(limit=-1)


@dataclass(frozen=True)
class Outcome:
    incidents: int
    named: set
    minutes: int | None
    """From the infection until the host was named for it."""


def clock():
    return (DAWN + DAY).timestamp() - 1


def read_captures(without, context):
    older = [
        (detect_modern.Capture(one.name, 0, one.home, one.malicious, [], one.benign), one.path)
        for one in detect_hosts.captures()
    ]
    recent = [(one, detect_modern.MODERN / one.name) for one in detect_modern.captures()]
    wanted = (pair for pair in older + recent if not any(part in pair[0].name for part in without))
    return [Capture.read(truth, path, context) for truth, path in wanted]


def dealt(captures, count, seed):
    machines = sorted({one.machine for one in captures})
    random.Random(seed).shuffle(machines)
    return {f"site-{n}": [one for one in captures if one.machine in machines[n::count]] for n in range(count)}


def train(sites, seed):
    """The shared model, or None if the sites' judgements withhold it."""
    config = make_config(None, {})
    tables = {
        name: pl.concat([one.rows for one in own], how="diagonal_relaxed") for name, own in sites.items()
    }
    learners = {
        name: LocalLearner(SiteData(name, rows, seed), adversarial=config.rules.defender.adversarial_training)
        for name, rows in tables.items()
        if rows.height
    }
    training = Training()
    offers = {name: learner.schema(training) for name, learner in learners.items()}
    plan = make_plan(training, offers, min(config.rules.cohort, len(offers)))
    plan = plan.fitted(sum(learner.statistics(plan) for learner in learners.values()))
    state, weights = start(plan, seed), usual_weights(config.rules, config.schedule, plan)
    while state.round < training.rounds:
        updates, mean = (
            {name: learners[name].train(plan, state).vector for name in weights},
            state.weights * 0,
        )
        for block in plan.blocks:
            parts, shares = zip(
                *((updates[n][block.indices], weights[n]) for n in block.holders), strict=True
            )
            mean[block.indices] = np.average(parts, axis=0, weights=shares)
        state = advance(plan, state, mean, [Contribution(*one, state) for one in weights.items()], weights)
        for name in weights:
            learners[name].settle(1.0, state.round)
    objections = {name: why for name in weights if (why := learners[name].judge(plan, state).objection)}
    for name, why in objections.items():
        print(f"seed {seed}, among {', '.join(weights)}: {name} objects that {why}")
    return plan.model(state.weights) if len(objections) < max(2, a_tenth(len(weights))) else None


def reporting_states(sites, folder):
    """Each site's state folder after its behaviours have read its captures."""
    for name, own in sites.items():
        with Store(folder / name, create=True) as store:
            for capture in own:
                store.set_note("home", capture.truth.home)
                Engine(None, store, home=capture.truth.home).process([capture.day])
    return {name: folder / name for name in sites}


def left_out_in_turn(sites, seed, sightings):
    """For each capture: whether another site had its family, and its outcome in each way."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        states = reporting_states(sites, folder) if sightings else {}
        for name, own in sites.items():
            others = {other: theirs for other, theirs in sites.items() if other != name}
            model, state = train(others, seed), folder / f"new-{name}"
            if sightings:
                sharing = Sharing(share=True, vouch=True)
                exchange_in_process(folder / f"centre-{name}", states | {name: state}, sharing, clock)
            had = {one.family for theirs in others.values() for one in theirs} - {None}
            for capture in own:
                ways = {"alone": capture.alone, "model": capture.outcome(model)}
                if sightings:
                    ways["model and sightings"] = capture.outcome(model, state)
                yield capture, capture.family in had, ways


def figures(results, way):
    """The counts of one deal, each beside the number that it is out of."""
    alone, own = ({one.truth.name: ways[key] for one, _, ways in results} for key in ("alone", way))
    clean = [(one.truth.name, host) for one, _, _ in results for host in one.truth.benign]
    infected = [(one.truth.name, had) for one, had, _ in results if one.truth.malicious]
    known, unknown = ([name for name, had in infected if had == kind] for kind in (True, False))

    def share(names, holds):
        return sum(holds(own[n].minutes or np.inf, alone[n].minutes or np.inf) for n in names), len(names)

    def is_sooner(joined, before):
        return 2 * joined <= before and joined < np.inf

    added = sum(host in own[name].named - alone[name].named for name, host in clean)
    ratios = [alone[name].minutes / own[name].minutes for name in known if alone[name].minutes]
    campus = own.get(detect_hosts.CAMPUS)
    return {
        "clean hosts added": (added, len(clean)),
        f"family known: within {SOON} minutes": share(known, lambda joined, _: joined <= SOON),
        "twice as soon": share(known, is_sooner),
        "both": share(known, lambda joined, before: joined <= SOON and is_sooner(joined, before)),
        "times as soon, median": (round(statistics.median(ratios or [1]), 1), 0),
        "family new: named": share(unknown, lambda joined, _: joined < np.inf),
        "twice as soon ": share(unknown, is_sooner),
        "named later": share(known + unknown, lambda joined, before: joined > before),
        **({"campus: hosts": (len(campus.named), 0), "incidents": (campus.incidents, 0)} if campus else {}),
    }


def cell(pairs):
    """The mean and range over seeds."""

    def spread(values):
        low, high = min(values), max(values)
        return f"{low}" if low == high else f"{statistics.mean(values):.1f} ({low} to {high})"

    counts, totals = zip(*pairs, strict=True)
    return f"{spread(counts)} of {spread(totals)}" if any(totals) else spread(counts)


def report(deals):
    rows, minutes = [], {}
    for count, runs in deals.items():
        for way in runs[0][0][2]:
            counted = [figures(results, way) for results in runs]
            rows.append([count, way, *(cell([one[key] for one in counted]) for key in counted[0])])
        for capture, had, ways in (result for results in runs for result in results):
            *_, joined = ways.values()
            if had:
                minutes.setdefault((capture.truth.name, ways["alone"].minutes), []).append(joined.minutes)
            if added := (joined.named - ways["alone"].named) & set(capture.truth.benign):
                print(f"{count} sites: joining adds {', '.join(sorted(added))} in {capture.truth.name}")
    table(["sites", "with", *counted[0]], rows)
    table(
        ["family known", "minutes alone", "joined, in each deal"],
        [[*key, sorted(own, key=lambda at: at or np.inf)] for key, own in sorted(minutes.items())],
    )


def measured(captures, count, seed, sightings):
    """One deal's results. They are printed at once, since a whole run takes a long time."""
    results = list(left_out_in_turn(dealt(captures, count, seed), seed, sightings))
    for way in results[0][2]:
        print(f"{count} sites, seed {seed}, {way}: {figures(results, way)}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--sites", type=int, nargs="+", default=[3, 5, 10])
    parser.add_argument(
        "--no-context", dest="context", action="store_false", help="hide the doubt about peers"
    )
    parser.add_argument("--no-sightings", dest="sightings", action="store_false")
    parser.add_argument("--without", nargs="+", default=[], help="parts of the names of captures to omit")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    threadpool_limits(1, "blas")
    captures = read_captures(given.without, given.context)
    report({n: [measured(captures, n, seed, given.sightings) for seed in given.seeds] for n in given.sites})


if __name__ == "__main__":
    main()
