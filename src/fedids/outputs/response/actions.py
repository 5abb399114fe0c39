"""An action, and the record of who decided what about it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

AddressKind = Literal["block", "isolate"]
Kind = Literal[AddressKind, "block-name"]
State = Literal["active", "proposed", "ended"]
EventName = Literal["proposed", "approved", "changed", "declined", "undone", "expired", "withdrawn"]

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
class Ground:
    """An incident that calls for an action or, without an `incident`, the listing of its address."""

    incident: str | None
    reason: str
    cautions: tuple[str, ...] = ()
    lost: str | None = None
    """Why it no longer holds."""


@dataclass(frozen=True)
class Action:
    """`block` cuts off an outside address, `isolate` a home host, and `block-name` the name in `address`.

    `expires` is when the proposal lapses or the action ends, or else when it ended. `incident` and `reason`
    are those of its strongest ground.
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
    grounds: tuple[Ground, ...] = ()
    """The strongest first, and the lost ones last."""
    more_grounds: int = 0
    """How many are left out of `grounds`, which holds twenty at most."""

    @property
    def title(self) -> str:
        return f"{self.verb} {self.address}"

    @property
    def verb(self) -> str:
        return self.kind.replace("-", " ").capitalize()

    def to_dict(self) -> dict[str, Any]:
        history = [{**vars(event), "time": event.time.isoformat()} for event in self.history]
        grounds = [vars(ground) for ground in self.grounds]
        return {**vars(self), "expires": self.expires.isoformat(), "history": history, "grounds": grounds}
