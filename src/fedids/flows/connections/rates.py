"""Finds the sampling rate by which a collector has multiplied the counts, where it does not write that rate.

The rate divides every count of its exporter. Counts may also share a divisor by chance, or because a host
repeats itself. So a divisor counts only if it is large, a whole block of records shares it, and one of those
looks like a single sample: it has exactly that many packets, and no duration.
"""

import math
from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined
from fedids.flows.connections.entries import SAMPLED, Row

EXPORTER = np.dtype(
    [
        ("rate", "i8"),  # it divides all counts since the latest block that showed a rate
        ("first_rate", "i8"),  # what the first block showed, or 0 until that has ended
        ("divisor", "i8"),  # of the present block's counts
        ("single", "f8"),  # the fewest packets in one of its records without a duration
        ("key", "i8"),  # or 0 if the row is free
        ("records", "i4"),
        ("is_shown", "?"),
    ],
    align=True,
)
EXPORTERS = 1 << 12
_BLOCK, _LEAST_RATE, _PROBES = 16, 10, 16
# A count such as "1.2 M" has been rounded to a multiple of this.
_ROUNDED = 100_000


@compiled
def infer_rates(exporters: Any, records: Any) -> None:
    """Give a `rate` to each record that has none above 1.

    A record's rate depends only on earlier records. The exception is an exporter's first block, whose records
    get the rate if the block ends within this call.
    """
    for record in records:
        if record.rate == 1:
            record.rate = _rate_of(_exporter_of(exporters, record), record)
    for record in records:
        if record.rate == 0:
            record.rate = max(_exporter_of(exporters, record).first_rate, 1)
        record.traits |= SAMPLED * (record.rate > 1)


@inlined
def _exporter_of(exporters: Any, record: Row) -> Row:
    """Return the row of the record's exporter.

    An exporter's records that are marked as samples have a separate row. In a full table, exporters share
    rows.
    """
    key = 2 * np.int64(record.sensor) + (record.traits & SAMPLED > 0)
    for probe in range(_PROBES):
        exporter = exporters[(key + probe) % EXPORTERS]
        exporter.key = exporter.key or key
        if exporter.key == key:
            break
    return exporter


@inlined
def _rate_of(exporter: Row, record: Row) -> int:
    """Count the record in its block, and return its rate. The rate is 0 until the first block has ended."""
    for count in (record.src_packets, record.src_bytes, record.dst_packets, record.dst_bytes):
        if count > 0 and int(count) % _ROUNDED:
            exporter.divisor = math.gcd(exporter.divisor, int(count))
            exporter.rate = math.gcd(exporter.rate, int(count))
    if record.src_packets > 0 and not record.end > record.start:
        exporter.single = min(exporter.single or np.inf, record.src_packets)
    exporter.records = (exporter.records + 1) % _BLOCK
    if exporter.records == 0:
        if exporter.single == exporter.divisor > 0:
            exporter.rate, exporter.is_shown = exporter.divisor, True
        exporter.divisor = exporter.single = 0
    is_believed = record.traits & SAMPLED or (exporter.is_shown and exporter.rate >= _LEAST_RATE)
    rate = max(exporter.rate, 1) if is_believed else 1
    if exporter.records == 0:
        exporter.first_rate = exporter.first_rate or rate
    return int(rate) if is_believed or exporter.first_rate else 0
