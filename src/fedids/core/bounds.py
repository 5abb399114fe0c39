"""Every bound on what a detector holds in memory. Memory is the process's, so there is one set of them."""

from dataclasses import dataclass, field, fields

from fedids.core.memory import default_size

# All but the summaries take about this many bytes at their defaults, and at most this share of the whole.
_BUFFERS, _BUFFERS_SHARE = 400_000_000, 0.4


@dataclass
class Bounds:
    """In rows, unless said."""

    data_bytes: int = field(default=0, init=False)
    """Of all the detector's data. See `fit`."""
    table_bytes: int = field(default=0, init=False)
    """Of the engine's summaries, which get what the others leave."""
    block_bytes: int = 4 << 20
    """Of a complete log, read and parsed at once."""
    chunk_bytes: int = 4 << 20
    """Of a live log, read and parsed at once."""
    waiting_queries: int = 100_000
    """DNS queries whose answer is still to come."""
    waiting_connections: int = 300_000
    """Connections whose further records may be still to come. Each takes about 400 bytes."""
    context_slots: int = 1 << 18
    """Of the host context, which takes 240 bytes a slot. It is rounded down to a power of two."""
    context_journal: int = 500_000
    """Flows that a restart replays into the host context."""
    sequence_flows: int = 400_000
    """Earlier flows, for a model that reads sequences."""
    observed: int = 2048
    """Flows of each batch that the sample for drift is drawn from."""
    recent_flows: int = 1 << 19
    """Flows that are known again if a second sensor reports them. It is rounded down to a power of two."""
    pending_flows: int = 200_000
    """Sample flows of findings that may wait for a commit."""
    pending_conversations: int = 200_000
    """Summaries of a conversation's day that may wait to be written. Each takes about 200 bytes."""
    remembered_conversations: int = 16_000_000
    """Those that the state keeps, at about 45 bytes each. A 32nd of them is in memory while it is merged."""
    spans: int = 100_000
    """Incidents that later flows can still join."""

    def fit(self, size: int) -> None:
        """Share out this many bytes."""
        buffers = min(_BUFFERS, int(size * _BUFFERS_SHARE))
        self.data_bytes, self.table_bytes = size, size - buffers
        for one in fields(self):
            if one.init:
                setattr(self, one.name, getattr(Bounds, one.name) * buffers // _BUFFERS)


BOUNDS = Bounds()
BOUNDS.fit(default_size())
