"""A connection to the outside that stays open for hours, as a remote shell does."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    each,
    service_of,
    summarised,
    unusual_port,
    weighed,
)
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DURATION, OUTBOUND
from fedids.detection.traffic import PAIR, Traffic


def find(traffic: Traffic) -> Iterator[Finding]:
    long = traffic.days(
        limits.LONG_CONNECTIONS[-1][0] <= DURATION,
        "new",
        OUTBOUND,
        ports.IS_TCP,
        ports.ASKS,
        ~pl.col("failed"),
    )
    if long.is_empty():
        return
    longest = DURATION.arg_max()
    pairs = summarised(
        long,
        PAIR,
        lasted=DURATION.max(),
        unusual=ports.UNUSUAL.first(),
        open=pl.col("ongoing").get(longest),
        sent=pl.col("sent").get(longest),
    )
    for row, flows in each(traffic.with_standing(pairs), long, PAIR):
        verb = "has been open for" if row["open"] else "stayed open for"
        sent = f", and sent {wording.size(row['sent'])}" if row["sent"] else ""
        finding = Finding(
            "botnet",
            "Long connection",
            f"a connection to {service_of(row)} {verb} {wording.span(row['lasted'])}{sent}",
            limits.step(row["lasted"], limits.LONG_CONNECTIONS) * (1 + unusual_port(row, traffic)),
            flows,
            peer=row["dst_ip"],
            port=row["dst_port"],
            numbers={"seconds": row["lasted"]},
        )
        yield weighed(finding, row, traffic)
