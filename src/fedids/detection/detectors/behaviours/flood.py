"""More flows or packets to one target than any client needs, from one source or from many."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    START,
    each,
    most_within,
    service_of,
    summarised,
)
from fedids.detection.groups import Groups
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DURATION, INTERNAL, MINUTE
from fedids.detection.traffic import PAIR, Traffic

_UNANSWERED = pl.col("failed") | (pl.col("packets_received") == 0).fill_null(False)
# A forged source never completes a connection, even where the target answers it.
_EMPTY = _UNANSWERED | (ports.IS_TCP & (pl.col("packets_sent") <= 2)).fill_null(False)


def find(traffic: Traffic) -> Iterator[Finding]:
    yield from _of_packets(traffic)
    # Servers at home keep one another as busy as a flood would, and so does a resolver its forwarder.
    served = ~_EMPTY & (INTERNAL | (pl.col("dst_port") == ports.DNS))
    lately = traffic.contacts.select(
        "target",
        minute=START // MINUTE,
        counts=pl.col("in_day") & (traffic.since - MINUTE <= START) & ~served.fill_null(False),
    )
    lately = lately.filter("counts")
    # A minute's flood has at least half its flows in one minute of the clock.
    rates = _crowded(lately, ["target"], limits.FLOOD_FLOWS / 2)
    if rates.is_empty():
        return
    busy = traffic.day(pl.col("target").is_in(rates["target"].unique().implode())).with_columns(
        minute=START // MINUTE
    )
    alone = list(_from_one(busy))
    yield from alone
    if alone:
        busy = busy.join(pl.concat(finding.flows.select("serial") for finding in alone), "serial", "anti")
    yield from _from_many(busy)


def _crowded(contacts: pl.DataFrame, by: Sequence[str], least: float) -> pl.DataFrame:
    """The contacts of the groups that have this many in one `minute`."""
    order, groups = Groups.by(contacts[*by, "minute"].hash_rows().to_numpy())
    return contacts[np.sort(order.take(groups.take(groups.sizes >= least)[0]))]


def _from_one(busy: pl.DataFrame) -> Iterator[Finding]:
    flows_of = _crowded(busy, PAIR, limits.FLOOD_FLOWS / 20)
    pairs = summarised(
        flows_of, PAIR, limits.FLOOD_FLOWS, unanswered=_UNANSWERED.mean(), internal=INTERNAL.first()
    )
    for row, flows in each(pairs, flows_of, PAIR):
        rate, answered = most_within(flows["start"], MINUTE), row["unanswered"] < 0.5
        if answered and (row["internal"] or row["dst_port"] == ports.DNS):
            continue
        if rate >= (limits.ANSWERED_FLOOD_FLOWS if answered else limits.FLOOD_FLOWS):
            text = f"{row['flows']:,} flows to {service_of(row)}, up to {rate:,} a minute"
            text += "" if answered else f", {row['unanswered']:.0%} of them unanswered"
            yield Finding(
                "dos",
                "Flood",
                text,
                2.0,
                flows,
                peer=row["dst_ip"],
                port=row["dst_port"],
                numbers={"flows_a_minute": rate},
            )


def _from_many(busy: pl.DataFrame) -> Iterator[Finding]:
    service = ("target", "dst_port", "protocol")
    flows_of = _crowded(busy.filter(_EMPTY), service, limits.FLOOD_FLOWS / 20)
    targets = summarised(flows_of, service, limits.FLOOD_FLOWS, sources=pl.col("source").n_unique())
    for row, flows in each(targets.filter(pl.col("sources") > 1), flows_of, service):
        if (rate := most_within(flows["start"], MINUTE)) >= limits.FLOOD_FLOWS:
            text = (
                f"{row['flows']:,} flows that came to nothing, from {row['sources']:,} sources to "
                f"{service_of(row)}, up to {rate:,} a minute"
            )
            yield Finding(
                "dos",
                "Flood",
                text,
                2.0,
                flows,
                port=row["dst_port"],
                numbers={"flows_a_minute": rate},
                grouping="target",
            )


def _of_packets(traffic: Traffic) -> Iterator[Finding]:
    packets = pl.col("packets_sent")
    # At home, logs, video and mirrored traffic flow one way just as fast.
    blasts = traffic.day(
        packets >= limits.FLOOD_PACKETS / 10,
        packets >= limits.FLOOD_RATE * DURATION,
        pl.col("packets_received") <= pl.when(ports.IS_TCP).then(1).otherwise(packets / 1000),
        ports.IS_TCP | ports.IS_UDP | ports.IS_ICMP,
        ~INTERNAL,
    )
    if blasts.is_empty():
        return
    pairs = summarised(blasts, ("source", "target"), packets=packets.sum(), seconds=DURATION.sum())
    for row, flows in each(
        pairs.filter(pl.col("packets") >= limits.FLOOD_PACKETS), blasts, ("source", "target")
    ):
        text = (
            f"{row['packets']:,.0f} unanswered packets to {service_of(row)} in {wording.span(row['seconds'])}"
        )
        yield Finding(
            "dos", "Flood", text, 2.0, flows, peer=row["dst_ip"], numbers={"packets": row["packets"]}
        )
