"""Decides who talks to whom at a synthetic site, and when: everyday work, and five attacks.

Each attack has an everyday look-alike (health checks beside the scan, heartbeats beside the beacon, mistyped
passwords beside the brute force), so that no single column gives it away.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from fedids.core.times import HOUR
from fedids.simulation.synthetic.shapes import Array, connections

# Sizes change how long a log is, never how busy, so that host context means the same in every log.
FLOWS_AN_HOUR = 4000

_SERVICES = np.array([f"192.0.2.{host}" for host in range(1, 201)])
_VISITORS = np.array([f"198.51.100.{host}" for host in range(1, 251)])
_SCANNED_PORTS = np.array([21, 22, 23, 25, 80, 110, 135, 139, 443, 445, 1433, 3306, 3389, 5900, 8080, 8443])


@dataclass(frozen=True)
class Scene:
    """A stretch of time at the site whose addresses begin with `prefix`."""

    random: np.random.Generator
    prefix: str
    seconds: float

    def hosts(self, subnet: int, first: int, count: int) -> Array:
        return np.array([f"{self.prefix}.{subnet}.{host}" for host in range(first, first + count)])

    def server(self, role: str) -> str:
        return f"{self.prefix}.0.{('dns', 'web', 'shell', 'mail', 'files', 'monitor').index(role) + 10}"

    def workstations(self, count: int) -> Array:
        return self.popular(self.hosts(1, 20, 60), count)

    def popular(self, choices: Array, count: int) -> Array:
        """Draw from the choices, so that the first ones come up most."""
        return np.asarray(choices[(len(choices) * self.random.random(count) ** 2).astype(int)])

    def moments(self, an_hour: float) -> Array:
        return self.random.uniform(0, self.seconds, self.random.poisson(an_hour * self.seconds / HOUR))

    def bursts(self, an_hour: float, size: float, seconds: float) -> tuple[Array, Array]:
        """Return the times of flows that come in bursts, and the burst of each."""
        starts = self.moments(an_hour / size)
        burst = np.repeat(np.arange(len(starts)), self.random.geometric(1 / size, len(starts)))
        return starts[burst] + self.random.exponential(seconds, len(burst)), burst

    def ticks(self, hosts: Array, period: float, jitter: float) -> tuple[Array, Array]:
        """Return regular times for each host, and the host of each time."""
        beats = np.arange(0, self.seconds, period) + self.random.uniform(0, period, (len(hosts), 1))
        times = beats + self.random.normal(0, jitter * period, beats.shape)
        return times.ravel(), np.repeat(hosts, beats.shape[1])

    def episode(self, count: int, gap: float) -> Array:
        """Return the times of one run of flows, about `gap` seconds apart."""
        offsets = self.random.gamma(4, gap / 4, count).cumsum()
        return np.asarray(self.random.uniform(0, max(self.seconds - offsets[-1], 0)) + offsets)


def everyday(scene: Scene) -> pl.DataFrame:
    random, parts = scene.random, []
    for shape, an_hour, size, clients, servers in (
        ("browsing", 1350, 5, scene.hosts(1, 20, 60), _SERVICES),
        ("dns", 800, 3, scene.hosts(1, 20, 60), np.array([scene.server("dns")])),
        ("page", 150, 3, scene.hosts(1, 20, 60), _SERVICES),
        ("page", 350, 4, _VISITORS, np.array([scene.server("web")])),
        ("browsing", 250, 4, _VISITORS, np.array([scene.server("web")])),
        ("files", 180, 2, scene.hosts(1, 20, 60), np.array([scene.server("files")])),
        ("mail", 90, 1.2, _VISITORS, np.array([scene.server("mail")])),
        ("shell", 50, 1.2, _VISITORS[:12], np.array([scene.server("shell")])),
        ("failed login", 20, 1.5, _VISITORS[:12], np.array([scene.server("shell")])),
        ("unreachable", 70, 2, scene.hosts(1, 20, 60), _SERVICES[-12:]),
        ("backup", 6, 1, np.array([scene.server("files")]), scene.hosts(2, 10, 2)),
    ):
        times, burst = scene.bursts(an_hour, size, 3.0)
        sources, destinations = (scene.popular(side, len(times))[burst] for side in (clients, servers))
        parts.append(connections(random, shape, times, sources, destinations))
    parts.append(connections(random, "ntp", *scene.ticks(scene.hosts(1, 20, 40), 1024, 0.001), _SERVICES[-3]))
    parts.append(
        connections(random, "heartbeat", *scene.ticks(scene.hosts(1, 30, 20), 300, 0.02), _SERVICES[-4])
    )
    times, polled = scene.ticks(scene.hosts(0, 10, 10), 120, 0.002)
    parts.append(connections(random, "poll", times, scene.server("monitor"), polled))
    return pl.concat(parts).filter(pl.col("ts").is_between(0, scene.seconds))


def _flood(scene: Scene, attacker: str, count: int) -> pl.DataFrame:
    times = scene.episode(count, scene.random.uniform(0.02, 0.08))
    ports = np.full(count, scene.random.choice([80, 443]))
    return connections(scene.random, "flood", times, attacker, scene.server("web"), ports)


def _scan(scene: Scene, attacker: str, count: int) -> pl.DataFrame:
    times = scene.episode(count, scene.random.uniform(0.1, 0.6))
    targets, ports = (scene.random.choice(side, count) for side in (scene.hosts(0, 1, 120), _SCANNED_PORTS))
    return connections(scene.random, "probe", times, attacker, targets, ports)


def _brute_force(scene: Scene, attacker: str, count: int) -> pl.DataFrame:
    times = scene.episode(count, scene.random.uniform(1, 3))
    return connections(scene.random, "failed login", times, attacker, scene.server("shell"))


def _web_attack(scene: Scene, attacker: str, count: int) -> pl.DataFrame:
    times = scene.episode(count, scene.random.uniform(0.4, 1.5))
    return connections(scene.random, "injection", times, attacker, scene.server("web"))


def _beacon(scene: Scene, attacker: str, count: int) -> pl.DataFrame:
    period = scene.random.uniform(15, 25)
    # A short log fits the flows in by having more hosts infected.
    beats = min(count, max(int(scene.seconds / period), 4))
    host, beat = np.divmod(np.arange(count), beats)
    starts = scene.random.uniform(0, max(scene.seconds - beats * period, 0), host[-1] + 1)
    times = starts[host] + period * beat + scene.random.uniform(0, 1, count)
    return connections(scene.random, "beacon", times, scene.workstations(len(starts))[host], attacker)


@dataclass(frozen=True)
class Attack:
    label: str
    # This takes the outside address (the source of every attack but the beacon) and a number of flows.
    run: Callable[[Scene, str, int], pl.DataFrame]


ATTACKS = {
    "dos": Attack("SYN-Flood", _flood),
    "scan": Attack("PortScan", _scan),
    "brute-force": Attack("SSH-BruteForce", _brute_force),
    "web-attack": Attack("SQL-Injection", _web_attack),
    "botnet": Attack("C&C-Beacon", _beacon),
}
