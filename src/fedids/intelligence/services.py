"""The outside services that a site vouches for. This is in the clear, and stays at the site."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fedids.detection import store
from fedids.detection.incidents import Incident
from fedids.detection.ingest.contacts import CONTACTS, DAY, HOUR, OUTBOUND
from fedids.detection.journal import Journal
from fedids.detection.limits import ESTABLISHED_AFTER
from fedids.detection.usage import SERVICE, Usage
from fedids.intelligence.addresses import Exempt, parse
from fedids.intelligence.listings import Standing
from fedids.intelligence.messages import MOST_VOUCHES

_REGULAR_HOURS = 12  # of the last 24
_VERDICT_LASTS = 30 * DAY


def subject_of(address: object, port: int) -> str:
    return f"{address} {port}"


def service_in(subject: str) -> tuple[str, int] | None:
    text, _, port = subject.partition(" ")
    address = parse(text)
    return (str(address), int(port)) if address and port.isdecimal() else None


def vouched_here(state: Path, own: Exempt, now: float) -> dict[str, Standing]:
    """By subject: what analysts cleared, and then the most regular of what is established."""
    if not (state / store.FILE_NAME).exists():
        return {}
    with store.Store(state) as opened:
        since = datetime.fromtimestamp(now - _VERDICT_LASTS, UTC)
        judged = {
            verdict: opened.incidents(store.Filter(since=since, verdict=verdict), limit=-1)
            for verdict in ("true", "false")
        }
        found: dict[Standing, list[tuple[str, int]]] = {
            "cleared": [service for one in judged["false"] for service in _beacons(one)],
            "established": _established(opened, now),
        }
    hostile = {parse(text) for one in judged["true"] for text in (one.host, *one.peers)}
    subjects: dict[str, Standing] = {}
    for standing, services in found.items():
        for text, port in services:
            address = parse(text)
            if address and address not in hostile and address not in own and len(subjects) < MOST_VOUCHES:
                subjects.setdefault(subject_of(address, port), standing)
    return subjects


def _beacons(incident: Incident) -> Iterator[tuple[str, int]]:
    for item in incident.evidence:
        if item.detector == "beacon" and item.peer and item.port is not None:
            yield item.peer, item.port


def _established(opened: store.Store, now: float) -> list[tuple[str, int]]:
    """Services that answer at most hours of the day, have been used for a week, and were never reported."""
    regular = (
        Journal(opened, "contacts", CONTACTS)
        .table.lazy()
        .filter(OUTBOUND, "from_home", "answered", pl.col("start") >= now - DAY)
        .drop_nulls("dst_port")
        .group_by(*SERVICE, "dst_ip")
        .agg(hours=(pl.col("start") // HOUR).n_unique(), calls=pl.len())
        .filter(pl.col("hours") >= _REGULAR_HOURS)
        .collect()
    )
    uses = Usage(opened).of(regular.select(SERVICE).unique())
    lasting = uses.filter(
        (pl.col("first").min() <= now - ESTABLISHED_AFTER).over(SERVICE),
        ~pl.col("suspect").any().over(SERVICE),
    )
    chosen = regular.join(lasting, SERVICE, "semi").sort("hours", "calls", "dst_ip", descending=True)
    return chosen.select("dst_ip", "dst_port").rows()
