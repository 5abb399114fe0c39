"""The state folder's database of actions. Nothing is ever deleted from its history."""

import json
import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

from fedids.core.databases import Database
from fedids.core.storage import check_format_version
from fedids.outputs.response.actions import POLICY, Action, ActionEvent, State

FORMAT_VERSION = 1
FILE_NAME = "response.sqlite"

_SCHEMA = f"""
CREATE TABLE actions (
    id TEXT UNIQUE, kind TEXT, address TEXT, state TEXT, expires REAL, incident TEXT, reason TEXT,
    cautions TEXT);
CREATE INDEX by_state ON actions (state, expires);
CREATE INDEX by_address ON actions (address);
CREATE INDEX by_incident ON actions (incident);
CREATE TABLE events (action TEXT, time REAL, event TEXT, author TEXT, reason TEXT);
CREATE INDEX by_action ON events (action);
CREATE INDEX by_author ON events (author, time);
CREATE TABLE grounds (incident TEXT, action TEXT, PRIMARY KEY (incident, action));
CREATE INDEX grounds_of ON grounds (action);
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {FORMAT_VERSION}
"""
_ADVICE = "If it is damaged, restore a copy, or move it away to start anew."
_STATES: tuple[State, ...] = get_args(State)


class ActionStore:
    """One connection, for one thread. Without a folder it is kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._path = (folder or Path()) / FILE_NAME
        if folder and not self._path.exists():
            self._path.touch(mode=0o600)
            if os.geteuid() == 0:  # as for nftables; the detector's user must not be locked out
                os.chown(self._path, folder.stat().st_uid, folder.stat().st_gid, follow_symlinks=False)
        self._db = Database(folder and self._path, lambda _: _ADVICE)
        self._run = self._db.run
        if not self._version():
            self._run("PRAGMA journal_mode = WAL")
            with self.transaction():
                for statement in [] if self._version() else _SCHEMA.split(";"):
                    self._run(statement)

    def close(self) -> None:
        self._db.close()

    def transaction(self) -> AbstractContextManager[None]:
        return self._db.transaction()

    def action(self, id: str) -> Action | None:
        return next(iter(self._select("id = ?", id)), None)

    def actions(
        self,
        state: State | None = None,
        address: str | None = None,
        incident: str | None = None,
        limit: int = -1,
        offset: int = 0,
    ) -> list[Action]:
        """Active ones, then proposed, then ended, and among those the latest first."""
        tests = {
            "state = ?": state,
            "address = ?": address,
            "id IN (SELECT action FROM grounds WHERE incident = ?)": incident,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        order = "ORDER BY state = 'ended', state = 'proposed', rowid DESC LIMIT ? OFFSET ?"
        return self._select(f"{' AND '.join(given) or 1} {order}", *given.values(), limit, offset)

    def counts(self) -> dict[State, int]:
        return dict.fromkeys(_STATES, 0) | dict(self._run("SELECT state, count(*) FROM actions GROUP BY 1"))

    def overdue(self, now: datetime) -> list[Action]:
        return self._select("state IN ('active', 'proposed') AND expires <= ?", now.timestamp())

    def resting_on(self, incidents: Collection[str]) -> list[Action]:
        test = "state != 'ended' AND incident IN (SELECT value FROM json_each(?))"
        return self._select(test, json.dumps(list(incidents)))

    def save(self, action: Action, event: ActionEvent | None = None) -> None:
        self._run(
            """INSERT INTO actions VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE
            SET state = ?4, expires = ?5, incident = ?6, reason = ?7, cautions = ?8""",
            *(action.id, action.kind, action.address, action.state, action.expires.timestamp()),
            *(action.incident, action.reason, json.dumps(action.cautions)),
        )
        if event:
            values = (action.id, event.time.timestamp(), event.event, event.author, event.reason)
            self._run("INSERT INTO events VALUES (?, ?, ?, ?, ?)", *values)

    def add_ground(self, action: str, incident: str) -> None:
        """Record that the incident calls for the action too."""
        self._run("INSERT OR IGNORE INTO grounds VALUES (?, ?)", incident, action)

    def grounds(self, action: str) -> list[str]:
        return [
            incident for (incident,) in self._run("SELECT incident FROM grounds WHERE action = ?", action)
        ]

    def approved_by_policy(self, since: datetime) -> int:
        query = "SELECT count(*) FROM events WHERE author = ? AND time > ?"
        return int(self._run(query, POLICY, since.timestamp())[0][0])

    def note(self, name: str) -> Any:
        rows = self._run("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: object) -> None:
        if value != self.note(name):
            self._run("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def _select(self, where: str, *values: object) -> list[Action]:
        found = []
        for id, kind, address, state, expires, incident, reason, cautions in self._run(
            f"SELECT * FROM actions WHERE {where}", *values
        ):
            events = self._run(
                "SELECT time, event, author, reason FROM events WHERE action = ? ORDER BY rowid", id
            )
            history = tuple(ActionEvent(_time(time), *rest) for time, *rest in events)
            cautions = tuple(json.loads(cautions))
            found.append(
                Action(id, kind, address, state, _time(expires), incident, reason, cautions, history)
            )
        return found

    def _version(self) -> int:
        version = int(self._run("PRAGMA user_version")[0][0])
        check_format_version(self._path, version, FORMAT_VERSION)
        return version


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
