"""The detector's status and its health problems, each of which gives one alert when it begins."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypedDict

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection import wording
from fedids.detection.incidents.families import HEALTH, KINDS
from fedids.detection.incidents.incident import Incident, id_from
from fedids.detection.incidents.periods import PERIODS_A_DAY, PERIODS_AN_HOUR
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.sampling import Sampler, detached
from fedids.flows import ReadCounts
from fedids.models.scoring import Scored

# A problem is raised at the first figure and cleared at the second, so that it cannot flap.
_DRIFT = (0.5, 0.35)
_LEAST_FLOWS = 200
# An alert needs this share and this number of a log's records to be rejected. The third number of sound
# records ends it.
_REJECTED_SHARE, _LEAST_REJECTED, _LEAST_SOUND = 0.1, 5, 100
_LOSS_SECONDS, _LOSSES_NAMED = 3600.0, 3
_LEAST_DRIFT_PERIODS = 6 * PERIODS_AN_HOUR
_REALERT = timedelta(days=1)

EXPORTER_COUNTS = {
    "records": "Records that arrived from an exporter",
    "lost": "Records that never arrived, going by the sequence numbers",
    "dropped": "Records that arrived and were not examined, for lack of capacity or of a collector",
    "malformed": "Datagrams that were skipped",
    "without_template": "Datagrams with records whose template had not come",
}


class InputStatus(TypedDict):
    """The condition of a followed log or port. Its times are Unix times, and None until it gives a flow."""

    latest_flow: float | None
    """The time that the log gives for the latest flow that was read."""
    read_at: float | None
    awaited: bool
    """Whether the input should give flows, and has given none since the detector started."""
    fault: str | None
    """What keeps the input from being read, such as "does not exist"."""


@dataclass
class Status:
    """A detector's stored status. Its counts are totals over the life of the state folder.

    `lag` is the seconds that the input waited to be scored.
    """

    updated: datetime | None = None
    model: str = ""
    calibrated: bool = False
    rows_read: int = 0
    rows_rejected: int = 0
    rows_scored: int = 0
    rows_repeated: int = 0
    """The number of flows that a second sensor reported as well."""
    flows_suppressed: int = 0
    summaries_dropped: int = 0
    """The number of summaries that were still of use, but were dropped to stay within the memory limit."""
    last_dropped: float = 0.0
    summary_bytes: int = 0
    incidents: int = 0
    lag: float = 0.0
    drift: float | None = None
    drifts: dict[str, float] = field(default_factory=dict)
    waiting: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    alerted: dict[str, float] = field(default_factory=dict)
    """When each kind of problem last gave an alert, in Unix time."""
    exporters: dict[str, dict[str, float]] = field(default_factory=dict)
    """By address, each router's `EXPORTER_COUNTS`, when it was `last_heard`, and its `clock_error`."""
    datagrams_unlisted: int = 0
    """The number of datagrams that were dropped because their sender is no listed exporter."""
    inputs: dict[str, InputStatus] = field(default_factory=dict)
    """The inputs that the last detector followed, by name. This is empty if it read complete logs."""

    @property
    def unreadable(self) -> list[str]:
        """A sentence for each input that cannot be read."""
        return [
            f"The log {name} {one['fault']}, so nothing in it is examined. Check its path and its sensor."
            for name, one in self.inputs.items()
            if one["fault"]
        ]


