"""The steps that prepare each flow for the detectors: its sensor's checks, its context and its names."""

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


def normalised(pieces: Sequence[Piece], summaries: Summaries) -> np.ndarray:
    """Merge the pieces' events into one batch, and drop the flows that another sensor reported first."""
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
    """Return the piece's events. The result may be a copy, so only read it."""
    return batch if len(piece.rows) == len(batch) else gather(batch, piece.rows)


def names_in(piece: Piece, places: np.ndarray, batch: np.ndarray, summaries: Summaries) -> pl.Series:
    """Return the name that the host used in each of the piece's rows at `places`, or null.

    `Summaries.identify` must have seen the batch.
    """
    if piece.kind == events.LOOKUP:
        return piece.table["name"].gather(places)
    return summaries.names_of(batch["name"][piece.rows[places]])


def trusted_names(piece: Piece, places: np.ndarray, batch: np.ndarray, summaries: Summaries) -> pl.Series:
    """Return the same as `names_in`, but null where the host's lookups or the certificate dispute
    the name.
    """
    disputed = batch["signs"][piece.rows[places]] & signs.DISPUTED > 0
    return names_in(piece, places, batch, summaries).scatter(np.flatnonzero(disputed), None)


def add_context(piece: Piece, batch: np.ndarray, context: HostContext) -> None:
    """Count the piece's flows in the host context, and attach the resulting features to the piece."""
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
    """Return the piece as the `Batch` that detectors take.

    This also flags the events that the model confidently takes for a botnet's.
    """
    if scored:
        confident = confident_botnet_rows(scored, batch, piece.rows)
        is_whole = (batch["flags"][confident] & events.ONE_WAY == 0) & (batch["sampling"][confident] == 1)
        batch["flags"][confident[is_whole]] |= events.RECOGNISED
    contacts = contacts_of(piece.table, events_in(piece, batch), piece.sensor, first_flow_id, columns, names)
    return Batch(contacts, scored.table if scored else piece.whole(), scored)
