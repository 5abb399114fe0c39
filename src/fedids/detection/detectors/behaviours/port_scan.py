"""A host that tries many ports of another, most of which are closed."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.background import probes
from fedids.detection.detectors.behaviours.candidates import each, having, summarised
from fedids.detection.ingest import ports
from fedids.detection.traffic import Traffic

_SCAN = ("source", "target")
_PORT = pl.col("dst_port")


def find(traffic: Traffic) -> Iterator[Finding]:
    many = (_PORT.n_unique() >= limits.SCANNED_PORTS) & pl.col("new").any()
    contacts = having(traffic.contacts, _SCAN, many, among=probes(traffic)).filter("in_day")
    if contacts.is_empty():
        return
    contacts = contacts.filter(ports.ASKS, ~ports.IS_ICMP, ~ports.TRACEROUTE)
    closed = _PORT.filter("failed")
    scans = summarised(
        contacts,
        _SCAN,
        ports=_PORT.n_unique(),
        closed=closed.n_unique(),
        lowest=closed.min(),
        clients=pl.col("src_port").n_unique(),
        open=_PORT.filter("answered").unique().sort(),
    ).filter(
        pl.col("closed") >= limits.SCANNED_PORTS, pl.col("closed") >= limits.FAILED_SHARE * pl.col("ports")
    )
    for row, flows in each(scans, contacts, _SCAN):
        # Late replies, and attempts to reach a peer behind NAT, go to the ports that clients are given.
        if row["lowest"] >= 1024 and (
            row["clients"] == 1 or row["source"] in traffic.peer_to_peer or row["lowest"] >= 32768
        ):
            continue
        inbound = row["to_home"] and not row["from_home"]
        answers = f"; open: {wording.listed(list(map(str, row['open'])), 8)}" if row["open"] else ""
        text = (
            f"tried {row['ports']:,} ports of {row['dst_ip']} in {wording.span(row['span'])}, "
            f"and {row['closed']:,} did not accept{answers}"
        )
        strength = (0.5 if inbound else 1.0) * (1 + (row["closed"] >= limits.LARGE_SCAN))
        yield Finding(
            "scan", "Port scan", text, strength, flows, peer=row["dst_ip"], numbers={"ports": row["ports"]}
        )
