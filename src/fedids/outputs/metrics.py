"""Serves Prometheus metrics, which are read from the state folder at each scrape."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

from fedids.detection.health.exporters import EXPORTER_PROBLEMS
from fedids.detection.health.monitor import EXPORTER_COUNTS
from fedids.detection.store.database import Store
from fedids.outputs.http_server import listen

_COUNTERS = {
    "rows_read": "Records read from the logs",
    "rows_rejected": "Records that were not a usable flow",
    "rows_scored": "Flows scored",
    "flows_suppressed": "Flagged flows that a suppression matched",
    "summaries_dropped": "Summaries of traffic that were dropped to stay within the memory limit",
    "incidents": "Incidents opened",
    "datagrams_unlisted": "Datagrams that were dropped because their sender is not a listed exporter",
}
_EXPORTER_GAUGES = {
    "last_heard": "The Unix time of an exporter's latest valid datagram, or 0",
    "clock_error": "How far an exporter's clock is ahead of this machine's",
}
_PROBLEMS = (
    "silent",
    "drift",
    "one-way",
    "model",
    "rejected",
    "lost",
    "memory",
    "clock",
    "plug-in",
    "delivery",
    *EXPORTER_PROBLEMS,
)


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
        yield GaugeMetricFamily(
            "fedids_summary_bytes", "Memory that the summaries take", status.summary_bytes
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
        yield from _of_exporters(status.exporters)
        yield InfoMetricFamily("fedids_model", "The model in use", {"sha256": status.model})


def _of_exporters(exporters: Mapping[str, Mapping[str, float]]) -> Iterator[Metric]:
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
        name: CounterMetricFamily(f"fedids_exporter_{name}", meaning, labels=["exporter"])
        for name, meaning in EXPORTER_COUNTS.items()
    }
    for name, meaning in _EXPORTER_GAUGES.items():
        families[name] = GaugeMetricFamily(f"fedids_exporter_{name}_seconds", meaning, labels=["exporter"])
    for name, family in families.items():
        for exporter, figures in exporters.items():
            family.add_metric([exporter], figures[name])
        yield family


def serving_metrics(address: str, folder: Path) -> AbstractContextManager[int]:
    registry = CollectorRegistry()
    registry.register(_Collector(folder))
    return listen(address, "metrics", make_wsgi_app(registry))
