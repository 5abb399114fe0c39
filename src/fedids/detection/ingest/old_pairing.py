"""Reading the checkpoints that states of format versions 1 and 2 have of logs whose records are now joined.

Those releases took checksums of connections, which they made by a simpler pairing of records. This module
repeats that pairing as far as the checksums depend on it. It runs only for a log that has such checkpoints,
and only as far as they reach.
"""

from collections import deque
from datetime import timedelta
from typing import Any

import polars as pl

from fedids.flows import RECORD
from fedids.flows.format import ACK, CORRECTED, ICMP, SYN, TCP

_RECORDS_APART, _SECONDS_APART, _OBSERVERS_APART = 50_000, 60, 600
_ENDS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol")
_CLOUDS = "scattered"

_Record = dict[str, Any]


class OldPairing:
    """Takes one file's records in order, and returns the rows that those releases made of them."""

    def __init__(self, records: pl.DataFrame) -> None:
        self._is_paired = "totals" not in records
        names = [name for name in (*RECORD, "uid") if name in records or (self._is_paired and name != "uid")]
        self._schema = {"row": pl.UInt64(), **{name: RECORD.get(name, pl.String()) for name in names}}
        self._waiting = deque[_Record]()
        self._open: dict[object, _Record] = {}
        self._observers: dict[object, tuple[str, float]] = {}

    @property
    def first_waiting(self) -> int | None:
        return self._waiting[0]["row"] if self._waiting else None

    def add(self, records: pl.DataFrame, more: bool) -> tuple[pl.DataFrame, pl.Series]:
        """Return the rows that are complete, and for each record the `row` of the one that it went into."""
        blank, ready = dict.fromkeys(RECORD), []
        owners = pl.Series(
            [self._place(blank | one) for one in records.iter_rows(named=True)], dtype=pl.UInt64
        )
        given_up = (records["row"][-1] - _RECORDS_APART if records.height else -1) if more else float("inf")
        while self._waiting and (self._waiting[0]["whole"] or self._waiting[0]["row"] <= given_up):
            ready.append(self._waiting.popleft())
            if self._open.get(ready[-1]["key"]) is ready[-1]:
                del self._open[ready[-1]["key"]]
        return pl.DataFrame(
            [[one[name] for name in self._schema] for one in ready], self._schema, orient="row"
        ), owners

    def _place(self, record: _Record) -> int:
        row: int = record["row"]
        # Elastic's records of FortiGate, whose start is corrected, were not known for running totals.
        is_corrected = record.get(f"{CORRECTED}start", record["start"]) != record["start"]
        if (record.get("ongoing") and not is_corrected) or self._is_repeat(record):
            return row
        if "phase" in record:
            record["whole"] = not self._is_paired or record["phase"] in ("E", "D")
            record["key"] = tuple(record[name] for name in _ENDS)
        else:
            record["whole"] = (record["dst_packets"] or record["dst_bytes"] or 0) > 0
            record["key"] = frozenset(_end(record, side) for side in ("src", "dst")), record["protocol"]
        earlier = self._open.pop(record["key"], None)
        if earlier and "phase" in record and record["phase"] in ("C", "E"):
            earlier["whole"] = record["whole"]
            earlier["start"] = min(filter(None, (earlier["start"], record["start"])), default=None)
        elif earlier and "phase" not in record and _is_reply(earlier, record):
            _merge(earlier, record)
        else:
            self._waiting.append(earlier := record)
        if not earlier["whole"]:
            self._open[record["key"]] = earlier
        return int(earlier["row"])

    def _is_repeat(self, record: _Record) -> bool:
        if not (_CLOUDS in record and record.get("observer") and record["start"]):
            return False
        key, time = tuple(record[name] for name in _ENDS), record["start"].timestamp() // 1
        observer, before = self._observers.pop(key, (record["observer"], time))
        observer = observer if abs(time - before) <= _OBSERVERS_APART else record["observer"]
        self._observers[key] = observer, time
        if len(self._observers) > 2 * _RECORDS_APART:
            self._observers = dict(list(self._observers.items())[_RECORDS_APART:])
        return bool(observer != record["observer"])


def _end(record: _Record, side: str) -> tuple[str, int]:
    return record[f"{side}_ip"], 0 if record["protocol"] in ICMP else record[f"{side}_port"] or 0


def _lag(first: _Record, second: _Record) -> float | None:
    return (
        (second["start"] - first["start"]) / timedelta(seconds=1)
        if first["start"] and second["start"]
        else None
    )


def _is_reply(first: _Record, second: _Record) -> bool:
    lag = _lag(first, second) or 0
    gap = max(lag - (first["duration"] or 0), -lag - (second["duration"] or 0))
    is_near = gap <= _SECONDS_APART and second["row"] - first["row"] <= _RECORDS_APART
    return is_near and not second["whole"] and _end(first, "src") != _end(second, "src")


def _merge(first: _Record, second: _Record) -> None:
    lag, flags = _lag(first, second) or 0, first["src_flags"]
    if first["client"] == "order":
        swap = [(one["src_flags"] or 0) & (SYN | ACK) for one in (first, second)] == [SYN | ACK, SYN]
    elif lag == 0 or (first["protocol"] == TCP and flags is not None and not flags & SYN):
        swap = (second["src_port"] or 0) > (first["src_port"] or 0)
    else:
        swap = lag < 0
    client, server = (second, first) if swap else (first, second)
    merged = {name: client[name] for name in ("src_ip", "src_port", "dst_port", "src_packets", "src_bytes")}
    merged |= {f"dst_{name}": server[f"src_{name}"] for name in ("ip", "packets", "bytes")}
    if first["duration"] is not None and second["duration"] is not None:
        merged["duration"] = (
            round((max(first["duration"], lag + second["duration"]) - min(lag, 0)) * 1e6) / 1e6
        )
    first.update(merged, whole=True, start=second["start"] if lag < 0 else first["start"])
