"""A host that works through generated domains, nearly all of which nobody has registered."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, summarised
from fedids.detection.detectors.behaviours.domains import own_lookups, public_lookups
from fedids.detection.traffic import Traffic


def find(traffic: Traffic) -> Iterator[Finding]:
    if traffic.all_lookups.is_empty():
        return
    lookups = own_lookups(public_lookups(traffic), traffic)
    # A missing name in a domain that exists is a search suffix, a blocklist's answer or a typing mistake.
    missing = lookups.filter(
        (pl.col("response") == "NXDOMAIN") & ~(pl.col("response") == "NOERROR").any().over("domain")
    )
    hosts = summarised(missing, ["source"], limits.MISSING_DOMAINS, domains=pl.col("domain").n_unique())
    asked = lookups.group_by("source").agg(asked=pl.col("domain").n_unique())
    hosts = hosts.join(asked, "source", maintain_order="left").filter(
        pl.col("domains") >= limits.MISSING_DOMAINS
    )
    for row, flows in each(hosts, missing, ["source"]):
        # Whoever looks up names for many people, or checks senders, meets some dead domains too.
        serves = row["source"] in traffic.resolvers | traffic.mail_servers | traffic.gateways
        if row["domains"] >= (0.5 if serves else 0.1) * row["asked"]:
            examples = wording.listed(flows["domain"].unique(maintain_order=True).to_list())
            span = wording.span(row["span"])
            text = f"looked up {row['domains']:,} domains that do not exist, in {span}: {examples}"
            strength = 1.0 + (row["domains"] >= limits.MANY_MISSING_DOMAINS)
            yield Finding(
                "botnet", "Generated names", text, strength, flows, numbers={"domains": row["domains"]}
            )
