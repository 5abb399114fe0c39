"""A host that tries one port on many others, most of which do not answer."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.background import probes
from fedids.detection.detectors.behaviours.candidates import each, having, matching, summarised
from fedids.detection.ingest import ports
from fedids.detection.traffic import Traffic

_SWEEP = ("source", "dst_port", "protocol", "to_home")


def find(traffic: Traffic) -> Iterator[Finding]:
    many = (pl.col("target").n_unique() >= limits.SWEPT_HOSTS) & pl.col("new").any()
    contacts = having(traffic.contacts, _SWEEP, many, among=probes(traffic)).filter("in_day", ports.ASKS)
    if contacts.is_empty():
        return
    # A host that has answered anyone on this port was no guess, however often it fails now.
    alive = traffic.contacts["target", "dst_port", "protocol", "answered", "in_days"]
    alive = alive.filter(
        "answered", "in_days", pl.col("dst_port").is_in(contacts["dst_port"].unique().implode())
    )
    alive = (
        matching(alive, contacts, ["target"]).select("target", "dst_port", "protocol", alive=True).unique()
    )
    contacts = contacts.join(alive, ["target", "dst_port", "protocol"], "left", maintain_order="left")
    silent = pl.col("target").filter(pl.col("alive").is_null() & pl.col("failed")).n_unique()
    sweeps = summarised(contacts, _SWEEP, hosts=pl.col("target").n_unique(), silent=silent)
    sweeps = sweeps.filter(
        pl.col("silent") >= limits.SWEPT_HOSTS, pl.col("silent") >= limits.FAILED_SHARE * pl.col("hosts")
    )
    for row, flows in each(sweeps, contacts, _SWEEP):
        if not row["to_home"] and (row["dst_port"] or 0) >= 1024 and row["source"] in traffic.peer_to_peer:
            continue  # it looks for peers that have left
        # Contacts that went well are the first to leave a full history, but their services are remembered.
        used = traffic.usage.journal.table.filter(
            pl.col("last") >= row["first"],
            source=row["source"],
            dst_port=row["dst_port"],
            protocol=row["protocol"],
        )
        if not row["to_home"] and row["silent"] < used["network"].n_unique() / 2:
            continue
        inbound = row["to_home"] and not row["from_home"]
        text = (
            f"tried {wording.port(row['dst_port'], row['protocol'])} on {row['hosts']:,} "
            f"{'home' if row['to_home'] else 'outside'} hosts in {wording.span(row['span'])}, "
            f"and {row['silent']:,} did not accept"
        )
        strength = (0.5 if inbound else 1.0) * (1 + (row["silent"] >= limits.LARGE_SCAN))
        if row["source"] in traffic.gateways and not row["to_home"]:
            strength *= limits.GATEWAY_SHARE
        yield Finding(
            "scan", "Sweep", text, strength, flows, port=row["dst_port"], numbers={"hosts": row["hosts"]}
        )
