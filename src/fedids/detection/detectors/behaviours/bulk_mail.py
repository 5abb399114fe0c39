"""A host that is no mail server, and delivers to many outside ones."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import START, each, most_within, summarised
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import HOUR, OUTBOUND
from fedids.detection.traffic import Traffic


def find(traffic: Traffic) -> Iterator[Finding]:
    mail = traffic.day(ports.MAIL, OUTBOUND)
    if mail.height < limits.MAIL_SERVERS_AN_HOUR:
        return
    senders = summarised(
        mail,
        ["source"],
        servers=pl.col("target").n_unique(),
        networks=pl.col("network").n_unique(),
        failed=pl.col("failed").mean(),
    )
    # One provider's many front ends lie in a few networks.
    senders = senders.filter(pl.col("servers") >= limits.MAIL_SERVERS_AN_HOUR)
    for row, flows in each(senders, mail, ["source"]):
        if row["source"] in traffic.mail_servers:
            continue
        delivering = flows.filter(dst_port=25) if row["networks"] < limits.MAIL_SERVERS_AN_HOUR else flows
        fastest = most_within(delivering.group_by("target").agg(START.min())["start"], HOUR)
        if fastest >= limits.MAIL_SERVERS_AN_HOUR or row["networks"] >= limits.MAIL_SERVERS_A_DAY:
            text = (
                f"{row['flows']:,} mail connections to {row['servers']:,} outside servers in "
                f"{wording.span(row['span'])}, {row['failed']:.0%} of them refused; the host takes in no mail"
            )
            yield Finding("botnet", "Bulk mail", text, 2.0, flows, numbers={"servers": row["servers"]})
