"""Stores the actions in a state folder's response.sqlite. Nothing is ever deleted from their history."""

import json
import os
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from fedids.core.authors import PROGRAM
from fedids.core.databases import Database, is_read_only
from fedids.core.storage import check_format_version
from fedids.core.times import utc
from fedids.outputs.response.actions import POLICY, Action, ActionEvent, Ground, Kind, State

FILE_NAME = "response.sqlite"

# These statements lead to each format version from the one before it. A listing's ground has an empty
# `incident`. The table `verdicts` holds the verdicts that the actions already reflect.
_VERSIONS = (
    """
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
""",
    """
ALTER TABLE grounds ADD COLUMN reason TEXT DEFAULT '';
ALTER TABLE grounds ADD COLUMN cautions TEXT DEFAULT '[]';
ALTER TABLE grounds ADD COLUMN lost TEXT;
ALTER TABLE grounds ADD COLUMN rank INTEGER DEFAULT 99;
INSERT INTO grounds SELECT coalesce(incident, ''), id, reason, cautions, NULL, 98 FROM actions WHERE true
    ON CONFLICT DO UPDATE SET (reason, cautions, rank) = (excluded.reason, excluded.cautions, 98);
DROP INDEX grounds_of;
CREATE INDEX grounds_of ON grounds (action, lost NOTNULL, rank);
DROP INDEX by_incident;
CREATE TABLE verdicts (incident TEXT PRIMARY KEY, verdict TEXT) WITHOUT ROWID;
DELETE FROM notes WHERE name IN ('basis', 'aside');
""",
)
FORMAT_VERSION = len(_VERSIONS)
_SHOWN_GROUNDS = 20
_OPEN = "state != 'ended'"
# These are the events of each action that a person or the policy has decided on, except its proposal.
_DECISIONS = f"""events WHERE event != 'proposed'
    AND action IN (SELECT action FROM events WHERE author < '{PROGRAM}' OR author > '{PROGRAM}')"""
_ADVICE = "If it is damaged, restore a copy, or move it away to start again."
_STATES: tuple[State, ...] = get_args(State)


