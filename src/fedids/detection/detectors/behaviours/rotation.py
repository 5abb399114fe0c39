"""A host that makes the same call by the clock, but to several outside servers in turn."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from fedids.detection import limits, wording
from fedids.detection.calls import Calls
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    each,
    summarised,
    unusual_port,
    weighed,
)
from fedids.detection.detectors.behaviours.rhythm import most_telling, of_one_size, rhythms_of
from fedids.detection.groups import Groups
from fedids.detection.ingest import ports
from fedids.detection.traffic import PAIR, Traffic

_PORTS, _KIND = ("source", "protocol", "port_kind"), ("kind",)
# Servers whose calls differ in size by less than this factor get the same call.
_SIZE_STEP = 1.12
_TIMED = ("start", "end", "sent")


def find(traffic: Traffic) -> Iterable[Finding]:
    return traffic.by_host(_rotations)


def _steady_servers(calls: Calls, traffic: Traffic) -> pl.DataFrame:
    """A host's uncommon servers that each get calls of one size. Those that get the same share a `kind`."""
    servers = calls.pairs.filter(pl.col("span") >= limits.BEACON_SPAN / 2)
    servers = servers.filter(pl.col("new").any().over("source"))
    if servers.height < limits.ROTATION_SERVERS:
        return servers.clear()
    rows, groups = calls.of(servers)
    sent = calls.column("sent", rows)
    known = ~np.isnan(sent)
    counts = groups.count(known)
    sized = Groups(counts[counts > 0])
    sent = sized.sorted(sent[known])
    median = (
        sent.take(sized.starts + (sized.sizes - 1) // 2) + sent.take(sized.starts + sized.sizes // 2)
    ) / 2
    servers = servers.filter(counts > 0).with_columns(size=median)
    servers = traffic.with_standing(servers.filter(of_one_size(sized, sent, median) & (median > 0)))
    size = pl.col("size")
    another = pl.any_horizontal(pl.col(_PORTS).ne_missing(pl.col(_PORTS).shift()))
    return (
        servers.filter(pl.col("users") < limits.POPULAR)
        .with_columns(unusual=ports.UNUSUAL, port_kind=pl.when(ports.UNUSUAL).then(-1).otherwise("dst_port"))
        .sort(*_PORTS, "size")
        .with_columns(kind=(another | (size > _SIZE_STEP * size.shift())).cum_sum())
        .filter(pl.col("network").n_unique().over(_KIND) >= limits.ROTATION_SERVERS)
    )


def _rotations(calls: Calls, traffic: Traffic) -> Iterator[Finding]:
    servers = _steady_servers(calls, traffic)
    if servers.is_empty():
        return
    rows, kinds = calls.merged(servers, "kind")
    found = rhythms_of(kinds, *(calls.column(name, rows) for name in _TIMED))
    if not found:
        return
    servers = servers.select(*PAIR, "users", "first_used", "suspect", "unusual", pl.col("kind").rle_id())
    contacts = calls.contacts(rows.take(kinds.take(np.array(list(found)))[0]))
    contacts = contacts.join(servers, PAIR, maintain_order="left")
    groups = summarised(
        contacts,
        _KIND,
        unusual=pl.col("unusual").first(),
        users=pl.col("users").median().cast(pl.Int64),
        first_used=pl.col("first_used").median(),
        suspect=pl.col("suspect").any(),
    )
    peers = contacts.group_by("kind", "dst_ip").len().sort("len", "dst_ip", descending=(True, False))
    peers = peers.group_by("kind").agg(peers="dst_ip", busiest=pl.first("dst_ip"), most=pl.first("len"))
    groups = groups.join(peers, _KIND, maintain_order="left").filter(
        # With one server far ahead of the others, this is a plain beacon.
        pl.col("most") <= 0.6 * pl.col("flows"),
        pl.col("flows") >= 3 * pl.col("peers").list.len(),
    )
    busiest = groups.select("kind", dst_ip="busiest")
    busiest = contacts.join(busiest, busiest.columns, "semi", maintain_order="left")
    alone = rhythms_of(Groups.runs(busiest["kind"].to_numpy()), *(busiest[n].to_numpy() for n in _TIMED))
    for number, (row, flows) in enumerate(each(groups, contacts, _KIND)):
        unusual = unusual_port(row, traffic)
        rhythm = most_telling(found[row["kind"]], unusual)
        # Several timers out of step make gaps that look like no timer's.
        if number in alone and most_telling(alone[number], unusual).timer:
            rhythm = replace(rhythm, timer=True)
        text = (
            f"{row['flows']:,} calls in {wording.span(row['span'])}, {rhythm.in_words(row['flows'])}, "
            f"to {len(row['peers']):,} servers in turn: {wording.listed(row['peers'])}"
        )
        finding = Finding(
            "botnet",
            "Calls to servers in rotation",
            text,
            # A timer that meets several addresses has most likely asked a load balancer.
            rhythm.strength(unusual) + 0.25 * (not rhythm.timer),
            flows,
            port=None if row["unusual"] else row["dst_port"],
            numbers={**rhythm.numbers, "servers": len(row["peers"])},
        )
        yield weighed(finding, row, traffic)
