"""Changes the state of actions: proposing, approving and ending them.

The caller holds the transaction. It also passes the time, which lies in the past during a replay.
"""

import hashlib
from dataclasses import replace
from datetime import datetime, timedelta

from fedids.core.authors import PROGRAM
from fedids.core.times import in_words
from fedids.detection.incidents.families import SEVERITIES
from fedids.outputs.response import usage
from fedids.outputs.response.actions import POLICY, Action, ActionEvent, EventName, Ground
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import ApprovalRule, ResponsePolicy
from fedids.outputs.response.proposals import ProposedAction
from fedids.outputs.response.store import ActionStore

_PROPOSAL_LIFE = timedelta(days=7)
# Once a person has turned down an address's block, the policy leaves that address alone for this long.
_OVERRULED_FOR = timedelta(days=30)
_BY_A_PERSON = ("declined", "undone")
FALSE_VERDICT = "its incident was marked false"
UNLISTED = "the address is no longer listed"
_RANK_OF_A_LISTING = 100


def approve(
    store: ActionStore, action: Action, now: datetime, author: str, reason: str, hours: float
) -> None:
    """Make a proposal active, or change when an active action ends."""
    active = replace(action, state="active", expires=now + timedelta(hours=hours))
    if action.state == "active":
        until = f"until {in_words(active.expires)}"
        store.save(active, ActionEvent(now, "changed", author, f"{until}, {reason}" if reason else until))
    else:
        store.save(active, ActionEvent(now, "approved", author, reason))


def end(
    store: ActionStore, action: Action, now: datetime, event: EventName, author: str, reason: str
) -> None:
    store.save(replace(action, state="ended", expires=now), ActionEvent(now, event, author, reason))


def expire(store: ActionStore, now: datetime) -> None:
    for action in store.overdue(now):
        end(store, action, action.expires, "expired", PROGRAM, "")


def lose_ground(store: ActionStore, id: str, incident: str | None, why: str, now: datetime) -> None:
    """Take a ground from an open action, which is withdrawn if it has no other."""
    store.lose_ground(id, incident, why)
    if action := store.action(id):
        if action.grounds[0].lost:
            end(store, action, now, "withdrawn", PROGRAM, why)
        else:
            _follow_strongest_ground(store, action)


def consider(
    store: ActionStore, proposal: ProposedAction, site: SiteAddresses, policy: ResponsePolicy, now: datetime
) -> str | None:
    """Record the proposal, and let the policy approve it.

    If a rule matched but the action was not approved, return the reason.
    """
    earlier = [action for action in store.actions(address=proposal.address) if action.kind == proposal.kind]
    uses, incident = usage.noted(store, proposal.address), proposal.incident
    proposal = replace(proposal, cautions=(*uses.as_a_client(proposal), *proposal.cautions))
    rule, cautions = policy.rule_for(proposal), (*uses.cautions, *proposal.cautions)
    if earlier and earlier[0].state != "ended":
        action = earlier[0]
    elif any(_already_handled(store, action, proposal, now) for action in earlier):
        return None
    elif uses.rules_out_block(proposal):
        return " ".join(cautions) if rule else None
    else:
        action = _propose(store, proposal, len(earlier), now)
    ground = Ground(incident.id if incident else None, proposal.reason, proposal.cautions)
    store.save_ground(action.id, ground, _rank_of(proposal))
    action = _follow_strongest_ground(store, action)
    if action.state != "proposed" or rule is None:
        return None
    proposal = replace(proposal, cautions=cautions)
    if not (obstacle := _obstacle(store, proposal, rule, earlier, policy, now) or site.doubt):
        approve(store, action, now, POLICY, str(rule), rule.hours)
    return obstacle


def _rank_of(proposal: ProposedAction) -> int:
    """Rank a ground. The lowest rank has the fewest cautions, and among those the most severe incident."""
    if proposal.incident is None:
        return _RANK_OF_A_LISTING
    return len(proposal.cautions) * len(SEVERITIES) - SEVERITIES.index(proposal.incident.severity)


def _follow_strongest_ground(store: ActionStore, action: Action) -> Action:
    (ground,) = store.grounds(action.id, 1)
    cautions = tuple(dict.fromkeys((*usage.noted(store, action.address).cautions, *ground.cautions)))
    updated = replace(
        action, incident=ground.incident, reason=ground.reason or action.reason, cautions=cautions
    )
    if updated != action:
        store.save(updated)
    return updated


def _propose(store: ActionStore, proposal: ProposedAction, number: int, now: datetime) -> Action:
    kind, address = proposal.kind, proposal.address
    incident = proposal.incident.id if proposal.incident else None
    id = hashlib.sha256(f"{kind} {address} {incident} {number}".encode()).hexdigest()[:12]
    action = Action(
        id, kind, address, "proposed", now + _PROPOSAL_LIFE, incident, proposal.reason, proposal.cautions
    )
    store.save(action, ActionEvent(now, "proposed", PROGRAM, proposal.reason))
    return action


def _already_handled(store: ActionStore, ended: Action, proposal: ProposedAction, now: datetime) -> bool:
    """Return whether an action that has ended has already dealt with this proposal."""
    how = ended.history[-1].event
    if proposal.incident is None:
        is_final = how != "withdrawn" or ended.history[-1].reason == FALSE_VERDICT
        return is_final and now - ended.expires < _PROPOSAL_LIFE
    return store.has_ground(ended.id, proposal.incident.id) and (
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
    """Return why the policy may not approve a proposal that its rule matches, if there is a reason."""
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
