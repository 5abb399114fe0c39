"""Prometheus metrics, read from the state folder at each scrape."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

from fedids.core.errors import FedidsError
from fedids.detection.store import Store

_COUNTERS = {
    "rows_read": "Records read from the logs",
    "rows_rejected": "Records that were no usable flow",
    "rows_scored": "Flows scored",
    "flows_suppressed": "Flagged flows that a suppression matched",
    "incidents": "Incidents opened",
}
_PROBLEMS = ("silent", "drift", "one-way", "model", "delivery")


class _Collector:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        with Store(self._folder) as store:
            status = store.status()
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"fedids_{name}", meaning, getattr(status, name))
        yield GaugeMetricFamily(
            "fedids_lag_seconds", "Time since detection was last at the log's end", status.lag
        )
        yield GaugeMetricFamily("fedids_outbox_alerts", "Alerts waiting to be delivered", status.waiting)
        yield GaugeMetricFamily(
            "fedids_drift",
            "Distance of the last day's traffic from the calibration, 0 to 1, or NaN while it is unknown",
            float("nan") if status.drift is None else status.drift,
        )
        problems = GaugeMetricFamily("fedids_problem", "1 while a health problem lasts", labels=["kind"])
        for kind in _PROBLEMS:
            problems.add_metric([kind], kind in status.problems)
        yield problems
        yield InfoMetricFamily("fedids_model", "The model in use", {"sha256": status.model})


@contextmanager
def serving_metrics(address: str, folder: Path) -> Iterator[None]:
    """`address` is PORT, which listens on loopback, or HOST:PORT."""
    registry = CollectorRegistry()
    registry.register(_Collector(folder))
    try:
        url = urlsplit(f"//{address}" if ":" in address else f"//:{address}")
        if url.port is None:
            raise ValueError("it has no port")
        host = url.hostname or "127.0.0.1"
        server, _ = start_http_server(url.port, host, registry)
    except (OSError, ValueError) as error:
        raise FedidsError(
            f"cannot serve metrics on '{address}' ({error}). Give a free PORT or HOST:PORT."
        ) from error
    logging.getLogger("fedids").info("metrics are on %s port %d", host, server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
