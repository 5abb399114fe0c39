"""An action, and the record of who decided what about it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

Kind = Literal["block", "isolate"]
State = Literal["active", "proposed", "ended"]
EventName = Literal["proposed", "approved", "declined", "undone", "expired", "withdrawn"]

# The author of what the policy approves.
POLICY = "policy"

DEFAULT_HOURS, MOST_HOURS = 24.0, 90 * 24.0


@dataclass(frozen=True)
class ActionEvent:
    time: datetime
    event: EventName
    author: str
    reason: str


@dataclass(frozen=True)
class Action:
    """`block` cuts off an outside address, and `isolate` a home host.

    `expires` is when the proposal lapses or the action ends, or else when it ended. `incident` is the one
    that it rests on, and None for an address that is only listed.
    """

    id: str
    kind: Kind
    address: str
    state: State
    expires: datetime
    incident: str | None
    reason: str
    cautions: tuple[str, ...] = ()
    history: tuple[ActionEvent, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.kind.title()} {self.address}"

    def to_dict(self) -> dict[str, Any]:
        history = [{**vars(event), "time": event.time.isoformat()} for event in self.history]
        return {**vars(self), "expires": self.expires.isoformat(), "history": history}
