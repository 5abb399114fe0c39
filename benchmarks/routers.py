"""The real captures as a router would export them, with and without sampling, beside their connection logs.

python -m benchmarks.routers [--rates 1,100,1000] [--seed 0] [NAME...]

Each connection becomes one-way IPFIX records, with an active timeout of 60 s and an inactive one of 15 s. The
logs do not say when a connection's packets came, so they are spread evenly over it and have one size.
Detection has no model and no names. The older captures are cut after 24 hours, as in detect_hosts.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import detect_hosts, detect_modern
from benchmarks.common import table
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.run import detect
from fedids.flows import Flows, ReadOptions, read_flows
from fedids.flows.format import ACK, FIN, ICMP, PSH, RST, SYN, TCP

ACTIVE, INACTIVE = 60, 15
ROUND_TRIP = 0.02
CONNECTIONS = "connection log"
ECHO_REPLIES = {8: 0, 128: 129}


@dataclass(frozen=True)
class Case:
    truth: detect_modern.Capture
    flows: Flows

    def found(self, incidents):
        """Return the behaviours of each host's medium or higher incidents, if they show a known attacker."""
        named = {host.address for host in ranked_hosts(incidents) if host.severity != "low"}
        if self.truth.attack_peers and not self.truth.reason(incidents):
            named -= set(self.truth.malicious)
        found = {}
        for host in named & {*self.truth.malicious, *self.truth.benign}:
            own = [one for one in incidents if one.host == host]
            loud = [one for one in own if one.severity != "low"] or own
            items = [(one, item) for one in loud for item in one.evidence]
            found[host] = {
                item.detector for one, item in items if item is one.evidence[0] or item.strength >= 1
            }
        return found


def cases(names):
    for one in detect_hosts.captures():
        if not names or one.name in names:
            flows = read_flows(one.path, ReadOptions(activity=True, quiet=True))
            flows = detect_hosts.first_day(flows, (one.malicious or one.benign)[0])[0]
            yield Case(detect_modern.Capture(one.name, 24, one.home, one.malicious, [], one.benign), flows)
    for one in detect_modern.captures():
        if (not names or one.name in names) and (flows := one.read()).table.height:
            # Records have no names, so the attacker is known by the addresses that its names had.
            peers = (
                detect_modern.with_names(flows)["dst_ip", "name"].unique().rows() if one.attack_peers else []
            )
            addresses = [address for address, name in peers if one.is_the_attackers(name)]
            alone = replace(flows, names=flows.names.clear(), ongoing=flows.ongoing.clear())
            yield Case(replace(one, attack_peers=[*one.attack_peers, *addresses]), alone)


def directions(connections):
    """Make a row for each side that sent packets, with the TCP flags of its first, middle and
    last packets.
    """
    state = pl.col("state") if "state" in connections else pl.lit("open")
    is_tcp, is_icmp = pl.col("protocol") == TCP, pl.col("protocol").is_in(ICMP)
    syn = pl.col("syn") if "syn" in connections else is_tcp
    failed = syn & state.is_in(["unanswered", "rejected"])
    duration = pl.col("duration").fill_null(0)
    sides = []
    for own, other, is_client in (("src", "dst", True), ("dst", "src", False)):
        middle = pl.when(failed).then(SYN if is_client else RST | ACK).otherwise(ACK | PSH)
        first = (
            pl.when(syn & ~failed.fill_null(False)).then(SYN if is_client else SYN | ACK).otherwise(middle)
        )
        last = pl.when(state == "closed").then(FIN | ACK).when((state == "reset") & is_client).then(RST)
        delay = pl.lit(0.0) if is_client else duration.clip(0, ROUND_TRIP)
        icmp_type = pl.col("src_port") if is_client else pl.col("src_port").replace(ECHO_REPLIES)
        flags = {"first": first, "middle": middle, "last": last.otherwise(middle)}
        sides.append(
            connections.select(
                start=pl.col("start").dt.epoch("us") / 1e6 + delay,
                duration=duration - delay,
                src_addr=f"{own}_ip",
                dst_addr=f"{other}_ip",
                proto="protocol",
                src_port=pl.when(is_icmp).then(0).otherwise(f"{own}_port"),
                dst_port=pl.when(is_icmp)
                .then(icmp_type * 256 + pl.col("dst_port") % 256)
                .otherwise(f"{other}_port"),
                count=pl.col(f"{own}_packets").cast(pl.Int64),
                size=pl.col(f"{own}_bytes") / pl.col(f"{own}_packets"),
                **{name: pl.when(is_tcp).then(mask).otherwise(0) for name, mask in flags.items()},
            )
        )
    return pl.concat(sides).filter(pl.col("count") > 0).drop_nulls(["start", "size"])


