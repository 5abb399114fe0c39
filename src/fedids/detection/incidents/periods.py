"""Ten-minute periods, by which flows are sampled and grouped, and the window of them that an
incident covers.
"""

from dataclasses import dataclass

from fedids.detection.incidents.incident import Role

PERIOD = 600  # seconds
PERIODS_AN_HOUR = 6
PERIODS_A_DAY = 144


@dataclass(eq=False)
class IncidentWindow:
    """The periods that an incident covers, from `first` to `last`. It is stored in the column `span`.

    `peer` and `hour` are those of the flows that opened it. `own` says that their source was sure of its own
    incident.
    """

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
    """The key of a host that is the flows' source. It stays the same when the host's address changes."""
    of_model: bool = False
    """Whether a model's finding opened it."""
