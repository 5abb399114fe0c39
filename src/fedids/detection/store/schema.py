"""The state database's file, and the SQL statements that lead to each format version from the one before."""

from pathlib import Path

from fedids.core.errors import FedidsError

FILE_NAME = "state.sqlite"
# In a site's folder, the detector's state is in this one.
STATE_FOLDER = "state"

VERSIONS = (
    """
CREATE TABLE incidents (
    id TEXT PRIMARY KEY, change INTEGER, saved REAL, severity INTEGER, last REAL, family TEXT, host TEXT,
    verdict TEXT, sent INTEGER DEFAULT 0, span TEXT, body TEXT);
CREATE INDEX listing ON incidents (severity DESC, last DESC, family, host, verdict);
CREATE INDEX changes ON incidents (change, saved);
CREATE TABLE layouts (id INTEGER PRIMARY KEY, format TEXT, empty BLOB, UNIQUE (format, empty));
CREATE TABLE flows (
    incident TEXT REFERENCES incidents ON DELETE CASCADE, layout INTEGER, row TEXT);
CREATE INDEX flows_of ON flows (incident);
CREATE TABLE outbox (
    ticket INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, body TEXT, not_before REAL DEFAULT 0);
CREATE TABLE suppressions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, reason TEXT, expires REAL, host TEXT, peer TEXT, port INTEGER,
    family TEXT, flows INTEGER DEFAULT 0);
CREATE TABLE context (number INTEGER PRIMARY KEY, rows INTEGER, content BLOB);
CREATE TABLE marks (
    log INTEGER, mark INTEGER, saved REAL, is_end INTEGER, PRIMARY KEY (log, mark)) WITHOUT ROWID;
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT);
""",
    """
ALTER TABLE incidents ADD COLUMN judged TEXT;
ALTER TABLE incidents ADD COLUMN home INTEGER;
ALTER TABLE incidents ADD COLUMN weight REAL DEFAULT 0;
ALTER TABLE incidents ADD COLUMN role TEXT;
ALTER TABLE incidents ADD COLUMN label TEXT;
ALTER TABLE incidents ADD COLUMN assignee TEXT;
UPDATE incidents SET role = json_extract(body, '$.role'), judged = iif(verdict NOTNULL, body, NULL);
DROP INDEX listing;
CREATE INDEX listing ON incidents (
    severity DESC, last DESC, id, family, host, verdict, role, label, assignee);
CREATE INDEX of_host ON incidents (host, last, verdict, home, severity, weight, role);
CREATE TABLE ends (incident TEXT REFERENCES incidents ON DELETE CASCADE, key TEXT, UNIQUE (incident, key));
CREATE INDEX by_end ON ends (key, incident);
CREATE TABLE history (id INTEGER PRIMARY KEY, time REAL, author TEXT, event TEXT, subject TEXT, text TEXT);
CREATE INDEX history_of ON history (subject);
ALTER TABLE suppressions ADD COLUMN author TEXT;
CREATE TABLE journal (name TEXT, number INTEGER, content BLOB, PRIMARY KEY (name, number));
""",
    """
CREATE TABLE outbreaks (
    id TEXT PRIMARY KEY, key TEXT, start REAL, own_alerts INTEGER DEFAULT 0, sent INTEGER DEFAULT 0,
    quiet_until REAL DEFAULT 0);
CREATE INDEX by_key ON outbreaks (key, start);
CREATE TABLE outbreak_members (
    incident TEXT PRIMARY KEY REFERENCES incidents ON DELETE CASCADE,
    outbreak TEXT REFERENCES outbreaks, host TEXT, shared INTEGER);
CREATE INDEX members_by_host ON outbreak_members (outbreak, shared, host);
CREATE TABLE summaries (name TEXT, number INTEGER, content BLOB, PRIMARY KEY (name, number));
CREATE TABLE segments (
    key INTEGER PRIMARY KEY, incident TEXT REFERENCES incidents ON DELETE CASCADE, flow TEXT);
CREATE INDEX segments_of ON segments (incident);
""",
    """
ALTER TABLE incidents ADD COLUMN tenant TEXT;
DROP INDEX of_host;
CREATE INDEX of_host ON incidents (host, tenant, last, verdict, home, severity, weight, role);
ALTER TABLE suppressions ADD COLUMN tenant TEXT;
""",
    """
ALTER TABLE incidents ADD COLUMN first REAL;
ALTER TABLE incidents ADD COLUMN case_id TEXT;
ALTER TABLE incidents ADD COLUMN asset TEXT;
ALTER TABLE incidents ADD COLUMN importance INTEGER DEFAULT 1;
DROP INDEX of_host;
CREATE INDEX of_host ON incidents (
    host, tenant, last, verdict, home, severity, weight, role, importance, case_id, first, family);
CREATE INDEX of_case ON incidents (case_id, verdict, severity, last, host, home, weight, importance, first);
CREATE INDEX judged_of_host ON incidents (host, tenant, last) WHERE judged NOTNULL;
CREATE INDEX judged ON incidents (verdict, id) WHERE verdict NOTNULL;
CREATE INDEX by_asset ON incidents (asset, id) WHERE asset NOTNULL;
CREATE INDEX heirs ON history (text, subject) WHERE event = 'inherited';
CREATE TABLE merged_cases (id TEXT PRIMARY KEY, case_id TEXT);
CREATE INDEX merged_into ON merged_cases (case_id);
CREATE TABLE signs (sign TEXT, incident TEXT REFERENCES incidents ON DELETE CASCADE, UNIQUE (sign, incident));
CREATE INDEX signs_of ON signs (incident);
CREATE TABLE assets (
    low TEXT, high TEXT, size REAL, text TEXT, tenant TEXT, name TEXT, owner TEXT, importance TEXT);
CREATE INDEX assets_from ON assets (low);
ALTER TABLE suppressions ADD COLUMN finding TEXT;
CREATE TABLE conversations (run INTEGER, low INTEGER, high INTEGER, hosts BLOB, texts BLOB, content BLOB);
CREATE INDEX of_run ON conversations (run, low, high);
""",
)


def no_state_in(folder: Path | str) -> FedidsError:
    return FedidsError(f"{folder} holds no detector state. Run: fedids detect ... --state {folder}")


def damaged_traffic_in(folder: Path) -> FedidsError:
    advice = f"Restore a copy, or run: fedids recover {folder}"
    return FedidsError(f"{folder} has a damaged summary of its traffic. {advice}")
