"""A host whose calls to one outside service the model recognises as a botnet's.

A model errs on single flows all day, and most on services that it never met. So its word counts once it is
sure of most calls to one service, and is then weighed by what is ordinary here, as a beacon is.
"""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from fedids.core.text import counted
from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, having, service_of, summarised, weighed
from fedids.detection.incidents.severity import FLOWS_TO_A_PEER, MANY_FLOWS
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import MINUTE
from fedids.detection.traffic import PAIR, Traffic
from fedids.detection.usage import SERVICE

_SURE = pl.col("recognised")


def find(traffic: Traffic) -> Iterator[Finding]:
    calls = traffic.calls_where(_SURE >= FLOWS_TO_A_PEER)
    if calls.is_empty():
        return
    mostly = (_SURE.sum() >= FLOWS_TO_A_PEER) & (_SURE.mean() >= limits.RECOGNISED_SHARE)
    # A browser opens several connections at once, and its calls vary more than a bot's.
    minutes = (pl.col("start") // MINUTE).filter(_SURE).n_unique()
    no_browser = (minutes >= limits.WEB_MINUTES) & (_SURE.mean() >= limits.WEB_SHARE)
    mostly &= ports.UNUSUAL.first() | no_browser
    # Mail, chat and tunnel clients call alike everywhere, and a model may never have met them.
    calls = having(calls.filter("from_home", ports.WEB | ports.UNUSUAL), PAIR, mostly)
    # On an unusual port, other hosts whose calls are recognised too are no excuse: they are the same botnet.
    accomplices = calls.filter(ports.UNUSUAL).group_by(SERVICE).agg(others=pl.col("source").n_unique() - 1)
    calls = calls.with_columns(all=pl.len().over(PAIR)).filter(_SURE)
    pairs = summarised(calls, PAIR, all=pl.col("all").first(), unusual=ports.UNUSUAL.first())
    pairs = traffic.with_standing(pairs).join(accomplices, SERVICE, "left", maintain_order="left")
    pairs = pairs.with_columns(users=(pl.col("users") - pl.col("others").fill_null(0)).clip(0))
    for row, flows in each(pairs, calls, PAIR):
        if row["unusual"] and row["source"] in traffic.peer_to_peer:
            continue  # calls to peers that have left look like a botnet's to any model
        finding = Finding(
            "botnet",
            "Botnet traffic",
            f"the model recognises {row['flows']:,} of {row['all']:,} calls to {service_of(row)} "
            f"in {wording.span(row['span'])} as a botnet's",
            limits.RECOGNISED_STRENGTH + (row["flows"] >= MANY_FLOWS),
            flows,
            peer=row["dst_ip"],
            port=row["dst_port"],
        )
        finding = weighed(finding, row, traffic)
        if row["others"]:
            text = finding.text.replace("; no other host here uses it", "")
            finding = replace(
                finding, text=f"{text}; it recognises those of {counted(row['others'], 'other host')} too"
            )
        yield finding