class Health:
    """Keeps `status.problems` and their alerts, and a sample of the last day's traffic to measure
    drift on.
    """

    def __init__(self, status: Status) -> None:
        self.status = status
        self.alerts: list[Incident] = []
        self._recent = Sampler(PERIODS_A_DAY)
        self._pending: list[pl.DataFrame] = []
        self._last: Scored | None = None
        self._counts_by_source: dict[str, ReadCounts] = {}
        self._rejecting: set[str] = set()
        self._lost_until = 0.0
        self._subjects: dict[str, set[str]] = {}

    def observe(self, scored: Scored) -> None:
        every = 1 + scored.table.height // BOUNDS.observed
        rows = scored.table.gather_every(every).with_columns(attack=scored.attack[::every])
        self._pending.append(detached(rows))
        self._last = scored
        if sum(map(len, self._pending)) >= 10 * BOUNDS.observed or len(self._pending) >= 64:
            self._sample()

    def _sample(self) -> pl.DataFrame:
        if self._pending:
            self._recent.add(pl.concat(self._pending, how="diagonal_relaxed"))
            self._pending = []
        return self._recent.table

    def check(self, normal: Baseline | None) -> None:
        """Update the drift, and clear the notice of an old loss."""
        if time.monotonic() >= self._lost_until:
            self.clear("lost")
        if self._last is None:
            return
        sample = self._sample()
        unflagged = sample.remove("attack")
        compared = unflagged if unflagged.height * 10 >= sample.height else sample
        if normal is None or compared.height < _LEAST_FLOWS:
            return
        self.status.drifts = drifts = normal.drifts(self._last.view.features, compared)
        worst = sorted(drifts, key=drifts.__getitem__)[-3:]
        self.status.drift = drift = sum(drifts[name] for name in worst) / 3
        if self._recent.periods >= _LEAST_DRIFT_PERIODS:
            message = (
                f"Traffic has drifted from its calibration by {drift:.2f} of 1, most in "
                f"{', '.join(worst[::-1])}. If the network has changed, calibrate again."
            )
            self._report_or_clear("drift", drift, _DRIFT, message)

    def report_one_way(self, one_way: Collection[str]) -> None:
        if one_way:
            self.report(
                "one-way",
                f"The sensor {' and '.join(sorted(one_way)[:3])} seems to see one direction only: its "
                "long TCP flows have no packets the other way. Findings that depend on replies are held "
                "back, and so are the model's. Check the mirror port or tap.",
            )
        else:
            self.clear("one-way")

    def count_dropped(self, summaries: int, limit: int) -> None:
        """Report dropped summaries. The problem lasts a day, which is how long most behaviours count."""
        if summaries:
            self.status.summaries_dropped += summaries
            self.status.last_dropped = time.time()
            self.report(
                "memory",
                f"The detector's data has reached its limit of {wording.size(limit)}, so the hosts with "
                "the most history have lost some, and a slow attack on them may be found late or missed. "
                "Raise --memory.",
            )
        elif time.time() - self.status.last_dropped > _REALERT.total_seconds():
            self.clear("memory")

    def report_wrong_clocks(self, wrong: Collection[str]) -> None:
        if wrong:
            self.report(
                "clock",
                f"The times of {' and '.join(sorted(wrong)[:3])} are more than a day ahead of this "
                "machine's or of another sensor's. Check the sensors' clocks.",
            )
        else:
            self.clear("clock")

    def count_records(self, log: str, counts: ReadCounts) -> None:
        """Add a log's counts of records. Once there are enough, report or clear a high share of rejects."""
        counts += self._counts_by_source.pop(log, ReadCounts())
        share = counts.rejected / max(1, counts.rows + counts.rejected)
        if counts.rejected >= _LEAST_REJECTED and share >= _REJECTED_SHARE:
            self._rejecting.add(log)
            self.report(
                "rejected",
                f"{share:.0%} of the latest records in {log} were rejected ({counts.describe_rejected()}), "
                "so attacks may be missed. See: fedids inspect",
            )
        elif counts.rows >= _LEAST_SOUND:
            self._rejecting.discard(log)
            if not self._rejecting:
                self.clear("rejected")
        else:
            self._counts_by_source[log] = counts

    def report_losses(self, causes: Sequence[str]) -> None:
        """Report flows that could not be read. The problem lasts for an hour."""
        more = [f"So it is with {len(causes) - _LOSSES_NAMED:,} more."] if causes[_LOSSES_NAMED:] else []
        self.report("lost", " ".join(["Flows may have been missed.", *causes[:_LOSSES_NAMED], *more]))
        self._lost_until = time.monotonic() + _LOSS_SECONDS

    def _report_or_clear(self, kind: str, value: float, limits: tuple[float, float], message: str) -> None:
        if value >= limits[0]:
            self.report(kind, message)
        elif value < limits[1]:
            self.clear(kind)

    def clear(self, kind: str) -> None:
        self.status.problems.pop(kind, None)
        self._subjects.pop(kind, None)

    def report(self, kind: str, message: str, subjects: Collection[str] = ("",)) -> None:
        """Note a problem. It gives an alert when it begins, and at most one a day if it comes and goes.

        That holds for each of its `subjects`, so a second router that falls silent gives a second alert.
        """
        now, alerted = datetime.now(UTC), self.status.alerted
        current = self._subjects.get(kind, subjects) if kind in self.status.problems else ()
        self.status.problems[kind], self._subjects[kind] = message, set(subjects)
        for key in [key for key, at in alerted.items() if now.timestamp() - at >= _REALERT.total_seconds()]:
            del alerted[key]
        if (
            new := {f"{kind} {subject}".strip() for subject in subjects if subject not in current}
            - alerted.keys()
        ):
            alerted.update(dict.fromkeys(new, now.timestamp()))
            name = id_from(f"{kind} {now}")
            severity, model = KINDS[HEALTH].severity, self.status.model
            self.alerts.append(
                Incident(name, HEALTH, None, "source", severity, 0, now, now, 1.0, model, notes=(message,))
            )
