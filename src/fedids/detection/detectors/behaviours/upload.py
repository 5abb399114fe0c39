"""A host that sends an outside one far more than it gets back."""

from collections.abc import Iterator

import polars as pl

from fedids.core.text import counted
from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, having, service_of, summarised, weighed
from fedids.detection.groups import may_reach
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DAY, OUTBOUND
from fedids.detection.traffic import PAIR, Traffic

_SENT = pl.col("sent")


def find(traffic: Traffic) -> Iterator[Finding]:
    contacts, least = traffic.contacts, limits.UPLOADS[-1][0]
    heavy = may_reach(contacts["pair"].to_numpy(), 0.99 * least, contacts["sent"].fill_null(0).to_numpy())
    flows_of = having(traffic.days(pl.lit(pl.Series(heavy))), PAIR, _SENT.sum() >= least)
    if flows_of.is_empty():
        return
    flows_of = flows_of.filter(OUTBOUND, ports.ASKS, ~pl.col("failed"), pl.col("end") >= traffic.since - DAY)
    # An open connection is logged again and again, each time with all its bytes so far.
    flows_of = flows_of.sort("end").unique("serial", keep="last", maintain_order=True)
    pairs = summarised(
        flows_of, PAIR, sent=_SENT.sum(), received=pl.col("received").sum(), end=pl.col("end").max()
    )
    pairs = pairs.filter(limits.UPLOAD_RATIO * pl.col("received") <= _SENT)
    for row, flows in each(traffic.with_standing(pairs), flows_of, PAIR):
        if (row["dst_port"] or 0) >= 1024 and row["source"] in traffic.peer_to_peer:
            continue
        text = (
            f"sent {wording.size(row['sent'])} to {service_of(row)} and received "
            f"{wording.size(row['received'])}, in {counted(row['flows'], 'connection')} "
            f"over {wording.span(row['end'] - row['first'])}"
        )
        finding = Finding(
            "infiltration",
            "Large upload",
            text,
            limits.step(row["sent"], limits.UPLOADS),
            flows,
            peer=row["dst_ip"],
            port=row["dst_port"],
            numbers={"bytes": row["sent"]},
        )
        yield weighed(finding, row, traffic)
