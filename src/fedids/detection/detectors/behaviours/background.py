"""The Internet's constant scanning, which reaches every public address and is worth one line a day."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.ingest.contacts import DAY, INBOUND
from fedids.detection.traffic import Traffic


def probes(traffic: Traffic) -> pl.DataFrame:
    """The failures that sweeps and port scans are looked for in: all that are not background."""
    return traffic.failures.remove(INBOUND) if _is_scanned(traffic) else traffic.failures


def _is_scanned(traffic: Traffic) -> bool:
    sources = traffic.failures.select(pl.col("source").filter(INBOUND).n_unique()).item()
    return bool(sources >= limits.BACKGROUND_SOURCES)


def find(traffic: Traffic) -> Iterator[Finding]:
    today = traffic.failures.filter(INBOUND, pl.col("start") >= traffic.since // DAY * DAY)
    if today["new"].any() and _is_scanned(traffic):
        tried = today.group_by("dst_port", "protocol").len().sort("len", "dst_port", descending=True).head(3)
        most = wording.listed([wording.port(port, protocol) for port, protocol, _ in tried.rows()])
        text = f"{today['source'].n_unique():,} outside addresses probed closed ports that day, mostly {most}"
        yield Finding("scan", "Background scanning", text, limits.LEAST_STRENGTH, today, grouping="many")
