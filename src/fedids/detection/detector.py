"""The interface of a detector that scores single flows. Plug-ins implement it."""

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
    """A batch of flows that have just been read. `contacts` and `table` have a row for each, in one order."""

    contacts: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=CONTACTS))
    """The flows in the columns of `CONTACTS`.

    A further column, `found`, says whether an earlier detector has a finding on the flow.
    """
    table: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Every column that the sensor wrote, and the host context."""
    scored: Scored | None = None
    calibration: Calibration | None = None
    baseline: Callable[[], Baseline] | None = None
    listed: Mapping[str, str] = field(default_factory=dict)
    """The batch's addresses and names that are on a watchlist, each with a sentence that says why."""


@dataclass(frozen=True)
class Finding:
    """A detector's report on some flows. It accuses the sources of those flows."""

    family: str
    title: str
    text: str
    strength: float
    """How serious it is: 1 is medium, 2 is high and 3 is critical."""
    flows: pl.DataFrame
    """Rows of `Batch.contacts`. Optional columns give each flow's `score`, from 0 to 1, and its `rank`."""
    detector: str = ""
    """The detector's name. If this is left empty, the name that it is registered under is used."""
    peer: str | None = None
    port: int | None = None
    name: str | None = None
    users: int = 0
    numbers: Mapping[str, float] = field(default_factory=dict)
    least_flows: int | None = None
    """Set this if each flow was scored alone.

    Such flows add up over batches, and reach the full `strength` once this many go to one peer. `text` must
    then complete a sentence that begins like "12 flows to 192.0.2.1:443".
    """
    grouping: Grouping = "usual"
    """Whose incident the flows go into. "usual" leaves that to the engine, "own" gives each source its own
    incident, "target" gives one to each destination, and "many" gives one to all.
    """
    explain: Callable[[pl.DataFrame], list[tuple[Driver, ...]]] | None = None
    """A function that takes rows of a batch's `table`, and returns the features that drove each one."""


class Detector(Protocol):
    def __call__(self, batch: Batch, /) -> Iterable[Finding]: ...
