"""Incidents that no detector has to find."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime

from fedids.detection.incidents.incident import Evidence, Incident, Sample

PROXY = "192.0.2.80"
DEVICE = {"host_name": "anna-pc", "mac": "02:00:5e:00:53:0a", "tenant": "acme"}
HOSTILE_NAMES = {
    "control": "a\x00b\x07\x08\x7f\x85.example",
    "ansi": "\x1b[2J\x1b]0;owned\x07\x9b31m.example",
    "newline": "a\r\n<130>1 - - forged - - - b\u2028.example",
    "html": "<img/src=x/onerror=alert(1)>\"'&.example",
    "formula": "=cmd|' /C calc'!A0",
    "cef": "a|b\\ src=6.6.6.6 cs9=x\\",
    "sql": "'); DROP TABLE incidents; --%_",
    "braces": "{0.__class__}{{7*7}}%s%(a)s${HOME}",
    "markup": "[bold red]a[/nothing][link=x]:smile:",
    "surrogate": "a\udcff\ud800.example",
    "reordering": "\u202eelpmaxe.rodnev",
    "address": "203.0.113.99%.example",
    "long": "é" * 5000,
}


def incident(host, peer="203.0.113.13", family="botnet", *, users=0, completed=True, port=443, **changes):
    now = changes.get("last", datetime.now(UTC))
    evidence = Evidence(
        "beacon", "Beacon", "123 calls", 1.0, 123, now, now, peer, port, None, users, completed
    )
    id = hashlib.sha256(f"{host} {peer} {family}".encode()).hexdigest()[:32]
    made = Incident(id, family, host, "source", "high", 123, now, now, 1.0, "", evidence=(evidence,))
    return replace(made, **{"peers": {peer: 123}} | changes)


def by_name(host, name, peer="203.0.113.13", *, network=None, parts=None, **changes):
    """A beacon to a name. Without a `peer` it went through a proxy, which only the sample flow shows."""
    made = incident(host, peer, **{"peers": {peer or name: 123}, "home": True} | changes)
    evidence = replace(made.evidence[0], name=name, network=network, parts=parts or {})
    sample = Sample(made.first, host, 50_000, peer or PROXY, 443 if peer else 3128, 6, "C1")
    id = hashlib.sha256(ascii([made.id, name, made.tenant]).encode()).hexdigest()[:32]
    return replace(made, id=id, evidence=(evidence,), samples=(sample,))


def looked_up(host, name, peer="203.0.113.13"):
    """A beacon to a name whose lookup by the host gave the address."""
    made = by_name(host, name, peer)
    return replace(made, evidence=(replace(made.evidence[0], looked_up=name),))
