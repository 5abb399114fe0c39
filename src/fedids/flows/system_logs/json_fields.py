"""Finds fields of JSON by their names alone, at any depth, in one pass over each text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from fedids.core.compiled import compiled, inlined

_QUOTE, _BACKSLASH, _COLON, _SPACE, _MINUS, _ZERO, _NINE = b'"\\: -09'
# These are two nodes of the trie: the one from which no name continues, and the root.
_DEAD, _ROOT = 0, 1


def fields_in(texts: pl.Series, aliases: Mapping[str, str]) -> pl.DataFrame:
    """Return each field's string or whole number as it is written, with its escapes.

    `aliases` lists each field's possible names, separated by spaces. The first of them that a text has is
    used.
    """
    content = np.frombuffer(texts.str.join().cast(pl.Binary).item(), np.uint8)
    sizes = texts.str.len_bytes().fill_null(0).to_numpy().astype(np.int64)
    found = np.zeros((3, len(aliases), len(texts)), np.int32)
    _locate(content, sizes, *_trie(aliases), *found)
    values = {
        field: pl.when(pl.lit(rank) > 0).then(pl.first().bin.slice(pl.lit(start), pl.lit(length)))
        for field, rank, start, length in zip(aliases, *(map(pl.Series, one) for one in found), strict=True)
    }
    return texts.cast(pl.Binary).to_frame().select(**values).cast(pl.String)


def _trie(aliases: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Build a trie of the names.

    Return each node's successors by byte, and the field and rank that end there.
    """
    most, last = _ROOT + 1 + sum(map(len, aliases.values())), _ROOT
    nexts, ends = np.zeros((most, 256), np.int16), np.zeros((most, 2), np.int32)
    for field, names in enumerate(aliases.values()):
        for rank, name in enumerate(reversed(names.split()), 1):
            node = _ROOT
            for byte in name.encode():
                if nexts[node, byte] == _DEAD:
                    nexts[node, byte] = last = last + 1
                node = nexts[node, byte]
            ends[node] = field, rank
    return nexts, ends


@compiled
def _locate(content: Any, sizes: Any, nexts: Any, ends: Any, ranks: Any, starts: Any, lengths: Any) -> None:
    """Find where in each text the value of each field's highest ranking name lies."""
    offset = 0
    for row, size in enumerate(sizes):
        text, at, node = content[offset : offset + size], 0, _DEAD
        offset += size
        while at < size:
            if text[at] == _QUOTE:
                at, node = at + 1, _ROOT
                while at < size and nexts[np.uint64(node), text[np.uint64(at)]] != _DEAD:
                    at, node = at + 1, nexts[np.uint64(node), text[np.uint64(at)]]
                end = _end_of_string(text, at)
                at, node = end + 1, node if end == at else _DEAD
            elif text[at] == _COLON and ends[node, 1] > ranks[ends[node, 0], row]:
                (field, rank), node = ends[node], _DEAD
                start, end, at = _value(text, at + 1)
                if at > start:
                    ranks[field, row], starts[field, row], lengths[field, row] = rank, start, end - start
            else:
                at += 1


@inlined
def _value(text: Any, at: int) -> tuple[int, int, int]:
    """Return where a string's content or a number starts and ends, and the position after it."""
    while at < len(text) and text[at] == _SPACE:
        at += 1
    if at < len(text) and text[at] == _QUOTE:
        end = _end_of_string(text, at + 1)
        return at + 1, end, end + 1
    end = at
    while end < len(text) and (text[end] == _MINUS or _ZERO <= text[end] <= _NINE):
        end += 1
    return at, end, end


@inlined
def _end_of_string(text: Any, at: int) -> int:
    """Find the closing quote. For speed, the inner loop has unsigned indices and no case for escapes."""
    while at < len(text):
        while at < len(text) and text[np.uint64(at)] != _QUOTE and text[np.uint64(at)] != _BACKSLASH:
            at += 1
        if at < len(text) and text[at] == _QUOTE:
            return at
        at += 2
    return len(text)
