"""Synthetic traffic that analysts mark false. In `stored/state-2-false`, 0.2.0 has judged `FIRST_DAY`."""

import json

import polars as pl

from fedids.detection.run import detect
from tests.command import command
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    calls,
    clock,
    inside,
    outside,
    write_conns,
    write_lookups,
)
from tests.detection.support import HOUR

NO_ROWS = pl.DataFrame(schema={"label": pl.String})


def tunnel(domain, host=HOST):
    return [(at, host, f"{n * 7919**12:x}.{domain}", "NOERROR") for n, at in enumerate(at_random(12, 1), 1)]


def sweep(address, hosts, port=22, host=HOST):
    return [Conn(n / 10, host, address(n), port, state="S0") for n in range(hosts)]


def backup(gigabytes, server=SERVER, port=443, host=HOST):
    return [
        Conn(n * 700, host, server, port, round(gigabytes * 1e9 / 4), 90_000, duration=600) for n in range(4)
    ]


def poller(server=SERVER, period=47, host=HOST):
    return calls(clock(period, hours=3), server, host, port=4444)


class Site:
    """A state that is given one day's logs after another."""

    def __init__(self, folder, **options):
        self.folder, self.state, self.days, self.options = folder, folder / "state", 0, options

    def day(self, *events, after=30 * HOUR):
        """Return the incidents that the day's traffic has raised alerts for."""
        start, self.days = self.days * after, self.days + 1
        logs, alerts = self.folder / f"2024-01-{self.days:02}", self.folder / f"{self.days}.jsonl"
        write_conns(
            logs / "conn.log", [one._replace(at=one.at + start) for one in events if isinstance(one, Conn)]
        )
        if lookups := [(one[0] + start, *one[1:]) for one in events if not isinstance(one, Conn)]:
            write_lookups(logs / "dns.log", lookups)
        self.incidents = detect(None, logs, state=self.state, to=alerts, **self.options).incidents
        lines = alerts.read_text().splitlines() if alerts.exists() else []
        sent = {json.loads(line)["event"]["id"] for line in lines}
        return [one for one in self.incidents if one.id in sent]

    def dismiss(self, incident, how="verdict"):
        if how == "verdict":
            command("incidents", "mark", self.state, incident.id, "false")
        else:
            command("suppress", "add", self.state, "--incident", incident.id, "--reason", "ours")


FIRST_DAY = [
    *tunnel("scanner.example", "10.0.0.1"),
    *sweep(inside, 1200, host="10.0.0.2"),
    *backup(12, host="10.0.0.3"),
    *poller("198.51.100.4", host="10.0.0.4"),
]
CHANGED = [
    *tunnel("stolen.example", "10.0.0.1"),
    *sweep(outside, 1200, host="10.0.0.2"),
    *backup(12, "192.0.2.66", host="10.0.0.3"),
    *poller("198.19.7.7", host="10.0.0.4"),
]
