import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from fedids.core.bounds import BOUNDS
from fedids.detection.store import context_journal
from fedids.detection.store.context_journal import ContextJournal
from fedids.detection.store.database import Store
from fedids.features.context import HostContext
from tests.features.test_context import traffic

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, create=True) as store:
        yield store


@pytest.mark.parametrize(("flows", "entries"), [(10_000, 100), (250, 100), (10_000, 3)])
def test_a_restart_after_any_commit_gives_the_same_values(store, monkeypatch, flows, entries):
    monkeypatch.setattr(BOUNDS, "context_slots", 64)
    monkeypatch.setattr(BOUNDS, "context_journal", flows)
    monkeypatch.setattr(context_journal, "_JOURNAL_ENTRIES", entries)
    table, parts = traffic(3000, hosts=20, seconds=600), []
    for committed in table.iter_slices(200):
        journal = ContextJournal(store)
        for batch in committed.iter_slices(70):
            parts.append(journal.context.extend(batch))
            journal.add(batch)
        journal.add(committed.drop("start"))
        journal.save()
        journal.save()
    assert pl.concat(parts).equals(HostContext().extend(table))
    numbers = [number for (number,) in store.run("SELECT number FROM context")]
    assert (0 in numbers) == (flows < 3000 or entries < 15)
    assert sum(number > 0 for number in numbers) < entries


def test_an_earlier_versions_snapshot_is_ignored_and_its_flows_are_replayed(store):
    table = traffic(300, hosts=4, seconds=100)
    old = {"source.keys": np.ones(3, np.uint64), "source.values": np.ones((2, 3), np.uint64)}
    store.run("INSERT INTO context VALUES (0, 0, ?)", safetensors.numpy.save(old))
    store.run("INSERT INTO context VALUES (1, 100, ?)", table[:100].write_ipc(None).getvalue())
    store.run("INSERT INTO context VALUES (2, 100, ?)", table[:100].drop("start").write_ipc(None).getvalue())
    journal = ContextJournal(store)
    journal.add(journal.context.extend(table[100:200]))
    journal.save()
    assert ContextJournal(store).context.extend(table[200:]).equals(HostContext().extend(table)[200:])
