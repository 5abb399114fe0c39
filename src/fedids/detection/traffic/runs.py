"""Writing runs of rows to the store, merging them so that they stay few, and dropping old or excess rows.

Pages are written ahead of the detector's commit, which so stays short. They count only once that commit has
stored a manifest that names their run.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedids.core.arrays import gather
from fedids.core.bounds import BOUNDS
from fedids.detection.store.database import Store
from fedids.detection.traffic import rows as fields
from fedids.detection.traffic.pages import NOTE, RECENT, Manifest, Run, packed, pages_in, places_of
from fedids.detection.traffic.queries import explaining_damage, stored_manifest
from fedids.detection.traffic.rows import BUCKETS, PARTS_A_DAY, ROW, distinct, merged, starts_in

_MOST_RUNS = 8
# The recent rows are divided among the buckets once they are this many.
_MOST_RECENT = 40_000
# A bucket that has outgrown its room is cut to this share of it.
_AFTER_EVICTION = 0.85
# Merging stops for the time being once it has read this many times the rows that were added.
_MERGED_A_ROW = 8


class Runs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.manifest = stored_manifest(store.run) or Manifest()
        self._saved: object = None
        self._replaced: list[int] = []
        ids = [run.id for run in self.manifest.runs]
        # A detector that was killed has left the pages that it wrote ahead.
        store.run(
            "DELETE FROM conversations WHERE run NOT IN (SELECT value FROM json_each(?))", json.dumps(ids)
        )
        self._last_id = max(ids, default=0)
        self.save()  # the manifest of a recovered state names runs that are gone

    def add(self, rows: np.ndarray, texts: Mapping[int, str]) -> None:
        most = min(_MOST_RECENT, BOUNDS.remembered_conversations // BUCKETS)
        if len(rows) >= most:
            self._divide(rows, texts)
        else:
            self._write([(RECENT, _in_order(rows))], texts)
            if sum(run.rows for run in self._of(RECENT)) >= most:
                self.divide_recent()
        self._compact(_MERGED_A_ROW * len(rows))

    def divide_recent(self) -> None:
        """Move the recent rows into their buckets, so that each has all the rows of its conversations."""
        if recent := self._of(RECENT):
            self._divide(*self._take(recent))

    def read(self, bucket: int) -> tuple[np.ndarray, dict[int, str]]:
        """Return a bucket's rows, which are not merged yet, and their texts."""
        return self._read(self._of(bucket))

    def save(self) -> None:
        """Make what has been written count, in the caller's transaction."""
        self._store.run_many("DELETE FROM conversations WHERE run = ?", [(id,) for id in self._replaced])
        self._replaced.clear()
        if (note := json.dumps(self.manifest.to_note())) != self._saved:
            self._store.run("REPLACE INTO notes VALUES (?, ?)", NOTE, note)
            self._saved = note

    def _of(self, bucket: int) -> list[Run]:
        return [run for run in self.manifest.runs if run.bucket == bucket]

    def _read(self, runs: Sequence[Run]) -> tuple[np.ndarray, dict[int, str]]:
        rows, count, texts = np.zeros(sum(run.rows for run in runs), ROW), 0, dict[int, str]()
        with explaining_damage(self._store.folder):
            for _, page in (one for run in runs for one in pages_in(self._store.run, run)):
                own = page.rows()
                own = gather(own, self.manifest.are_kept(own["timeline"], own["part"]))
                rows[count : count + len(own)], count = own, count + len(own)
                texts |= page.texts()
        return rows[:count], texts

    def _take(self, runs: Sequence[Run]) -> tuple[np.ndarray, dict[int, str]]:
        """Remove the runs from the manifest, and return their merged rows and their texts."""
        rows, texts = self._read(runs)
        self._replaced += [run.id for run in runs]
        self.manifest.runs = [run for run in self.manifest.runs if run not in runs]
        return merged(rows, by_part=True), texts

    def _divide(self, rows: np.ndarray, texts: Mapping[int, str]) -> None:
        buckets = rows["conversation"] % BUCKETS
        order = np.argsort(buckets << np.uint64(58) | places_of(rows["peer_top"], rows["peer"]))
        parts = np.split(order, np.searchsorted(buckets[order], np.arange(1, BUCKETS, dtype=np.uint64)))
        self._write(((bucket, gather(rows, places)) for bucket, places in enumerate(parts)), texts)

    def _write(self, parts: Iterable[tuple[int, np.ndarray]], texts: Mapping[int, str]) -> None:
        """Store each bucket's rows, which are in order, as a run."""
        pages = []
        for bucket, rows in parts:
            if len(rows):
                self._last_id += 1
                pages += [(self._last_id, *page) for page in packed(rows, texts)]
                timelines, days = rows["timeline"].copy(), rows["part"] // PARTS_A_DAY
                first_days = [
                    [one, int(days[timelines == one].min())] for one in distinct(timelines).tolist()
                ]
                self.manifest.runs.append(Run(self._last_id, bucket, len(rows), first_days))
        with self._store.transaction():
            self._store.run_many("INSERT INTO conversations VALUES (?, ?, ?, ?, ?, ?)", pages)

    def _compact(self, allowance: int) -> None:
        """Merge the runs of the buckets that need it most, as far as the allowance of rows goes."""
        room, sizes, own = BOUNDS.remembered_conversations // BUCKETS, Counter[int](), dict[int, list[Run]]()
        for run in self.manifest.runs:
            sizes[run.bucket] += run.rows
            own.setdefault(run.bucket, []).append(run)
        for bucket in sorted(own, key=lambda one: (one != RECENT, sizes[one] <= room, -len(own[one]))):
            runs, is_full = own[bucket], bucket != RECENT and sizes[bucket] > room
            if not (is_full or any(map(self.manifest.is_stale, runs))):
                runs = _due(runs)
            if runs and allowance > 0:
                allowance -= 0 if bucket == RECENT else sum(run.rows for run in runs)
                rows, texts = self._take(runs)
                if is_full and len(rows) > _AFTER_EVICTION * room:
                    rows = self._evict(rows, int(_AFTER_EVICTION * room))
                self._write([(bucket, _in_order(rows))], texts)

    def _evict(self, rows: np.ndarray, room: int) -> np.ndarray:
        order = np.argsort(_turns(rows), kind="stable")
        for day, count in Counter((rows["part"][order[room:]] // PARTS_A_DAY).tolist()).items():
            self.manifest.dropped[day] = self.manifest.dropped.get(day, 0) + count
        return gather(rows, order[:room])


def _in_order(rows: np.ndarray) -> np.ndarray:
    return gather(rows, np.argsort(places_of(rows["peer_top"], rows["peer"])))


def _due(runs: list[Run]) -> list[Run]:
    """Return the runs to merge, if there are too many.

    A large old one waits until later ones are as large.
    """
    if len(runs) <= _MOST_RUNS:
        return []
    outgrown = (at for at, run in enumerate(runs) if run.rows <= sum(later.rows for later in runs[at + 1 :]))
    return runs[next(outgrown, -2) :]


def _turns(rows: np.ndarray) -> np.ndarray:
    """Return the round in which each row gets room, if every share takes its latest row in each round.

    A host has a share for each kind of row, so that its own sweep or tunnel erases none of its other traffic.
    Hosts that have completed no handshake may be forged, and so take their turns within common shares.
    """
    facts, count = rows["facts"], rows["count"]
    traits = (facts & fields.LOOKUP > 0, facts & fields.FROM_HOME > 0, rows["failed"] == count, count > 1)
    kinds = sum(trait.astype(np.int64) << bit for bit, trait in enumerate(traits))
    turns = _places_within(rows["owner"].astype(np.int64) << len(traits) | kinds, -rows["last"])
    doubtful = ~np.isin(rows["owner"], rows["owner"][facts & fields.COMPLETED > 0])
    turns[doubtful] = _places_within(np.asarray(kinds)[doubtful], turns[doubtful])
    return turns


def _places_within(groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return each row's place in its group, in the order of the ranks."""
    order, places = np.lexsort((ranks, groups)), np.empty(len(groups), np.int64)
    starts = starts_in(groups[order])
    places[order] = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return places
