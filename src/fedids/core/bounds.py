"""The limits on what a detector holds in memory. One set of them serves the whole process."""

from dataclasses import dataclass, field, fields

from fedids.core.memory import default_size

# At their default limits the buffers take about this many bytes. They never get more than this share of all.
_BUFFERS, _BUFFERS_SHARE = 400_000_000, 0.4


@dataclass
class Bounds:
    """Each limit is a number of rows, unless its name says bytes."""

    data_bytes: int = field(default=0, init=False)
    """All of the detector's data may take this much. `fit` sets it."""
    table_bytes: int = field(default=0, init=False)
    """The engine's summaries may take this much, which is what the buffers leave."""
    block_bytes: int = 4 << 20
    """This much of a complete log is read and parsed at once."""
    chunk_bytes: int = 4 << 20
    """This much of a live log is read and parsed at once."""
    waiting_queries: int = 100_000
    """This many DNS queries may wait for their answers."""
    waiting_connections: int = 300_000
    """This many connections may wait for further records. Each takes about 400 bytes."""
    context_slots: int = 1 << 18
    """The host context has this many slots of 240 bytes, rounded down to a power of two."""
    context_journal: int = 500_000
    """A restart replays this many flows into the host context."""
    sequence_flows: int = 400_000
    """This many earlier flows are kept for a model that reads sequences."""
    observed: int = 2048
    """The sample that shows drift is drawn from this many flows of each batch."""
    recent_flows: int = 1 << 19
    """This many flows, rounded down to a power of two, are recognised if a second sensor reports them."""
    pending_flows: int = 200_000
    """This many sample flows of findings may wait for a commit."""
    pending_conversations: int = 200_000
    """This many daily summaries of conversations may wait to be written, at about 200 bytes each."""
    remembered_conversations: int = 16_000_000
    """The state keeps this many such summaries, at about 45 bytes each.

    A merge holds a 32nd of them in memory.
    """
    spans: int = 100_000
    """This many incidents stay open for later flows to join."""

    def fit(self, size: int) -> None:
        """Scale every limit so that all of the detector's data fits into `size` bytes."""
        buffers = min(_BUFFERS, int(size * _BUFFERS_SHARE))
        self.data_bytes, self.table_bytes = size, size - buffers
        for one in fields(self):
            if one.init:
                setattr(self, one.name, getattr(Bounds, one.name) * buffers // _BUFFERS)


BOUNDS = Bounds()
BOUNDS.fit(default_size())