def exported(connections, rate, seed):
    """Make the records in goflow2's columns, in the order of their export.

    One packet in `rate` is sampled.
    """
    count, part, parts = pl.col("count"), pl.col("part"), pl.col("parts")
    sides = directions(connections).with_columns(gap=pl.col("duration") / (count - 1).clip(1))
    periods = pl.min_horizontal(count, pl.col("duration") // ACTIVE + 1).cast(pl.Int64)
    records = (
        sides.with_columns(parts=pl.when(pl.col("gap") > INACTIVE).then(count).otherwise(periods))
        .with_columns(part=pl.int_ranges("parts"))
        .explode("part")
        .with_columns(low=part * count // parts, high=(part + 1) * count // parts - 1)
    )
    low, high, total = (records[name].to_numpy() for name in ("low", "high", "count"))
    dice = np.random.default_rng(seed)
    opens, closes = low == 0, (high == total - 1) & (total > 1)
    first, last = (is_there & (dice.random(len(low)) < 1 / rate) for is_there in (opens, closes))
    between = dice.binomial(high - low + 1 - opens - closes, 1 / rate)
    if rate > 1:  # the earliest and the latest of that many packets at random places
        latest = dice.random(len(low)) ** (1 / between.clip(1))
        earliest = latest * np.where(between > 1, 1 - dice.random(len(low)) ** (1 / (between - 1).clip(1)), 1)
        inner = low + (high - low) * earliest, low + (high - low) * latest
        low, high = (
            np.where(first, low, np.where(between > 0, inner[0], high)),
            np.where(last, high, np.where(between > 0, inner[1], low)),
        )
    flags = (
        records[name].to_numpy() * seen
        for name, seen in (("first", first), ("middle", between > 0), ("last", last))
    )
    records = records.with_columns(
        packets=between + first + last,
        tcp_flags=np.bitwise_or.reduce(list(flags)),
        began=pl.col("start") + pl.col("gap") * low,
        ended=pl.col("start") + pl.col("gap") * high,
    ).filter(pl.col("packets") > 0)
    sent = pl.col("ended") + pl.when(pl.col("tcp_flags") & (FIN | RST) > 0).then(0).otherwise(INACTIVE)
    return records.sort(sent, maintain_order=True).select(
        *("src_addr", "dst_addr", "proto", "src_port", "dst_port", "packets", "tcp_flags"),
        type=pl.lit("IPFIX"),
        sampler_address=pl.lit("192.0.2.1"),
        sampling_rate=rate,
        time_flow_start_ns=_nanoseconds("began"),
        time_flow_end_ns=_nanoseconds("ended"),
        bytes=(pl.col("size") * pl.col("packets")).round().cast(pl.Int64),
    )


def _nanoseconds(seconds):
    """Convert times as a router's clock, which has milliseconds.

    A capture that starts at zero moves to 2020.
    """
    time = pl.col(seconds) + pl.when(pl.median(seconds) < 1e8).then(1_577_836_800).otherwise(0)
    return (time * 1e3).round().cast(pl.Int64) * 1_000_000


def measure(case, rates, seed):
    """Return what `Case.found` gives for the connection log, and for each sampling rate."""
    ended = replace(case.flows, table=case.flows.table.sort(detect_modern.ENDED))
    found = {CONNECTIONS: case.found(detect_hosts.replay(ended, case.truth.home)[0])}
    with tempfile.TemporaryDirectory() as folder:
        for rate in rates:
            records, path = exported(case.flows.table, rate, seed), Path(folder, "flows.ndjson")
            records.write_ndjson(path)
            incidents = detect(None, path, home=case.truth.home).incidents if records.height else []
            found[f"1 in {rate:,}"] = case.found(incidents)
    return found


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rates", default="1,100,1000")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rates, hosts = list(map(int, arguments.rates.split(","))), {"infected": [], "clean": []}
    for case in cases(arguments.names):
        found = measure(case, rates, arguments.seed)
        for kind, own in (("infected", case.truth.malicious), ("clean", case.truth.benign)):
            hosts[kind] += [
                (case.truth.name, host, [one.get(host) for one in found.values()]) for host in own
            ]
    ways = list(found)
    table(
        ["capture", "host", "truth", *ways],
        [
            [name, host, kind, *("-" if one is None else ", ".join(sorted(one)) for one in results)]
            for kind, own in hosts.items()
            for name, host, results in own
            if kind == "infected" or any(results)
        ],
    )
    for kind, own in hosts.items():
        columns = [[results[n] for *_, results in own if results[n] is not None] for n in range(len(ways))]
        counts = [Counter(name for behaviours in column for name in behaviours) for column in columns]
        rows = [[name, *(count[name] for count in counts)] for name in sorted(sum(counts, Counter()))]
        table([f"of {len(own)} {kind} hosts", *ways], [["named", *map(len, columns)], *rows])


if __name__ == "__main__":
    main()
