"""The state folder's database: incidents and their flows, suppressions, the outbox and the logs' positions.

One detector writes, while any number of other programs read incidents, give verdicts and add suppressions.
"""

import io
import json
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.core.databases import Database
from fedids.core.errors import FedidsError
from fedids.core.storage import check_format_version, write_file
from fedids.core.times import TO_THE_MINUTE, utc
from fedids.detection.health.monitor import Status
from fedids.detection.incidents.assets import Assets
from fedids.detection.incidents.case_links import CaseLinks
from fedids.detection.incidents.earlier_formats import with_ends
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset, Incident, plain
from fedids.detection.incidents.periods import IncidentWindow
from fedids.detection.incidents.search import Filter, keys_of
from fedids.detection.incidents.shared_alerts import pause_after, shared_alert
from fedids.detection.incidents.triage.inheritance import FalseVerdicts
from fedids.detection.incidents.triage.suppressions import FindingLimits, Suppression
from fedids.detection.limits import DAY
from fedids.detection.store.schema import FILE_NAME, VERSIONS, no_state_in
from fedids.flows import Flows, ReadCounts

FORMAT_VERSION = len(VERSIONS)
KEEP_DAYS = 180
_SMALLEST_DATABASE = 512
_FIRST_WITH_SEARCH, _FIRST_WITH_CASES = 2, 5

_INCIDENT = "body, sent, verdict, case_id, asset"
_ALL = Filter()


