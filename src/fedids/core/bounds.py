"""Every bound on what a detector holds in memory. Memory is the process's, so there is one set of them."""

from dataclasses import dataclass, fields


@dataclass
class Bounds:
    """In rows, unless said."""

    block_bytes: int = 8 << 20
    """Of a complete log, read and parsed at once."""
    chunk_bytes: int = 4 << 20
    """Of a live log, read and parsed at once."""
    waiting_queries: int = 100_000
    """DNS queries whose answer is still to come."""
    addresses: int = 1 << 18
    """Addresses that need not be parsed again."""
    context_slots: int = 1 << 18
    """In each table of the host context, which takes 128 bytes a slot in all. More than this are not used."""
    context_journal: int = 500_000
    """Flows that a restart replays into the host context."""
    sequence_flows: int = 400_000
    """Earlier flows, for a model that reads sequences."""
    under_way: int = 100_000
    """Flows of complete logs that are read, but not yet recorded."""
    observed: int = 2048
    """Flows of each batch that the sample for drift is drawn from."""
    review: int = 400_000
    """Flows that may wait, whole, for the behaviours to look back."""
    contacts: int = 700_000
    lookups: int = 300_000
    uses: int = 400_000
    """Pairs of a host and a service that it has used."""
    host_hours: int = 300_000
    peer_names: int = 400_000
    spans: int = 50_000
    """Incidents that later flows can still join."""

    def scale(self, factor: float) -> None:
        """Set each bound to this multiple of its default."""
        for field in fields(self):
            setattr(self, field.name, max(1, int(getattr(Bounds, field.name) * factor)))


BOUNDS = Bounds()
