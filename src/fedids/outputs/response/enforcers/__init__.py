"""Enforcers make a firewall or an orchestrator agree with the active actions."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from fedids.outputs.response.actions import Action


class Enforcer(Protocol):
    name: str

    def apply(self, active: Sequence[Action], now: datetime) -> None:
        """Enforce these actions and no others, or raise `OSError`.

        This is called repeatedly, even without a change.
        """
