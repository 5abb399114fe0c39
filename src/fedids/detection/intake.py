"""What happens to each flow before the behaviours see it: its sensor's checks, its context and its scores."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from fedids.core.arrays import gather
from fedids.detection.detector import Batch
from fedids.detection.detectors.classifier import confident_botnet_rows
from fedids.detection.ingest import events
from fedids.detection.ingest.contacts import contacts_of
from fedids.detection.ingest.pieces import Piece, merged
from fedids.detection.peers import signs
from fedids.detection.summaries import Summaries
from fedids.features.context import HostContext, is_placed
from fedids.models.scoring import Scored


def admitted(pieces: Sequence[Piece], summaries: Summaries) -> np.ndarray:
    """The pieces' events as one batch. The pieces lose the rows that another sensor gave first."""
    batch = merged(pieces)
    summaries.normalise(batch)
    flags = np.ascontiguousarray(batch["flags"])
    for piece in pieces:
        piece.flags = flags if len(pieces) == 1 else flags[piece.rows]
        if (repeats := piece.flags & events.REPEAT > 0).any():
            piece.keep(~repeats)
    summaries.find_machines(pieces, batch)
    return batch


def events_in(piece: Piece, batch: np.ndarray) -> np.ndarray:
    """The piece's events, for reading."""
    return batch if len(piece.rows) == len(batch) else gather(batch, piece.rows)


def names_in(piece: Piece, places: np.ndarray, batch: np.ndarray, summaries: Summaries) -> pl.Series:
    """The name that the host used in each of these rows of an identified piece, or null."""
    if piece.kind == events.LOOKUP:
        return piece.table["name"].gather(places)
    return summaries.names_of(batch["name"][piece.rows[places]])


def trusted_names(piece: Piece, places: np.ndarray, batch: np.ndarray, summaries: Summaries) -> pl.Series:
    """As `names_in`, without those that the host's lookups or the certificate dispute."""
    disputed = batch["signs"][piece.rows[places]] & signs.DISPUTED > 0
    return names_in(piece, places, batch, summaries).scatter(np.flatnonzero(disputed), None)


def add_context(piece: Piece, batch: np.ndarray, context: HostContext) -> None:
    """Count the piece's flows in the host context, and give them what the batch knows of their peers."""
    if is_placed(piece.table):
        piece.context, piece.signs = context.values(piece.table, piece.keys), batch["signs"]


def for_detectors(
    piece: Piece,
    batch: np.ndarray,
    first_flow_id: int,
    scored: Scored | None,
    columns: Iterable[str],
    names: pl.Series | None = None,
) -> Batch:
    """The piece as detectors see it. This flags the events that the model is sure are a botnet's."""
    if scored:
        confident = confident_botnet_rows(scored, batch, piece.rows)
        is_whole = (batch["flags"][confident] & events.ONE_WAY == 0) & (batch["sampling"][confident] == 1)
        batch["flags"][confident[is_whole]] |= events.RECOGNISED
    contacts = contacts_of(piece.table, events_in(piece, batch), piece.sensor, first_flow_id, columns, names)
    return Batch(contacts, scored.table if scored else piece.whole(), scored)
