"""The text of each name and TLS fingerprint that a flow may be given. Other tables hold only its key."""

from typing import Any

import numpy as np
import polars as pl

from fedids.core.compiled import compiled
from fedids.detection import limits
from fedids.detection.state.tables.hash_table import Table, entry, is_full, record

# Of a longer name only the end is kept, after an asterisk.
_BYTES = limits.NAME_BYTES
TEXTS, TEXT = "texts", record(("text", "u1", _BYTES))
_STAR, _CONTINUES = ord("*"), 0x80


@compiled
def buffer(first: int, texts: Table, batch: Any, rows: Any, keys: Any, content: Any, ends: Any) -> int:
    """Keep a text for each of the events at `rows`, under its key.

    The texts lie end to end in `content`, each followed by one separating byte. `ends` has the place after
    each separator.
    """
    for place in range(first, len(rows)):
        if is_full(texts):
            return place
        event, begin, end = batch[rows[place]], ends[place - 1] if place else 0, ends[place] - 1
        row = entry(texts, keys[place], event, -np.inf)
        row.expires = max(row.expires, event.end + limits.USERS_WINDOW)
        cut = end - begin > _BYTES
        if cut:
            begin, row.text[0] = end - _BYTES + 1, _STAR
            while content[begin] & 0xC0 == _CONTINUES:  # a character is never cut in two
                begin += 1
        for at in range(end - begin):
            row.text[at + cut] = content[begin + at]
    return len(rows)


def names_in(rows: np.ndarray) -> pl.Series:
    """Return the texts in these rows of the table, and null for a blank row."""
    texts = np.ascontiguousarray(rows["text"]).view(f"S{_BYTES}").ravel()
    return pl.Series(texts, dtype=pl.Binary).cast(pl.String).replace("", None)