class ActionStore:
    """One connection to the database, for one thread. Without a folder, the database is kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._path = (folder or Path()) / FILE_NAME
        if folder and not self._path.exists() and not is_read_only(self._path):
            self._path.touch(mode=0o600)
            if os.geteuid() == 0:  # nftables needs root, which must not lock the detector's user out
                os.chown(self._path, folder.stat().st_uid, folder.stat().st_gid, follow_symlinks=False)
        self._db = Database(folder and self._path, lambda _: _ADVICE)
        self._run, self.read_only = self._db.run, self._db.read_only
        # Where an expiry cannot be stored, it is worked out as the action is read.
        self._state = f"iif(expires <= {time.time()}, 'ended', state)" if self.read_only else "state"
        if self._version() < FORMAT_VERSION:
            self._db.migrate(self._migrate)

    def _migrate(self) -> None:
        self._run("PRAGMA journal_mode = WAL")
        with self.transaction():  # another program may have got here first
            for statement in "".join(_VERSIONS[self._version() :]).split(";"):
                self._run(statement)
            self._run(f"PRAGMA user_version = {FORMAT_VERSION}")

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
        """List the active actions, then the proposed, then the ended, each with the latest first."""
        tests = {
            f"{self._state} = ?": state,
            "address = ?": address,
            "id IN (SELECT action FROM grounds WHERE incident = ?)": incident,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        order = f"ORDER BY {self._state} = 'ended', {self._state} = 'proposed', rowid DESC LIMIT ? OFFSET ?"
        return self._select(f"{' AND '.join(given) or 1} {order}", *given.values(), limit, offset)

    def counts(self) -> dict[State, int]:
        counts = self._run(f"SELECT {self._state}, count(*) FROM actions GROUP BY 1")
        return dict.fromkeys(_STATES, 0) | dict(counts)

    def overdue(self, now: datetime) -> list[Action]:
        return self._select("state IN ('active', 'proposed') AND expires <= ?", now.timestamp())

    def open_subjects(self) -> list[tuple[str, Kind, str]]:
        """List the id, the kind and the address of each action that is proposed or active."""
        return self._run(f"SELECT id, kind, address FROM actions WHERE {_OPEN}")

    def resting_on(self, incidents: Collection[str]) -> list[tuple[str, str, Kind, str]]:
        """List (incident, action id, kind, address) for each open action that one of these incidents
        supports.
        """
        query = f"""SELECT grounds.incident, id, kind, address FROM grounds CROSS JOIN actions ON id = action
            WHERE grounds.incident IN (SELECT value FROM json_each(?)) AND lost ISNULL AND {_OPEN}"""
        return self._run(query, json.dumps(list(incidents)))

    def listings(self) -> dict[str, tuple[str, str]]:
        """Map each address whose open action rests on its listing to that action's id and the reason."""
        query = f"""SELECT address, id, grounds.reason FROM grounds CROSS JOIN actions ON id = action
            WHERE grounds.incident = '' AND lost ISNULL AND {_OPEN}"""
        return {address: (id, reason) for address, id, reason in self._run(query)}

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

    def save_ground(self, action: str, ground: Ground, rank: int) -> None:
        """Add or renew a ground. The one with the lowest rank is the action's strongest."""
        self._run(
            """INSERT INTO grounds VALUES (?1, ?2, ?3, ?4, NULL, ?5) ON CONFLICT DO UPDATE
            SET reason = ?3, cautions = ?4, lost = NULL, rank = ?5""",
            *(ground.incident or "", action, ground.reason, json.dumps(ground.cautions), rank),
        )

    def lose_ground(self, action: str, incident: str | None, why: str) -> None:
        query = "UPDATE grounds SET lost = ? WHERE incident = ? AND action = ?"
        self._run(query, why, incident or "", action)

    def has_ground(self, action: str, incident: str) -> bool:
        return bool(self._run("SELECT 1 FROM grounds WHERE incident = ? AND action = ?", incident, action))

    def grounds(self, action: str, limit: int = -1) -> list[Ground]:
        """List an action's grounds, with the strongest first and the lost ones last."""
        query = """SELECT incident, reason, cautions, lost FROM grounds WHERE action = ?
            ORDER BY lost NOTNULL, rank, rowid LIMIT ?"""
        return [
            Ground(incident or None, reason, tuple(json.loads(cautions)), lost)
            for incident, reason, cautions, lost in self._run(query, action, limit)
        ]

    def verdicts(self, among: Collection[str] | None = None) -> dict[str, str]:
        query = "SELECT incident, verdict FROM verdicts"
        if among is None:
            return dict(self._run(query))
        test = "incident IN (SELECT value FROM json_each(?))"
        return dict(self._run(f"{query} WHERE {test}", json.dumps(list(among))))

    def set_verdicts(self, verdicts: Mapping[str, str | None]) -> None:
        self._db.run_many("DELETE FROM verdicts WHERE incident = ?", ((id,) for id in verdicts))
        self._db.run_many("INSERT INTO verdicts VALUES (?, ?)", (one for one in verdicts.items() if one[1]))

    def decisions(self, limit: int) -> list[tuple[Action, ActionEvent]]:
        """List what people and the policy have decided, and how those actions ended, the latest first."""
        query = f"SELECT action, time, event, author, reason FROM {_DECISIONS} ORDER BY time DESC, rowid DESC"
        return [
            (self._select("id = ?", id)[0], ActionEvent(utc(seconds), *rest))
            for id, seconds, *rest in self._run(f"{query} LIMIT ?", limit)
        ]

    def count_decisions(self) -> int:
        return int(self._run(f"SELECT count(*) FROM {_DECISIONS}")[0][0])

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
        for id, kind, address, stored_state, expires, incident, reason, cautions, state in self._run(
            f"SELECT *, {self._state} FROM actions WHERE {where}", *values
        ):
            events = self._run(
                "SELECT time, event, author, reason FROM events WHERE action = ? ORDER BY rowid", id
            )
            if state != stored_state:
                events.append((expires, "expired", PROGRAM, ""))
            history = tuple(ActionEvent(utc(seconds), *rest) for seconds, *rest in events)
            grounds = tuple(self.grounds(id, _SHOWN_GROUNDS))
            more = self._run("SELECT count(*) FROM grounds WHERE action = ?", id)[0][0] - len(grounds)
            stored = id, kind, address, state, utc(expires), incident, reason, tuple(json.loads(cautions))
            found.append(Action(*stored, history, grounds, more))
        return found

    def _version(self) -> int:
        version = int(self._run("PRAGMA user_version")[0][0])
        check_format_version(self._path, version, FORMAT_VERSION)
        return version
