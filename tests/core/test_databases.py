"""Before 3.51.3, SQLite can corrupt a log that two connections write and checkpoint at once."""

import sqlite3
from contextlib import closing

import pytest

from fedids.core import databases
from fedids.core.databases import write_lock
from fedids.core.errors import FedidsError
from fedids.detection.store import Store
from fedids.outputs.response.store import ActionStore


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
