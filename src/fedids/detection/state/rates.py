"""Packets and bytes for each second, which are kept only for the targets that get many.

Routers export a flow's record up to minutes after its packets, and in no fixed order. So a record is spread
over the seconds that it covers, and rows are found by their own time.

Traffic is compared by its *load*. A load of 1 is one second of the weakest flood.
"""

import math

import numpy as np

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record, known
from fedids.detection.state.tables.hash_table import Table, entry, find, mix, period_of, record

SECONDS, _SOURCE_BITS = 64, 256
RATES = record(
    ("packets", "f4", SECONDS),
    ("bytes", "f4", SECONDS),
    ("samples", "f4", SECONDS),  # the packets that a sensor really saw
    ("explained", "f4", SECONDS),  # what the target's own traffic accounts for, in packets or bytes
    ("busiest", "f4", SECONDS),  # the packets of the prefix's busiest part
    ("source_bits", "u8", _SOURCE_BITS // 64),
    ("sources", "i4"),  # how many of those bits are set
)
# Many keys share a fixed number of counters, which tell the busy keys from the others.
COUNTER = record(("period", "i8"), ("tag", "i8"), ("load", "f4"))
_COUNTERS, _PERIOD, _PERIODS_LATE = 1 << 14, 4.0, 1000
_BUSY, _MAIN_SOURCE, _MOST_A_SAMPLE = 0.5, 0.2, 0.02
# Other rows are kept for `limits.ALLOWANCE` after they expire. There are too many of these for that, so their
# expiry is set earlier by as much.
_LASTS = 10 * limits.MINUTE


@inlined
def load_of(thresholds: Record, packets: float, size: float) -> float:
    return float(max(packets / thresholds.flood_packets_a_second, 8 * size / thresholds.flood_bits_a_second))


@inlined
def load_in(thresholds: Record, event: Record) -> float:
    return load_of(thresholds, known(event.packets_sent), known(event.sent))


@inlined
def short_lived(table: Table, key: int, event: Record) -> Record:
    """Return the key's row for changing. It is forgotten within minutes."""
    row = entry(table, key, event, event.end - limits.ALLOWANCE)
    expires = event.end + _LASTS - limits.ALLOWANCE
    row.expires = max(row.expires, expires) if row.expires != 0 else expires
    return row


@inlined
def find_short_lived(table: Table, key: int, event: Record) -> Record:
    return find(table, key, event.end - limits.ALLOWANCE)


@inlined
def _counter(counters: Table, number: int, event: Record) -> Record:
    """Return the counter with this number. Its load halves with each period."""
    counter, period = entry(counters, number, event, -np.inf), period_of(event.end, _PERIOD)
    counter.expires = np.inf
    passed = period - counter.period
    if passed > 0 or passed < -_PERIODS_LATE:
        counter.period, counter.load = period, counter.load / (1 << min(abs(passed), 60))
    return counter


@inlined
def is_busy(counters: Table, key: int, event: Record, load: float) -> bool:
    """Count this load for the key, and tell whether the key may have had much traffic of late."""
    counter = _counter(counters, key & (_COUNTERS - 1), event)
    counter.load += load
    return bool(counter.load >= _BUSY)


@inlined
def is_main_source(counters: Table, event: Record, load: float) -> bool:
    """Count this load for the event's source, and tell whether it has surely sent that network much.

    Each counter follows the source that has the majority of its load, so forged sources cancel one another.
    """
    key = mix(event.source, event.target_prefix >> 8)
    counter = _counter(counters, _COUNTERS + (key & (_COUNTERS - 1)), event)
    load = min(load, _MOST_A_SAMPLE * events.samples_sent(event))
    counter.load += load if counter.tag == key else -load
    if counter.load < 0:
        counter.tag, counter.load = key, -counter.load
    return bool(counter.tag == key and counter.load >= _MAIN_SOURCE)


@inlined
def row_of(rates: Table, key: int, second: int, event: Record) -> Record:
    """Return the row that holds this second of the key's traffic. It must not be changed."""
    return find_short_lived(rates, mix(key, second // SECONDS), event)


@inlined
def add(rates: Table, key: int, part: int, event: Record, explained: float) -> int:
    """Spread the event's packets over the key's seconds, and return the busiest of those seconds.

    `explained` is how much of the key's traffic the event accounts for. If it is negative, its size is added
    and the packets are not. `part` is the key of the host or narrower prefix that the packets went to, or
    zero.
    """
    last, seconds = period_of(event.end, 1.0), event.end - event.start
    first = last if seconds < 1 else max(period_of(event.start, 1.0), last - SECONDS)
    best, most = last, 0.0
    for period in range(first // SECONDS, last // SECONDS + 1):
        row = short_lived(rates, mix(key, period), event)
        narrower = row_of(rates, part, period * SECONDS, event)
        for second in range(max(first, period * SECONDS), min(last + 1, (period + 1) * SECONDS)):
            place = second % SECONDS
            share = 1.0 if seconds < 1 else (min(second + 1, event.end) - max(second, event.start)) / seconds
            row.explained[place] += share * abs(explained)
            if explained >= 0:
                row.packets[place] += share * known(event.packets_sent)
                row.bytes[place] += share * known(event.sent)
                row.samples[place] += share * events.samples_sent(event)
                row.busiest[place] = max(row.busiest[place], narrower.packets[place])
                if row.packets[place] >= most:
                    best, most = second, row.packets[place]
        if explained >= 0:
            _note_source(row, event)
    return best


@inlined
def _note_source(row: Record, event: Record) -> None:
    word, place = divmod(mix(event.source, 0) & (_SOURCE_BITS - 1), 64)
    bit = np.uint64(1) << np.uint64(place)
    row.sources += row.source_bits[word] & bit == 0
    row.source_bits[word] |= bit


@inlined
def sources_in(row: Record) -> float:
    """Estimate how many distinct sources the row has had. The estimate goes no higher than about 1,400."""
    return -_SOURCE_BITS * math.log(max(_SOURCE_BITS - row.sources, 1) / _SOURCE_BITS)
