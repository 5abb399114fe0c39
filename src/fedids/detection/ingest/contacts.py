"""Building `Batch.contacts`: a table of connections with the same columns whatever the sensor.

Plug-ins read these columns, so their names stay as they are.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from fedids.detection.ingest import events as flags

CONTACTS: Mapping[str, pl.DataType] = {
    "serial": pl.UInt64(),  # the flow's id, which no other flow that this detector has read has
    "start": pl.Float64(),  # Unix time
    "end": pl.Float64(),
    "src_ip": pl.String(),
    "src_port": pl.Int32(),
    "dst_ip": pl.String(),
    "dst_port": pl.Int32(),
    "protocol": pl.Int32(),
    "uid": pl.String(),
    "name": pl.String(),  # the name that the source used for its peer
    "sent": pl.Float32(),  # bytes
    "received": pl.Float32(),
    "packets_sent": pl.Float32(),
    "packets_received": pl.Float32(),
    "failed": pl.Boolean(),  # unanswered or rejected
    "answered": pl.Boolean(),  # neither is true where the sensor cannot tell
    "source": pl.UInt64(),  # keys that group faster than text
    "target": pl.UInt64(),
    "network": pl.UInt64(),
    "pair": pl.UInt64(),  # the source, target, port and protocol together
    "from_home": pl.Boolean(),
    "to_home": pl.Boolean(),
    "unicast": pl.Boolean(),
    "ongoing": pl.Boolean(),  # the connection was still open, and will be logged again
    "one_way": pl.Boolean(),  # its sensor sees one direction or a sample only, so a model would misjudge it
    "recognised": pl.Boolean(),  # the model is confident that it is a botnet's
    "sensor": pl.Categorical(),
}
FLAGS = {name: int(getattr(flags, name.upper())) for name, kind in CONTACTS.items() if kind == pl.Boolean}
_KEYS = {"source": "source", "target": "target", "network": "network", "pair": "conversation"}
_FIGURES = ("start", "end", "sent", "received", "packets_sent", "packets_received")


def contacts_of(
    table: pl.DataFrame,
    events: np.ndarray,
    sensor: str,
    first_flow_id: int = 0,
    columns: Iterable[str] = CONTACTS,
    names: pl.Series | None = None,
) -> pl.DataFrame:
    """Return a row for each of the table's flows and its event. The flows' ids count up from the first."""
    bits = np.ascontiguousarray(events["flags"])

    def column(name: str) -> pl.Series | pl.Expr:
        if name == "serial":
            return pl.int_range(first_flow_id, first_flow_id + table.height, dtype=pl.UInt64)
        if name == "name" and names is not None:
            return names
        if name == "one_way":
            return pl.Series((bits & flags.ONE_WAY > 0) | (events["sampling"] > 1))
        if name in FLAGS:
            return pl.Series(bits & FLAGS[name] > 0)
        if name in _KEYS:
            return pl.Series(np.ascontiguousarray(events[_KEYS[name]]).view(np.uint64))
        if name in _FIGURES:
            return pl.Series(np.ascontiguousarray(events[name]), nan_to_null=True)
        given = pl.col(name) if name in table else pl.repeat(None, table.height, dtype=pl.String)
        return given.fill_null(pl.lit(sensor)) if name == "sensor" else given

    return table.select(column(name).cast(CONTACTS[name]).alias(name) for name in columns)
