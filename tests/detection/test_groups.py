import zlib
from bisect import bisect_left

import numpy as np
import polars as pl
import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.groups import ODD, Groups, among, may_reach
from fedids.detection.ingest.memo import Memo

# Spreading turns these into 0, 1, 2 and 3, which differ only in the bits that a row's number takes.
CLASHING = np.arange(4, dtype=np.uint64) * np.uint64(pow(int(ODD), -1, 1 << 64))


@pytest.mark.parametrize("rows", [0, 1, 7, 300])
@pytest.mark.parametrize("pool", [np.arange(20, dtype=np.uint64), CLASHING])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_groups_agree_with_plain_lists(rows, pool, kind):
    random = np.random.default_rng(rows)
    keys, values = random.choice(pool, rows), random.integers(9, size=rows).astype(kind)
    order, groups = Groups.by(keys)
    found = [order[start:end].tolist() for start, end in zip(groups.starts, groups.ends, strict=True)]
    assert sorted(found) == sorted(np.flatnonzero(keys == key).tolist() for key in set(keys))
    ordered = [sorted(values[own]) for own in found]
    assert groups.sorted(values[order]).tolist() == [value for own in ordered for value in own]
    assert groups.middle(values[order]).tolist() == [own[len(own) // 2] for own in ordered]
    assert groups.count(values[order] > 4).tolist() == [sum(values[own] > 4) for own in found]
    wanted = random.integers(11, size=len(groups))
    places = groups.search(groups.sorted(values[order]), wanted) - groups.starts
    assert places.tolist() == list(map(bisect_left, ordered, wanted))
    assert among(keys, pool[:2]).tolist() == [key in pool[:2] for key in keys]
    assert may_reach(keys, 9, values)[[values[keys == key].sum() >= 9 for key in keys]].all()


def test_a_crowded_memo_gives_each_text_its_own_values(monkeypatch):
    def values(text):
        return [zlib.crc32(repr(text).encode()), len(text or "")]

    def work_out(texts):
        asked.append(len(texts))
        return pl.DataFrame(list(map(values, texts)), orient="row")

    monkeypatch.setattr(BOUNDS, "addresses", 16)
    memo, asked, random = Memo(work_out, 2), [], np.random.default_rng(0)
    for _ in range(20):
        texts = [None, "", *(f"10.0.0.{n}" for n in random.integers(40, size=100))]
        assert memo(pl.Series(texts)).T.tolist() == list(map(values, texts))
    memo(pl.Series(["once"] * 9))
    memo(pl.Series(["once"]))
    assert asked[20:] == [1]
