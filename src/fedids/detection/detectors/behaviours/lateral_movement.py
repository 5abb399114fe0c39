"""A home host that reaches the administrative ports of many others, which it did not use before."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, having, summarised
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import INTERNAL
from fedids.detection.traffic import Traffic
from fedids.detection.usage import SERVICE


def find(traffic: Traffic) -> Iterator[Finding]:
    contacts = traffic.day(ports.ADMINISTRATION, INTERNAL, ~pl.col("failed"))
    contacts = having(contacts, ["source"], pl.col("target").n_unique() >= limits.ADMINISTERED_HOSTS)
    if contacts.is_empty():
        return
    uses = traffic.usage.of(contacts.select(SERVICE).unique())
    # File servers and domain controllers have many users, and an administrator comes back to the same hosts.
    begun = contacts.group_by(*SERVICE, "source").agg(begun=pl.col("start").min())
    uses = uses.with_columns(users=pl.len().over(SERVICE)).join(begun, [*SERVICE, "source"])
    newly = uses.filter(pl.col("first") >= pl.col("begun"), pl.col("users") <= limits.CLIENTS_OF_A_SERVER + 1)
    contacts = contacts.join(newly, [*SERVICE, "source"], "semi", maintain_order="left")
    hosts = summarised(
        contacts, ["source"], hosts=pl.col("target").n_unique(), ports=pl.col("dst_port").unique().sort()
    )
    for row, flows in each(hosts.filter(pl.col("hosts") >= limits.ADMINISTERED_HOSTS), contacts, ["source"]):
        # On the first day an administrator looks the same.
        known = row["first"] - traffic.watched_since >= limits.NEW_AFTER
        text = (
            f"reached administrative ports ({', '.join(map(str, row['ports']))}) of {row['hosts']:,} "
            f"home hosts in {wording.span(row['span'])}"
            f"{', and had used none of them before' if known else ''}"
        )
        yield Finding(
            "exploit", "Lateral movement", text, 1.0 + known, flows, numbers={"hosts": row["hosts"]}
        )
