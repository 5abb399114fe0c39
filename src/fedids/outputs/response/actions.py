"""The records of response: an action, the grounds for it, and the history of decisions about it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

AddressKind = Literal["block", "isolate"]
Kind = Literal[AddressKind, "block-name"]
State = Literal["active", "proposed", "ended"]
EventName = Literal["proposed", "approved", "changed", "declined", "undone", "expired", "withdrawn"]

# This name stands as the author of whatever the policy approves.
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
    """A reason for an action.

    It is an incident or, if `incident` is None, the federation's listing of the address.
    """

    incident: str | None
    reason: str
    cautions: tuple[str, ...] = ()
    lost: str | None = None
    """Why the ground no longer holds, or None while it does."""


@dataclass(frozen=True)
class Action:
    """One thing to do about an address or a name.

    `block` cuts off an outside address, `isolate` a home host, and `block-name` the name that `address` then
    holds. `expires` is when the proposal lapses, or when the action ends or ended. `incident` and `reason`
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
    """The grounds, with the strongest first and the lost ones last."""
    more_grounds: int = 0
    """How many grounds are left out of `grounds`, which holds at most twenty."""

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
