"""Incidents that no detector has to find."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime

from fedids.detection.incidents import Evidence, Incident


def incident(host, peer="203.0.113.13", family="botnet", *, users=0, completed=True, port=443, **changes):
    now = changes.get("last", datetime.now(UTC))
    evidence = Evidence(
        "beacon", "Beacon", "123 calls", 1.0, 123, now, now, peer, port, None, users, completed
    )
    id = hashlib.sha256(f"{host} {peer} {family}".encode()).hexdigest()[:32]
    made = Incident(id, family, host, "source", "high", 123, now, now, 1.0, "", evidence=(evidence,))
    return replace(made, **{"peers": {peer: 123}} | changes)
