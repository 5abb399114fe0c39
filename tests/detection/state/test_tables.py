"""The engine's tables and windows against plain dictionaries and sets."""

import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from fedids.detection.ingest.events import EVENT
from fedids.detection.state.marks import MARK
from fedids.detection.state.tables import storage
from fedids.detection.state.tables.hash_table import entry, find, mix, record
from fedids.detection.state.tables.memory import Memory
from fedids.detection.state.tables.windows import BUCKETS, MEMBER, SUMMARY, Windows, add_distinct, total
from fedids.detection.store.database import Store
from fedids.detection.thresholds import Thresholds
from tests.detection.support import DAY, HOUR

pytestmark = pytest.mark.slow

ROW = record(("sum", "i8"))


@numba.njit
def add_to(table, key, batch, amount, expires):
    row = entry(table, key, batch[0], batch[0].end)
    row.sum += amount
    row.expires = expires


@numba.njit
def sum_at(table, key, now):
    return find(table, key, now).sum


@numba.njit
def count(windows, key, value, batch, seconds):
    add_distinct(windows, key, value, batch[0], seconds)
    return total(windows, key, batch[0], seconds)


@numba.njit
def mixed(first, second):
    return mix(first, second)


def event(start, end=None, owner=1):
    batch = np.zeros(1, EVENT)
    batch["start"], batch["end"], batch["owner"], batch["timeline"] = start, end or start, owner, 1
    return batch


def expired_at(now):
    return lambda rows: rows["expires"] < now


def test_keys_are_stored_and_so_never_change():
    assert [mixed(1, 2), mixed(-1, 2**62), mixed(0, 7)] == [
        9198726495371663288,
        6611579407731975892,
        6018027439040311425,
    ]


@pytest.mark.parametrize("seed", range(4))
def test_a_window_counts_the_distinct_values_of_its_buckets(seed):
    dice, memory, now = random.Random(seed), Memory(10**9), float(DAY)
    tables, seen = (memory.add("summaries", SUMMARY), memory.add("members", MEMBER)), defaultdict(dict)
    for _ in range(6000):
        now += dice.choices([dice.uniform(0, 9), dice.uniform(0, 2 * HOUR)], [500, 1])[0]
        # Flows arrive by their end, so some began before others that have been counted.
        start = now - dice.choices([0, dice.uniform(0, 1.5 * HOUR)], [5, 1])[0]
        key, value = dice.randrange(1, 6), int(dice.paretovariate(0.3)) % 10**9
        for table in tables:
            table.grow_if_full()
        if dice.random() < 0.01:
            for table in tables:
                table.drop(table.rows["expires"] < now)
        windows = Windows(
            *(table.table for table in tables),
            np.zeros(1, MARK),
            np.zeros(1, np.int64),
            Thresholds().as_record(),
        )
        found = count(windows, key, value, event(start, now), float(HOUR))
        seen[key][value] = max(seen[key].get(value, 0), start * BUCKETS // HOUR)
        expected = sum(bucket > now * BUCKETS // HOUR - BUCKETS for bucket in seen[key].values())
        # Only a flow's start moves the window, so after a long flow it may still hold older values.
        assert found == expected if start == now else found >= expected


@pytest.mark.parametrize("seed", range(4))
def test_a_table_is_a_dictionary_as_it_grows_expires_is_evicted_and_is_saved(seed, tmp_path):
    def opened():
        memory = Memory(limit)
        table = memory.add("rows", ROW)
        storage.load(memory, store)
        return memory, table

    def live(rows):
        return {key: row for key, row in rows.items() if row[1] >= now}

    def held():
        return dict(zip(table.rows["key"].tolist(), table.rows[["sum", "expires"]].tolist(), strict=True))

    dice, now, plain, saved, lost = random.Random(seed), 1.0, {}, {}, 0
    limit = [10**9, 100_000][seed % 2]
    keys = [0, -1, 2**63 - 1, -(2**63), *(n << 40 for n in range(1, 3000)), *range(1, 9000)]
    with Store(tmp_path, create=True) as store, ThreadPoolExecutor(1) as threads:
        memory, table = opened()
        for step in range(60):
            for _ in range(dice.randrange(1000)):
                now, key, amount = now + 1, dice.choice(keys[: dice.choice([9, None])]), dice.randrange(1, 99)
                before = plain[key][0] if key in plain and plain[key][1] >= now else 0
                assert sum_at(table.table, key, now) == before
                plain[key] = before + amount, now + dice.uniform(0, 20_000)
                table.grow_if_full()
                add_to(table.table, key, event(now, owner=1 + key % 7), amount, plain[key][1])
            dropped, plain = memory.evict(expired_at(now)), live(plain)
            assert len(held()) == len(table.rows)
            assert live(held()).items() <= plain.items()
            assert (len(plain) - len(live(held())), memory.bytes <= limit) == (dropped, True)
            plain, lost = live(held()), lost + dropped
            if dice.random() < 0.7:
                with store.transaction(), storage.saving(memory, store, threads):
                    saved = dict(plain)
            if step % 5 == 4:
                (memory, table), plain = opened(), live(saved)
                assert live(held()) == plain
    assert bool(lost) == (limit < 10**9)


@pytest.mark.parametrize("seed", range(4))
def test_eviction_takes_from_the_largest_owners_what_would_expire_first(seed):
    dice, memory = random.Random(seed), Memory(200_000)
    table, owned = memory.add("rows", ROW), defaultdict(list)
    sizes = {**{owner: dice.randrange(1, 30) for owner in range(1, 40)}, 40: 9000, 41: 3000, 0: 5000}
    owners = [owner for owner, size in sizes.items() for _ in range(size)]
    dice.shuffle(owners)
    for key, owner in enumerate(owners):
        table.grow_if_full()
        owned[owner].append(dice.uniform(9, 999))
        add_to(table.table, key, event(1.0, owner=owner), 1, owned[owner][-1])
    dropped = memory.evict(expired_at(1.0))
    kept = Counter(table.rows["owner"].tolist())
    assert (dropped, memory.limit / 2 < memory.bytes <= memory.limit) == (len(owners) - kept.total(), True)
    assert all(kept[owner] == size for owner, size in sizes.items() if size < 30)
    assert max(kept[owner] for owner in (0, 40, 41)) - min(kept[owner] for owner in (0, 40, 41)) <= 1
    for owner, times in owned.items():
        assert sorted(table.rows["expires"][table.rows["owner"] == owner]) == sorted(times)[-kept[owner] :]
