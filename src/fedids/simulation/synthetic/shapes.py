"""Makes single synthetic connections as Zeek would log them. `actors` decides who makes them, and when."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Array = NDArray[Any]

_SEGMENT = 1448


@dataclass(frozen=True)
class ConnectionShape:
    """The typical payload bytes each way and seconds of a connection, which vary log-normally by `spread`."""

    port: int
    service: str | None
    sent: float
    received: float
    seconds: float
    spread: float = 0.8
    protocol: str = "tcp"
    endings: tuple[tuple[str, float], ...] = (("SF", 0.9), ("RSTO", 0.06), ("S1", 0.03), ("S0", 0.01))


_ANSWERED = (("SF", 0.98), ("S0", 0.02))

SHAPES = {
    "dns": ConnectionShape(53, "dns", 42, 120, 0.02, 0.4, "udp", _ANSWERED),
    "ntp": ConnectionShape(123, "ntp", 48, 48, 0.015, 0.0, "udp", _ANSWERED),
    "browsing": ConnectionShape(443, "ssl", 1800, 24_000, 4.0, 1.4),
    "page": ConnectionShape(80, "http", 480, 7000, 0.6, 1.1),
    "heartbeat": ConnectionShape(443, "ssl", 1100, 4300, 0.4, 0.25),
    "shell": ConnectionShape(22, "ssh", 9000, 40_000, 120.0, 1.3),
    "mail": ConnectionShape(25, "smtp", 14_000, 600, 1.5, 1.2),
    "files": ConnectionShape(445, "smb", 30_000, 200_000, 20.0, 1.8),
    "backup": ConnectionShape(873, None, 40_000_000, 90_000, 200.0),
    "poll": ConnectionShape(
        9100, "http", 210, 15_000, 0.05, 0.3, endings=(("SF", 0.85), ("REJ", 0.1), ("S0", 0.05))
    ),
    "unreachable": ConnectionShape(8443, None, 0, 0, 1.0, endings=(("S0", 0.6), ("REJ", 0.4))),
    "failed login": ConnectionShape(22, "ssh", 1500, 2300, 4.0, 0.25),
    "flood": ConnectionShape(80, None, 0, 0, 0.01, endings=(("S0", 0.75), ("REJ", 0.1), ("RSTO", 0.15))),
    "probe": ConnectionShape(0, None, 0, 0, 0.002, endings=(("S0", 0.45), ("REJ", 0.5), ("RSTO", 0.05))),
    "injection": ConnectionShape(80, "http", 1300, 700, 0.12, 0.6),
    "beacon": ConnectionShape(443, "ssl", 620, 1500, 0.25, 0.15),
}

# This has Zeek's history of a TCP connection for each ending, first without payload and then with.
_HISTORIES = {
    "SF": ("ShAFaf", "ShADadFf"),
    "RSTO": ("ShR", "ShADadR"),
    "S1": ("ShA", "ShADad"),
    "S0": ("S", "S"),
    "REJ": ("Sr", "Sr"),
}


def connections(
    random: np.random.Generator,
    shape_name: str,
    times: Array,
    sources: Array | str,
    destinations: Array | str,
    ports: Array | None = None,
) -> pl.DataFrame:
    """Return a conn.log row, without its uid and label, for each of the `times` in seconds."""
    shape, count = SHAPES[shape_name], len(times)
    states, shares = zip(*shape.endings, strict=True)
    ending = random.choice(len(states), count, p=shares)
    state = np.array(states)[ending]
    answered = (state != "S0") & (state != "REJ")
    size = random.normal(size=count)

    def vary(typical: float) -> Array:
        return np.asarray(typical * np.exp(shape.spread * (0.7 * size + 0.7 * random.normal(size=count))))

    received = (vary(shape.received) * answered).astype(np.int64)
    if shape.protocol == "udp":
        sent, header = vary(shape.sent).astype(np.int64), 28
        packets_out, packets_in = np.ones(count, np.int64), answered.astype(np.int64)
        history = np.where(answered, "Dd", "D")
    else:
        sent, header = (vary(shape.sent) * answered).astype(np.int64), 52
        control = random.integers(4, 8, count) if shape.sent else 2
        packets_out = np.where(answered, control + (sent + received // 2) // _SEGMENT, 1)
        packets_in = np.where(answered, control - 1 + (received + sent // 2) // _SEGMENT, state == "REJ")
        history = np.array([_HISTORIES[name][shape.sent > 0] for name in states])[ending]
    seconds = np.where(answered, vary(shape.seconds), 0.0005) * random.uniform(0.7, 1.4, count)

    one_packet = pl.col("conn_state") == "S0"
    return pl.DataFrame(
        {
            "ts": times.astype(np.float64),
            "id.orig_h": pl.Series(np.broadcast_to(sources, count), dtype=pl.String),
            "id.orig_p": random.integers(32_768, 61_000, count),
            "id.resp_h": pl.Series(np.broadcast_to(destinations, count), dtype=pl.String),
            "id.resp_p": np.full(count, shape.port) if ports is None else ports,
            "proto": pl.repeat(shape.protocol, count, eager=True),
            "service": pl.repeat(shape.service, count, dtype=pl.String, eager=True),
            "duration": seconds,
            "orig_bytes": sent,
            "resp_bytes": received,
            "conn_state": pl.Series(state, dtype=pl.String),
            "missed_bytes": np.zeros(count, np.int64),
            "history": pl.Series(history, dtype=pl.String),
            "orig_pkts": packets_out,
            "orig_ip_bytes": sent + header * packets_out,
            "resp_pkts": packets_in,
            "resp_ip_bytes": received + header * packets_in,
        }
    ).with_columns(
        pl.when(pl.col("orig_bytes") > 0).then("service"),
        pl.when(~one_packet).then(pl.col("duration", "orig_bytes", "resp_bytes")),
    )
