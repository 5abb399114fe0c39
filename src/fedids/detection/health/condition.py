"""What another program can tell of a detector: whether it runs, what it reads, and what is wrong."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fedids.core.text import listed
from fedids.core.times import in_words, utc
from fedids.detection.health.monitor import Status
from fedids.detection.store.database import Store
from fedids.detection.store.lock import is_running

# A following detector reports every ten seconds.
_LONGEST_SILENCE = timedelta(minutes=1)


@dataclass(frozen=True)
class Input:
    """A followed log or port, made from its `monitor.InputStatus`."""

    name: str
    latest_flow: datetime | None
    read_at: datetime | None
    fault: str | None

    @property
    def summary(self) -> str:
        if self.read_at is None:
            return f"{self.name} has given no flow"
        return f"{self.name} gave its latest flow at {in_words(self.latest_flow or self.read_at)}"


@dataclass(frozen=True)
class DetectorState:
    status: Status
    running: bool

    @classmethod
    def of(cls, store: Store) -> "DetectorState":
        return cls(store.status(), is_running(store.folder))

    @property
    def stalled(self) -> bool:
        updated = self.status.updated
        return self.running and updated is not None and datetime.now(UTC) - updated > _LONGEST_SILENCE

    @property
    def inputs(self) -> list[Input]:
        """The followed logs and ports. An optional log is left out until there is something to say of it."""
        return [
            Input(name, _moment(one["latest_flow"]), _moment(one["read_at"]), one["fault"])
            for name, one in self.status.inputs.items()
            if one["read_at"] or one["awaited"] or one["fault"]
        ]

    @property
    def unreadable(self) -> list[str]:
        """A sentence for each input that the running detector cannot read, unless a problem says
        so already.
        """
        said = " ".join(self.status.problems.values())
        return [fault for fault in self.status.unreadable if self.running and fault not in said]

    @property
    def awaited(self) -> str | None:
        """A sentence on the inputs that have given no flow yet, unless a fault or a problem says so."""
        names = [name for name, one in self.status.inputs.items() if one["awaited"] and not one["fault"]]
        if not (names and self.running) or "silent" in self.status.problems:
            return None
        return f"No flow has come from {listed(names)} since the detector started."

    @property
    def warnings(self) -> list[str]:
        """A sentence for each thing that is wrong with a running detector."""
        stalled = f"The detector last reported at {self.status.updated:%H:%M} UTC." if self.stalled else None
        found = (*self.status.problems.values(), *self.unreadable, self.awaited, stalled)
        return [text for text in found if text and self.running]

    @property
    def is_blind(self) -> bool:
        """Whether the detector runs, and one of its inputs is missing or silent."""
        return self.running and bool(self.status.unreadable or "silent" in self.status.problems)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else utc(seconds)
