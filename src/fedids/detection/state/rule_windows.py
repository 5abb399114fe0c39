"""The compiled loop that counts the events of a site's own rule, in the same windows that behaviours use."""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, mix
from fedids.detection.state.tables.windows import Windows, add, add_distinct, are_full, sum_of

RULE = np.dtype(
    [
        ("key", "i8"),
        ("number", "i8"),  # its place among the site's rules
        ("least", "f8"),
        ("seconds", "f8"),
        ("distinct", "?"),
        ("strength", "f8"),
        ("family", "i8"),
        ("traits", "i8"),
        ("grouping", "i8"),
    ],
    align=True,
)
# A finding's figures are its rule's number, and the highest count that its window has reached.
NUMBER, MOST = range(2)


@compiled
def observe(first: int, windows: Windows, rule: Record, batch: Any, rows: Any, keys: Any, values: Any) -> int:
    """Count the events at `rows`. `keys` has the parts of each one's key, and `values` its distinct value."""
    kind = marks.Kind(topics.SITE_RULES, rule.family, rule.traits)
    for place in range(first, len(rows)):
        if are_full(windows):
            return place
        event, subject = batch[rows[place]], rule.key
        for part in range(keys.shape[1]):
            subject = mix(subject, keys[place, part])
        key, owner = key_of(event, topics.RULE_WINDOWS, subject), event.owner
        if not event.flags & events.FROM_HOME or event.flags & events.FAILED:
            event.owner = 0  # sources that may be forged share one owner
        if rule.distinct:
            summary = add_distinct(windows, key, values[place], event, rule.seconds)
        else:
            summary = add(windows, key, event, rule.seconds, 1.0)
        event.owner, count = owner, sum_of(summary.values)
        most = summary.figures[MOST] if summary.until >= event.end else 0.0
        summary.figures[NUMBER], summary.figures[MOST] = rule.number, max(most, count)
        if marks.mark_if_found(
            windows, kind, summary, event, rule.strength * (count >= rule.least), rule.seconds
        ):
            marks.latest_mark(windows).grouping = rule.grouping
    return len(rows)
