"""How an action changes state. The caller holds the transaction, and gives the time: it may be a replay."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from ipaddress import ip_address

from fedids.core.authors import PROGRAM
from fedids.outputs.response.actions import POLICY, Action, ActionEvent, EventName
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import ApprovalRule, ResponsePolicy
from fedids.outputs.response.proposals import ProposedAction
from fedids.outputs.response.store import ActionStore

_PROPOSAL_LIFE = timedelta(days=7)
# How long the policy leaves an address alone, once a person has turned down its block.
_OVERRULED_FOR = timedelta(days=30)
_BY_A_PERSON = ("declined", "undone")
FALSE_VERDICT = "its incident was marked false"


def approve(
    store: ActionStore, action: Action, now: datetime, author: str, reason: str, hours: float
) -> None:
    active = replace(action, state="active", expires=now + timedelta(hours=hours))
    store.save(active, ActionEvent(now, "approved", author, reason))


def end(
    store: ActionStore, action: Action, now: datetime, event: EventName, author: str, reason: str
) -> None:
    store.save(replace(action, state="ended", expires=now), ActionEvent(now, event, author, reason))


def expire(store: ActionStore, now: datetime) -> None:
    for action in store.overdue(now):
        end(store, action, action.expires, "expired", PROGRAM, "")


def note_popular(store: ActionStore, addresses: Iterable[str], site: SiteAddresses) -> None:
    for address in addresses:
        if not site.protects("block", ip_address(address)):
            store.set_note(f"popular {address}", True)


def consider(
    store: ActionStore, proposal: ProposedAction, site: SiteAddresses, policy: ResponsePolicy, now: datetime
) -> str | None:
    """Record the proposal, and let the policy approve it. Returns why not, if a rule matched in vain."""
    earlier = [action for action in store.actions(address=proposal.address) if action.kind == proposal.kind]
    if store.note(f"popular {proposal.address}"):
        proposal = replace(proposal, cautions=("Many hosts use it.", *proposal.cautions))
    if earlier and earlier[0].state != "ended":
        action = earlier[0]
    elif any(_settles(store, action, proposal, now) for action in earlier):
        return None
    else:
        action = _propose(store, proposal, len(earlier), now)
    if proposal.incident is None:
        return None
    store.add_ground(action.id, proposal.incident.id)
    updated = replace(
        action, incident=proposal.incident.id, reason=proposal.reason, cautions=proposal.cautions
    )
    if action.incident in (None, updated.incident):
        store.save(updated)
    if action.state != "proposed" or (rule := policy.rule_for(proposal)) is None:
        return None
    if not (obstacle := _obstacle(store, proposal, rule, earlier, policy, now) or site.doubt):
        approve(store, updated, now, POLICY, str(rule), rule.hours)
    return obstacle


def _propose(store: ActionStore, proposal: ProposedAction, number: int, now: datetime) -> Action:
    kind, address = proposal.kind, proposal.address
    incident = proposal.incident.id if proposal.incident else None
    id = hashlib.sha256(f"{kind} {address} {incident} {number}".encode()).hexdigest()[:12]
    action = Action(
        id, kind, address, "proposed", now + _PROPOSAL_LIFE, incident, proposal.reason, proposal.cautions
    )
    store.save(action, ActionEvent(now, "proposed", PROGRAM, proposal.reason))
    return action


def _settles(store: ActionStore, ended: Action, proposal: ProposedAction, now: datetime) -> bool:
    """Whether an action that has ended has dealt with this already."""
    if proposal.incident is None:
        return now - ended.expires < _PROPOSAL_LIFE
    how = ended.history[-1].event
    return proposal.incident.id in store.grounds(ended.id) and (
        how in _BY_A_PERSON or (how == "expired" and proposal.incident.last <= ended.expires)
    )


def _obstacle(
    store: ActionStore,
    proposal: ProposedAction,
    rule: ApprovalRule,
    earlier: list[Action],
    policy: ResponsePolicy,
    now: datetime,
) -> str | None:
    endings = [action.history[-1] for action in earlier if now - action.expires < _OVERRULED_FOR]
    if proposal.cautions:
        return " ".join(proposal.cautions)
    if any(last.event in _BY_A_PERSON or last.reason == FALSE_VERDICT for last in endings):
        return "A person has turned down a block of this address."
    if proposal.incident and now - proposal.incident.last > timedelta(hours=rule.hours):
        return "The traffic is older than the block would be long."
    if store.approved_by_policy(now - timedelta(hours=1)) >= policy.blocks_per_hour:
        return f"The policy has reached its cap of {policy.blocks_per_hour} an hour."
    return None
