"""Counting each router's records, and reporting the health problems of listening to routers."""

import logging
import time
from collections import Counter, defaultdict

from fedids.core.text import listed, printable
from fedids.detection.health.monitor import EXPORTER_COUNTS, Health
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.flows import ReadCounts
from fedids.listening.backlog import Counts, Report
from fedids.listening.ports import Exporters

EXPORTER_PROBLEMS = {
    "gaps": "Records from {} are lost on the way, going by their sequence numbers. Check the network between "
    "them and this machine, and net.core.rmem_max here.",
    "capacity": "Records from {} arrive faster than they can be examined, and some are dropped. Sample fewer "
    "packets, or share the routers among more detectors.",
    "templates": "Records from {} cannot be read, since their templates have not come. Have the templates "
    "sent every minute.",
    "router-clock": "The clock of {} is wrong, so its flows are dated by this machine's. Set it by NTP.",
    "unlisted": "Datagrams from senders that are not listed, such as {}, are dropped. If it is a router of "
    "yours, add it to the exporters.",
    "collector": "The collector has failed, and is started again: {}.",
}
_LOG = logging.getLogger("fedids")
# An alert needs at least this share and this number of an exporter's records to be lost.
_LOST_SHARE, _LEAST_LOST = 0.01, 100
# Templates come on a timer, so after a start some records lack them for a while.
_TEMPLATE_WAIT = 2 * MINUTE
_WRONG_CLOCK = MINUTE
# An exporter that is not listed by its own address is forgotten after this long a silence.
_FORGOTTEN = 7 * DAY


class ExporterHealth:
    """Checks the exporters. `allowed` is None if the detector does not listen.

    A problem is cleared an hour after it last showed.
    """

    def __init__(self, health: Health, allowed: Exporters | None, silence: float) -> None:
        self._health, self._status = health, health.status
        self._named = allowed.addresses if allowed else []
        self._template_wait = min(_TEMPLATE_WAIT, silence)
        known = self._status.exporters
        self._status.exporters = {
            name: known.get(name) or _no_figures()
            for name in (*known, *self._named)
            if allowed and allowed.rate_of(name)
        }
        self.last_heard = {
            name: time.monotonic()
            for name, figures in self._status.exporters.items()
            if figures["last_heard"] or name in self._named
        }
        """By the monotonic clock, when each exporter that is expected to send records last did so."""
        self._recent: dict[str, Counter[str]] = defaultdict(Counter)
        self._lacking_since: dict[str, float] = {}
        # For each kind of problem, when each exporter last showed it.
        self._signs: dict[str, dict[str, float]] = {kind: {} for kind in EXPORTER_PROBLEMS}

    def count(self, port: str, report: Report) -> None:
        """Add a listener's report to the exporters' totals, and note the problems that it shows."""
        now = time.monotonic()
        for name, counts in report.exporters.items():
            figures = self._status.exporters.setdefault(name, _no_figures())
            new = _counted(counts)
            self._recent[name].update(new)
            for key, count in new.items():
                figures[key] += count
            if counts.datagrams:
                if not figures["last_heard"]:
                    _LOG.info("%s sends to %s", name, port)
                figures.update(last_heard=time.time(), clock_error=round(counts.clock_error))
                if counts.records or name not in self.last_heard:
                    self.last_heard[name] = now
            self._health.count_records(
                f"the datagrams of {name}", ReadCounts(counts.records, counts.malformed)
            )
            if counts.dropped and not report.failure:
                self._signs["capacity"][name] = now
        if report.unlisted:
            self._status.datagrams_unlisted += report.unlisted
            self._signs["unlisted"] = {report.last_unlisted: now}
        if report.failure:
            sign = f"on {port}, {printable(report.failure)}"
            if now - self._signs["collector"].get(sign, -HOUR) >= MINUTE:
                _LOG.warning("%s. It is started again.", sign)
            self._signs["collector"] = {sign: now}
            self._report_or_clear("collector")

    def check(self) -> None:
        now = time.monotonic()
        for name, recent in self._recent.items():
            if recent["lost"] >= max(_LEAST_LOST, _LOST_SHARE * (recent["records"] + recent["lost"])):
                self._signs["gaps"][name] = now
            if recent["without_template"]:
                since = self._lacking_since.setdefault(name, now)
                if now - since >= self._template_wait:
                    self._signs["templates"][name] = now
            elif recent["records"]:
                self._lacking_since.pop(name, None)
                self._signs["templates"].pop(name, None)
        self._recent.clear()
        exporters = self._status.exporters
        for name in [name for name in exporters if name not in self._named]:
            if 0 < exporters[name]["last_heard"] < time.time() - _FORGOTTEN:
                del exporters[name], self.last_heard[name]
        self._signs["router-clock"] = {
            name: now for name, figures in exporters.items() if abs(figures["clock_error"]) >= _WRONG_CLOCK
        }
        for kind in EXPORTER_PROBLEMS:
            self._report_or_clear(kind)

    def _report_or_clear(self, kind: str) -> None:
        names = sorted(name for name, last in self._signs[kind].items() if time.monotonic() - last < HOUR)
        if names:
            # Anybody can choose the address of an unlisted sender, so a new one gives no new alert.
            subjects = names if set(names) <= self._status.exporters.keys() else [""]
            self._health.report(kind, EXPORTER_PROBLEMS[kind].format(listed(names)), subjects)
        else:
            self._health.clear(kind)


def _no_figures() -> dict[str, float]:
    return dict.fromkeys((*EXPORTER_COUNTS, "last_heard", "clock_error"), 0)


def _counted(counts: Counts) -> dict[str, int]:
    figures = vars(counts) | {"lost": max(0, round(counts.lost)), "malformed": sum(counts.malformed.values())}
    return {name: figures[name] for name in EXPORTER_COUNTS}
