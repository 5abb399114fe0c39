"""One writer at a time, which SQLite before 3.51.3 needs, and reading where nothing can be written."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import cache
from subprocess import PIPE

import pytest

from fedids.core import databases
from fedids.core.databases import write_lock
from fedids.core.errors import FedidsError
from fedids.detection.store.database import Store
from fedids.outputs.response.store import ActionStore
from tests.read_only import on_read_only


def is_locked(path):
    try:
        with write_lock(path, timeout=0):
            return False
    except TimeoutError:
        return True


@pytest.fixture(params=["state", "response"])
def database(request, tmp_path):
    """Give a function that opens the database, and its lock file."""

    def opened():
        return Store(tmp_path, create=True) if request.param == "state" else closing(ActionStore(tmp_path))

    with opened():
        return opened, tmp_path / f"{request.param}.lock"


def test_the_lock_is_held_for_every_write_and_for_closing_but_not_for_reading(database, monkeypatch):
    (opened, lock), seen = database, []

    class Watched(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.set_trace_callback(lambda statement: seen.append((statement.split()[0], is_locked(lock))))

        def close(self):
            seen.append(("close", is_locked(lock)))
            super().close()

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *given, **more: connect(*given, **more, factory=Watched))
    with opened() as store:
        store.set_note("alone", 1)
        with store.transaction():
            store.set_note("together", 2)
        assert store.note("alone") == 1
        assert seen[-1] == ("SELECT", False)
    writes = {(word, locked) for word, locked in seen if word not in ("SELECT", "PRAGMA")}
    assert writes == {(word, True) for word in ("REPLACE", "BEGIN", "COMMIT", "close")}
    assert not is_locked(lock)


def test_a_failed_transaction_gives_the_lock_back(database):
    opened, lock = database
    with opened() as store:
        with pytest.raises(TypeError), store.transaction():
            store.set_note("unwritable", {(): 1})
        assert not is_locked(lock)


def test_a_reader_never_waits_for_a_writer_and_a_second_writer_gives_up_in_words(database, monkeypatch):
    opened, _ = database
    monkeypatch.setattr(databases, "_TIMEOUT", 0.01)
    with opened() as writer, writer.transaction(), opened() as other:
        assert other.note("anything") is None
        with pytest.raises(FedidsError, match="database is locked"):
            other.set_note("anything", 1)


def test_a_reader_makes_no_lock_file(database):
    opened, lock = database
    lock.unlink()
    with opened() as store:
        store.note("anything")
    assert not lock.exists()


def test_the_two_databases_of_one_folder_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(databases, "_TIMEOUT", 0.01)
    with (
        Store(tmp_path, create=True) as state,
        state.transaction(),
        closing(ActionStore(tmp_path)) as actions,
    ):
        actions.set_note("anything", 1)


@pytest.fixture
def reader(tmp_path):
    """Give a function that runs SQL on `tmp_path/a.sqlite` in one connection that cannot write there."""
    program = """
import sys
from pathlib import Path
from fedids.core.databases import Database
from fedids.core.errors import FedidsError
db = Database(Path(sys.argv[1]), lambda _: "")
for line in sys.stdin:
    try:
        if line.startswith("migrate"):
            db.migrate(lambda: db.run(line.removeprefix("migrate")))
        print(db.run("SELECT * FROM t" if line.startswith("migrate") else line), flush=True)
    except FedidsError as error:
        print(error, flush=True)
"""
    with ExitStack() as stack:

        @cache
        def process():
            command = on_read_only(tmp_path, sys.executable, "-c", program, tmp_path / "a.sqlite")
            return stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))

        def ask(statement):
            print(statement, file=process().stdin, flush=True)
            return process().stdout.readline().strip()

        yield ask


def written(path):
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n); INSERT INTO t VALUES (1)")
    return closing(db)


@pytest.mark.parametrize("left", [(), ("-wal",), ("-wal", "-shm")])
def test_a_read_only_database_gives_every_commit_and_refuses_a_change(reader, tmp_path, left):
    with written(tmp_path / "live") as db:
        if not left:
            db.execute("PRAGMA wal_checkpoint")
        for ending in ("", *left):
            shutil.copy(tmp_path / f"live{ending}", tmp_path / f"a.sqlite{ending}")
    assert reader("SELECT * FROM t") == "[(1,)]"
    assert reader("DELETE FROM t").startswith(f"{tmp_path} is read-only, so nothing was changed.")
    assert reader("migrate ALTER TABLE t ADD COLUMN m DEFAULT 2") == "[(1, 2)]"
    assert reader("DELETE FROM t").startswith(f"{tmp_path} is read-only, so nothing was changed.")


def test_a_read_only_view_follows_a_writer_that_starts_later(reader, tmp_path):
    with written(tmp_path / "a.sqlite"):
        pass
    assert reader("SELECT sum(n) FROM t") == "[(1,)]"
    with closing(sqlite3.connect(tmp_path / "a.sqlite", isolation_level=None)) as db:
        for total in (2, 3):
            db.execute("INSERT INTO t VALUES (1)")
            assert reader("SELECT sum(n) FROM t") == f"[({total},)]"
