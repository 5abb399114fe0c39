"""What a detector is given, and what it gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import polars as pl

from fedids.detection.incidents.incident import Driver
from fedids.detection.ingest.contacts import CONTACTS
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.thresholds import Calibration
from fedids.models.scoring import Scored

Grouping = Literal["usual", "own", "target", "many"]


@dataclass(frozen=True)
class Batch:
    """Flows that have just been read. `contacts` and `table` have the same rows."""

    contacts: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=CONTACTS))
    """The columns of `CONTACTS`, and `found`: whether an earlier detector has a finding on this flow."""
    table: pl.DataFrame = field(default_factory=pl.DataFrame)
    """All that the sensor wrote, with the host context."""
    scored: Scored | None = None
    calibration: Calibration | None = None
    baseline: Callable[[], Baseline] | None = None
    listed: Mapping[str, str] = field(default_factory=dict)
    """The batch's addresses that are on a watchlist, each with a sentence that says why."""


@dataclass(frozen=True)
class Finding:
    """Something wrong with some flows. Their sources are the hosts that it is about."""

    family: str
    title: str
    text: str
    strength: float
    """See `fedids.detection.incidents.severity`: 1 is medium, 2 is high and 3 is critical."""
    flows: pl.DataFrame
    """Rows of contacts. A `score` from 0 to 1 and a `rank` may say how sure the detector is of each."""
    detector: str = ""
    """Left empty, it becomes the name that the detector is registered under."""
    peer: str | None = None
    port: int | None = None
    name: str | None = None
    users: int = 0
    numbers: Mapping[str, float] = field(default_factory=dict)
    least_flows: int | None = None
    """Set where each flow was judged alone. Such flows add up over batches, and count in full from this
    many to one peer. `text` then completes a sentence that begins like "12 flows to 192.0.2.1:443"."""
    grouping: Grouping = "usual"
    """Other than usual: each source has its own incident, or all share their target's, or one for all."""
    explain: Callable[[pl.DataFrame], list[tuple[Driver, ...]]] | None = None
    """The drivers of some of its flows, given as rows of a batch's `table`."""


class Detector(Protocol):
    def __call__(self, batch: Batch, /) -> Iterable[Finding]: ...