class Store:
    """One connection to the state database. Threads that share it share its transaction too."""

    def __init__(self, folder: Path | str, *, create: bool = False) -> None:
        self.folder = Path(folder)
        self._path = self.folder / FILE_NAME
        if create and not self._path.exists():
            _create(self._path)
        elif not self._path.is_file():
            raise no_state_in(folder)
        if self._path.stat().st_size < _SMALLEST_DATABASE:
            raise FedidsError(
                f"{self._path} has been emptied. Restore a copy, or run: fedids recover {folder}"
            )
        self._db = Database(self._path, self._advice)
        self.cases, self.assets = CaseLinks(self.run), Assets(self.run)
        self.false_verdicts = FalseVerdicts(self.run, self.record)
        if self._version() < FORMAT_VERSION:
            self._db.migrate(self._migrate)
        # A power cut may undo the last commits, but whole: the position goes back with the incidents.
        self.run("PRAGMA synchronous = NORMAL")
        self.run("PRAGMA foreign_keys = ON")

    def _version(self) -> int:
        version = int(self.run("PRAGMA user_version")[0][0])
        check_format_version(self._path, version, FORMAT_VERSION)
        return version

    def _migrate(self) -> None:
        self.run("PRAGMA journal_mode = WAL")
        with self.transaction():  # another program may have got here first
            version = self._version()
            for statement in "".join(VERSIONS[version:]).split(";"):
                self.run(statement)
            if version < _FIRST_WITH_SEARCH:
                for (body,) in self.run("SELECT body FROM incidents"):
                    self._index(Incident.from_json(body))
            if version < _FIRST_WITH_CASES:
                self.add_cases()
            self.run(f"PRAGMA user_version = {FORMAT_VERSION}")

    def add_cases(self) -> None:
        """Put the incidents of an earlier format into cases, and narrow their verdicts."""
        for (id,) in self.run("SELECT id FROM incidents WHERE case_id ISNULL ORDER BY last, id"):
            ((judged, *row),) = self.run(f"SELECT judged, {_INCIDENT} FROM incidents WHERE id = ?", id)
            incident = with_ends(_incident(*row))
            self.run(
                "UPDATE incidents SET body = ?, judged = ?, first = ?, case_id = ? WHERE id = ?",
                *(incident.to_json(), with_ends(Incident.from_json(judged)).to_json() if judged else None),
                *(incident.began.timestamp(), self.cases.case_for(incident), id),
            )
            self.cases.note_signs(incident)
        self.cases.join_outbreaks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._db.run(statement, *values)

    def run_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        """Run a statement once for each row of values."""
        self._db.run_many(statement, rows)

    def transaction(self) -> AbstractContextManager[None]:
        """Begin a transaction. If one is open already, the block becomes a part of it."""
        return self._db.transaction()

    def _advice(self, error: Exception) -> str:
        if type(error) is sqlite3.DatabaseError:  # SQLite's word for a corrupt file
            return f"It is damaged. Restore a copy, or run: fedids recover {self.folder}"
        return "Check its disk; nothing committed is lost."

    def incidents(self, which: Filter = _ALL, limit: int = 50, offset: int = 0) -> list[Incident]:
        """List incidents, the most severe first and then the latest. A negative `limit` lists all."""
        where, values = which.where()
        query = f"SELECT {_INCIDENT} FROM incidents WHERE {where} ORDER BY severity DESC, last DESC, id"
        return [_incident(*row) for row in self.run(f"{query} LIMIT ? OFFSET ?", *values, limit, offset)]

    def count(self, which: Filter = _ALL) -> int:
        return sum(self.counts("severity", which).values())

    def counts(self, by: Literal["severity", "family"], which: Filter = _ALL) -> dict[str, int]:
        where, values = which.where()
        column = "severity" if by == "severity" else "family"
        rows = self.run(f"SELECT {column}, count(*) FROM incidents WHERE {where} GROUP BY 1", *values)
        return {SEVERITIES[value] if by == "severity" else value: count for value, count in rows}

    def incident(self, id: str) -> Incident | None:
        rows = self.run(f"SELECT {_INCIDENT} FROM incidents WHERE id = ?", id)
        return _incident(*rows[0]) if rows else None

    def changed_since(self, cursor: int, limit: int = 1000) -> tuple[list[Incident], int]:
        """Return the incidents that opened or changed after `cursor`, which is 0 at first, and the next
        cursor.
        """
        query = f"SELECT change, {_INCIDENT} FROM incidents WHERE change > ? ORDER BY change LIMIT ?"
        rows = self.run(query, cursor, limit)
        return [_incident(*row[1:]) for row in rows], rows[-1][0] if rows else cursor

    @property
    def cursor(self) -> int:
        return int(self.run("SELECT coalesce(max(change), 0) FROM incidents")[0][0])

    def save(self, incident: Incident, window: IncidentWindow | None = None) -> None:
        """Add or update an incident. Its verdict and its case are left as they are."""
        is_new = not self.run("SELECT 1 FROM incidents WHERE id = ?", incident.id)
        self.run(
            """INSERT INTO incidents
            (id, change, saved, severity, last, family, host, span, body, home, weight, role, tenant,
            first, asset, importance, case_id)
            VALUES (?1, (SELECT coalesce(max(change), 0) + 1 FROM incidents),
            ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16) ON CONFLICT DO UPDATE
            SET change = excluded.change, saved = ?2, severity = ?3, last = ?4, span = coalesce(?7, span),
            host = ?6, body = ?8, weight = ?10, tenant = ?12, first = ?13, asset = ?14, importance = ?15""",
            *(incident.id, time.time(), SEVERITIES.index(incident.severity)),
            *(incident.last.timestamp(), incident.family, incident.host),
            *(
                json.dumps(vars(window)) if window else None,
                incident.to_json(),
                incident.home,
                incident.weight,
            ),
            *(incident.role, incident.tenant, incident.began.timestamp()),
            *self.assets.columns_for(incident.host, incident.tenant),
            self.cases.case_for(incident, window.key if window else None) if is_new else None,
        )
        self._index(incident)
        self.cases.note_signs(incident)

    def _index(self, incident: Incident) -> None:
        self.run_many(
            "INSERT OR IGNORE INTO ends VALUES (?, ?)", [(incident.id, key) for key in keys_of(incident)]
        )

    def windows(self) -> list[IncidentWindow]:
        rows = self.run(
            "SELECT span FROM incidents WHERE span NOTNULL ORDER BY change DESC LIMIT ?", BOUNDS.spans
        )
        return [IncidentWindow(**json.loads(window)) for (window,) in reversed(rows)]

    def set_verdict(
        self, id: str, verdict: Literal["true", "false"] | None, label: str | None = None
    ) -> None:
        """Store a verdict. `label` is the family that a true incident really was, if that is not its own."""
        if not (old := self.run("SELECT verdict FROM incidents WHERE id = ?", id)):
            raise FedidsError(f"{self.folder} has no incident {id}")
        if old[0][0] == "false" != verdict:
            self.false_verdicts.revoke(id)
        query = "UPDATE incidents SET verdict = ?1, judged = iif(?1 NOTNULL, body, NULL), label = ?2"
        self.run(f"{query} WHERE id = ?3", verdict, label, id)

    def record(self, author: str, event: str, subject: str, text: str = "") -> None:
        """Add a line to the history, which `Triage.history` reads."""
        self.run(
            "INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?)", time.time(), author, event, subject, text
        )

    def of_host(self, host: str, since: datetime, tenant: str | None = None) -> list[Incident]:
        """List the incidents in which the tenant's host does the harm, latest first."""
        query = f"""SELECT {_INCIDENT} FROM incidents WHERE host = ? AND tenant IS ? AND last >= ?
            AND role = 'source' ORDER BY last DESC, id LIMIT 200"""
        return [_incident(*row) for row in self.run(query, host, tenant, since.timestamp())]

    def add_flows(self, incidents: Iterable[str], table: pl.DataFrame, format: str) -> None:
        """Store each row of the table as a sample flow of the incident at the same place in `incidents`."""
        empty = table.clear().write_ipc(None).getvalue()
        self.run("INSERT OR IGNORE INTO layouts (format, empty) VALUES (?, ?)", format, empty)
        layout = self.run("SELECT id FROM layouts WHERE format = ? AND empty = ?", format, empty)[0][0]
        rows = table.select(pl.struct(pl.all().to_physical()).struct.json_encode()).to_series()
        self.run_many(
            f"INSERT INTO flows VALUES (?, {layout:d}, ?)", zip(incidents, rows.to_list(), strict=True)
        )

    def flows(self, id: str) -> list[Flows]:
        """Return an incident's sample flows, whole and with their host context, in one batch for
        each layout.
        """
        query = """SELECT format, empty, group_concat(row, char(10)) FROM flows
            JOIN layouts ON layout = layouts.id WHERE incident = ? GROUP BY layout"""
        found = []
        for format, empty, lines in self.run(query, id):
            layout = pl.read_ipc(empty)
            physical = layout.select(pl.all().to_physical()).schema
            table = pl.read_ndjson(io.StringIO(lines), schema=physical).cast(layout.schema)
            found.append(Flows(table, format, f"incident {id}", ReadCounts(table.height)))
        return found

    def suppress(self, rule: Suppression) -> int:
        if rule.expired:
            raise FedidsError(
                f"the suppression would have expired already, on {rule.expires:{TO_THE_MINUTE}}"
            )
        query = "INSERT INTO suppressions VALUES (NULL, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?) RETURNING id"
        finding = json.dumps(vars(rule.finding)) if rule.finding else None
        values = (rule.reason, rule.expires.timestamp(), *rule.match, rule.author, rule.tenant, finding)
        return int(self.run(query, *values)[0][0])

    def suppressions(self) -> list[Suppression]:
        rows = self.run(
            """SELECT reason, expires, host, peer, port, family, id, flows, author, tenant, finding
            FROM suppressions"""
        )
        return [_suppression(*row) for row in rows]

    def count_suppressed(self, taken: Mapping[int, int]) -> None:
        for id, flows in taken.items():
            self.run("UPDATE suppressions SET flows = flows + ? WHERE id = ?", flows, id)

    def post(self, alert: Incident) -> None:
        """Queue an alert. If one for the incident is still waiting, the two become one."""
        if not self.run(
            "REPLACE INTO outbox (id, body) SELECT id, body FROM incidents WHERE id = ? RETURNING 1", alert.id
        ):
            self.run("REPLACE INTO outbox (id, body) VALUES (?, ?)", alert.id, alert.to_json())

    def waiting(self, limit: int) -> dict[int, Incident]:
        """Return the oldest unsent alerts by their numbers in the outbox, each as its incident now is."""
        query = """SELECT ticket, outbreaks.id, coalesce(incidents.body, outbox.body),
            coalesce(incidents.sent, outbreaks.sent, 0), verdict, case_id, asset
            FROM outbox LEFT JOIN incidents USING (id) LEFT JOIN outbreaks USING (id)
            WHERE not_before <= ? ORDER BY ticket LIMIT ?"""
        alerts = {}
        for ticket, outbreak, *row in self.run(query, time.time(), limit):
            alert = _incident(*row)
            alerts[ticket] = shared_alert(self.run, outbreak, alert) if outbreak else alert
        return alerts

    def delivered(self, alerts: Mapping[int, Incident]) -> None:
        listed, ids = "IN (SELECT value FROM json_each(?))", [alert.id for alert in alerts.values()]
        with self.transaction():
            self.run(f"DELETE FROM outbox WHERE ticket {listed}", json.dumps(list(alerts)))
            self.run(f"UPDATE incidents SET sent = sent + 1 WHERE id {listed}", json.dumps(ids))
            for alert in alerts.values():
                if alert.host_count:
                    due = time.time() + pause_after(alert.revision)
                    self.run(
                        "UPDATE outbreaks SET sent = sent + 1, quiet_until = ? WHERE id = ?", due, alert.id
                    )
                    # More hosts may have joined while this revision was on its way.
                    self.run("UPDATE outbox SET not_before = ? WHERE id = ?", due, alert.id)

    def postpone(self, tickets: Sequence[int], seconds: float) -> None:
        for ticket in tickets:
            self.run("UPDATE outbox SET not_before = ? WHERE ticket = ?", time.time() + seconds, ticket)

    def retry_now(self) -> None:
        """Make postponed alerts due now, since a new run may have another receiver or format."""
        with self.transaction():
            self.run("UPDATE outbox SET not_before = 0")
            self.run("UPDATE outbreaks SET quiet_until = 0 WHERE id IN (SELECT id FROM outbox)")

    def note(self, name: str) -> Any:
        """Return the JSON value that is stored under this name, or None."""
        rows = self.run("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: object) -> None:
        self.run("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value, default=plain))

    def status(self) -> Status:
        status = Status(**(self.note("status") or {}))
        if status.updated:
            status.updated = datetime.fromisoformat(str(status.updated))
        # A shared alert that only pauses between two revisions is not a sign of trouble.
        query = (
            "SELECT count(*) FROM outbox LEFT JOIN outbreaks USING (id) WHERE coalesce(quiet_until, 0) <= ?"
        )
        status.waiting = self.run(query, time.time())[0][0]
        status.problems.pop("delivery", None)
        if status.waiting and (failure := self.note("delivery")):
            status.problems["delivery"] = failure
        return status

    def prune(self) -> None:
        """Forget old incidents, except those that have a verdict or a history, or are still to be sent."""
        before = time.time() - KEEP_DAYS * DAY
        self.run(
            """DELETE FROM incidents WHERE change < ?2 AND saved < ?1
            AND verdict ISNULL AND id NOT IN (SELECT id FROM outbox UNION SELECT subject FROM history
            UNION SELECT incident FROM outbox JOIN outbreak_members ON outbreak = id)""",
            *(before, self.cursor),
        )
        self.run(
            """DELETE FROM outbreaks
            WHERE NOT EXISTS (SELECT 1 FROM outbreak_members WHERE outbreak = outbreaks.id)"""
        )
        self.run("DELETE FROM merged_cases WHERE case_id NOT IN (SELECT case_id FROM incidents)")
        self.run("DELETE FROM marks WHERE saved < ?", before)


def _create(path: Path) -> None:
    """Create a database file that is never empty, even after a crash. So an empty one is known as damaged."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for leftover in ("-wal", "-shm"):
        Path(f"{path}{leftover}").unlink(missing_ok=True)
    with closing(sqlite3.connect(":memory:")) as blank:
        blank.executescript("PRAGMA page_size = 16384; PRAGMA user_version = 0")
        write_file(path, blank.serialize(), private=True)


def _incident(body: str, sent: int, verdict: str | None, case: str | None, asset: str | None) -> Incident:
    described = Asset(*json.loads(asset)) if asset else None
    return Incident.from_json(body, revision=sent + 1, verdict=verdict, case=case, asset=described)


def _suppression(reason: str, expires: float, *rest: Any) -> Suppression:
    fields: list[Any] = [*rest[:-1], FindingLimits(**json.loads(rest[-1])) if rest[-1] else None]
    return Suppression(reason, utc(expires), *fields)


def counts_by_severity(store: Store, groups: str) -> dict[str, int]:
    """Count groups of incidents by their highest severity, the most severe first.

    `groups` is the part of an SQL query that follows FROM, and ends in a GROUP BY.
    """
    found = dict(
        store.run(f"SELECT worst, count(*) FROM (SELECT max(severity) AS worst FROM {groups}) GROUP BY 1")
    )
    return {name: found.get(level, 0) for level, name in reversed([*enumerate(SEVERITIES)])}
