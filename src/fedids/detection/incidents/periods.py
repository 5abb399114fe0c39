"""The ten-minute periods that flows are sampled and grouped by, and an incident's place among them."""

from dataclasses import dataclass

from fedids.detection.incidents.incident import Role

PERIOD = 600  # seconds
PERIODS_AN_HOUR = 6
PERIODS_A_DAY = 144


@dataclass(eq=False)
class IncidentWindow:
    """An incident's place in time, in periods. `peer`, `hour` and `own` are its first cell's."""

    family: str
    role: Role
    host: str | None
    peer: str | None
    hour: int
    first: int
    last: int
    id: str = ""
    own: bool = False
    tenant: str | None = None
    key: int | None = None
    """Of a host that is the flows' source. It stays the same when the host's address changes."""
    of_model: bool = False
    """Whether a model's finding opened it."""
