"""Works out which flows of some logs have a doubtful peer.

Outside a detector, a model gets that input from here.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl

from fedids.detection import intake
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.pieces import Piece, pieces_of
from fedids.detection.ingest.reading import merged_logs
from fedids.detection.peers import signs
from fedids.detection.summaries import Summaries
from fedids.features.context import DOUBTFUL_PEER, is_placed
from fedids.flows import Flows, ReadOptions
from fedids.flows.reading import Paths

Groups = Iterable[Flows | Sequence[Flows]]
"""Batches that are given together cover one stretch of time."""


def unlabelled_logs(paths: Paths, options: ReadOptions) -> AbstractContextManager[Groups]:
    """Read logs quietly as a detector does, without the labels that `options` would add."""
    return merged_logs(paths, replace(options, quiet=True, label_file=None, alert_labels=False))


def identified(groups: Groups, home: Home, summaries: Summaries) -> Iterator[tuple[list[Piece], np.ndarray]]:
    """Yield each group's pieces, and their events with all that is known of the peers."""
    for group in groups:
        pieces = [
            piece
            for flows in ([group] if isinstance(group, Flows) else group)
            for piece in pieces_of(flows, home, summaries.knowledge)
            if piece.kind != events.CONNECTION or (piece.flows and is_placed(piece.table))
        ]
        if pieces:
            batch = intake.normalised(pieces, summaries)
            summaries.identify(pieces, batch)
            yield pieces, batch
            summaries.evict()


class DoubtfulPeers:
    """Keeps eight bytes for each flow whose peer was doubtful when the flow arrived."""

    def __init__(self) -> None:
        self._keys, self._has_names = pl.Series(dtype=pl.UInt64), False

    @classmethod
    def of_logs(cls, paths: Paths, options: ReadOptions, home: Sequence[str] = ()) -> Self:
        doubts = cls()
        with unlabelled_logs(paths, options) as groups:
            for pieces, batch in identified(groups, Home(home), Summaries()):
                doubts.add(pieces, batch)
        return doubts

    def add(self, pieces: Sequence[Piece], batch: np.ndarray) -> None:
        self._has_names |= any(piece.kind in (events.ANSWER, events.CLAIM) for piece in pieces)
        for piece in pieces:
            if piece.flows and self._has_names:
                self._keys.append(_keys_of(piece.table.filter(signs.is_doubtful(batch["signs"][piece.rows]))))

    def extend(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add the input. Logs without names lack it, so that their site is not counted as training it."""
        if not (self._has_names and is_placed(table)):
            return table
        self._keys = self._keys.rechunk()
        doubtful = _keys_of(table).is_in(self._keys.implode())
        return table.with_columns(doubtful.cast(pl.Float32).alias(DOUBTFUL_PEER))


def _keys_of(table: pl.DataFrame) -> pl.Series:
    port = pl.col("dst_port") if "dst_port" in table else pl.lit(None)
    return table.select(pl.col("src_ip", "dst_ip").cast(pl.String), port.cast(pl.Int64), "start").hash_rows()
