"""Reads the policy file, which says which blocks need no person's approval."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from fedids.core.records import Record
from fedids.core.settings import read_settings
from fedids.detection.incidents.families import HEALTH, KINDS, LEAD, SEVERITIES
from fedids.outputs.response.actions import DEFAULT_HOURS, MOST_HOURS
from fedids.outputs.response.proposals import ProposedAction

POLICY_FILE = "response.toml"


def _one_of(*choices: str) -> AfterValidator:
    def check(name: str) -> str:
        if name.lower() not in choices:
            raise ValueError(f"there is no '{name}'. Choose from: {', '.join(choices)}")
        return name.lower()

    return AfterValidator(check)


Family = Annotated[str, _one_of(*(family for family in KINDS if family not in (HEALTH, LEAD)))]


class ApprovalRule(Record):
    """Approves blocks for these `families` that have at least this `severity` and this many `witnesses`.

    With `names`, it approves blocks of names too.
    """

    families: tuple[Family, ...] = Field(min_length=1)
    severity: Annotated[str, _one_of(*SEVERITIES)] = "high"
    witnesses: int = Field(default=0, ge=0)
    hours: float = Field(default=DEFAULT_HOURS, gt=0, le=MOST_HOURS)
    names: bool = False

    def matches(self, proposal: ProposedAction) -> bool:
        return (
            (proposal.kind == "block" or (proposal.kind == "block-name" and self.names))
            and proposal.incident is not None
            and proposal.incident.family in self.families
            and SEVERITIES.index(proposal.severity) >= SEVERITIES.index(self.severity)
            and proposal.witnesses >= self.witnesses
        )

    def __str__(self) -> str:
        witnesses = f", with {self.witnesses} witnesses or more" if self.witnesses else ""
        return f"{' or '.join(self.families)} of severity {self.severity} or above{witnesses}"


class ResponsePolicy(Record):
    format_version: int = 1
    blocks_per_hour: int = Field(default=10, ge=0)
    tenant: str | None = None
    """The tenant whose network the enforcers guard. No other tenant's host is isolated."""
    approve: tuple[ApprovalRule, ...] = ()

    def rule_for(self, proposal: ProposedAction) -> ApprovalRule | None:
        return next((rule for rule in self.approve if rule.matches(proposal)), None)


def read_policy(state: Path) -> ResponsePolicy:
    """Read a state folder's policy. Without a file, the policy approves nothing."""
    path = state / POLICY_FILE
    return read_settings(path, ResponsePolicy) if path.exists() else ResponsePolicy()
