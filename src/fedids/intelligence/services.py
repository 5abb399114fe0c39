"""The outside services that a site vouches for. This is in the clear, and stays at the site."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fedids.detection import store
from fedids.detection.incidents import Incident
from fedids.detection.limits import DAY, ESTABLISHED_AFTER, HOUR
from fedids.detection.peers.networks import shares_its_address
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
        if item.detector == "beacon" and item.peer and item.port is not None and not shares_its_address(item):
            yield item.peer, item.port


def _established(opened: store.Store, now: float) -> list[tuple[str, int]]:
    """Services that answer at most hours of the day, have been used for a week, and were never reported."""
    from fedids.detection.state import services  # Numba is slow to import
    from fedids.features.keys import address_of_key

    rows = services.stored(opened)
    # A service's `hours` have a bit for its latest hour, and for each one before that.
    recent = np.clip(24 - (int(now // HOUR) - rows["hour"].astype(np.int64)), 0, 24)
    hours = np.bitwise_count(rows["hours"] & (1 << recent) - 1)
    lasting = (rows["first"] != 0) & (rows["first"] <= now - ESTABLISHED_AFTER) & ~rows["suspect"]
    chosen = np.flatnonzero(lasting & rows["outbound"] & (rows["port"] >= 0) & (hours >= _REGULAR_HOURS))
    found = rows[["target", "top", "port"]][chosen].tolist()
    ranked = sorted(zip(hours[chosen].tolist(), found, strict=True), reverse=True)
    return [(address_of_key(key, top), port) for _, (key, top, port) in ranked]
