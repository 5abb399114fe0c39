"""The one entry to response, for the commands, the console and a running detector."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Self

from fedids.core.authors import PROGRAM
from fedids.core.errors import FedidsError
from fedids.detection.incidents import Incident
from fedids.detection.store import Store
from fedids.outputs.response import decisions
from fedids.outputs.response.actions import DEFAULT_HOURS, MOST_HOURS, POLICY, Action
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import ResponsePolicy, read_policy
from fedids.outputs.response.popularity import popular_in_incident, popular_in_traffic
from fedids.outputs.response.proposals import ProposedAction, proposals_of, proposals_of_listings
from fedids.outputs.response.store import ActionStore

_ENFORCER_SILENCE = timedelta(minutes=1)


class Responder:
    """For one thread. Any number of them, in any processes, may share a state folder."""

    def __init__(
        self,
        state: Path,
        site: Callable[[], SiteAddresses],
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.incidents, self._read_site, self.clock = Store(state), site, clock
        self.store = ActionStore(state)
        self.actions, self.counts = self.store.actions, self.store.counts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.incidents, closing(self.store):
            pass

    def site(self) -> SiteAddresses:
        home = tuple(ip_network(text, strict=False) for text in self.incidents.note("home") or ())
        return replace(self._read_site(), home=home)

    def refresh(self) -> str | None:
        """Bring the actions up to date. Returns what hinders proposals or the policy, if anything does.

        Whatever that is, actions still expire, and a false verdict still withdraws them.
        """
        with self.store.transaction():
            decisions.expire(self.store, self.clock())
            false = self._withdraw_false()
        try:
            site = self.site()
        except (FedidsError, OSError) as error:
            return f"nothing is proposed or approved until this is mended: {error}"
        try:
            policy, problem = read_policy(self.incidents.folder), site.doubt
        except (FedidsError, OSError) as error:
            policy = ResponsePolicy(tenant=self.store.note("tenant"))
            problem = f"the policy approves nothing until this is mended: {error}"
        else:
            problem = problem if policy.approve else None
        site = replace(site, tenant=policy.tenant)
        # An action that no longer holds must end before another incident can become its ground.
        with self.store.transaction():
            self._withdraw_protected(site)
        self._take_in_changes(site, policy)
        with self.store.transaction():
            aside = set(self.store.note("aside") or ())
            self.store.set_note("aside", sorted(aside & false))
            reopened = filter(None, map(self.incidents.incident, sorted(aside - false)))
            self._consider(reopened, site, policy, listings=True)
        return problem

    def action(self, id: str) -> Action:
        if action := self.store.action(id.strip().lower()):
            return action
        raise FedidsError(f"{self.incidents.folder} has no action {id}")

    def approve(self, id: str, author: str, reason: str = "", hours: float | None = None) -> Action:
        hours, site = DEFAULT_HOURS if hours is None else hours, self.site()
        if not 0 < hours <= MOST_HOURS:
            raise FedidsError(f"an action must last more than 0 hours, and at most {MOST_HOURS:,.0f}")
        self.refresh()
        with self.store.transaction():
            action = self._open(id)
            if action.state == "active":
                raise FedidsError(
                    f"action {action.id} is active already, until {action.expires:%Y-%m-%d %H:%M} UTC"
                )
            if protection := site.protects(action.kind, ip_address(action.address)):
                raise FedidsError(protection)
            decisions.approve(self.store, action, self.clock(), _person(author), reason, hours)
        return self.action(id)

    def undo(self, id: str, author: str, reason: str = "") -> Action:
        """End an active action, or decline a proposal."""
        self.refresh()
        with self.store.transaction():
            action = self._open(id)
            if action.state == "active":
                decisions.end(self.store, action, self.clock(), "undone", _person(author), reason)
            else:
                decisions.end(self.store, action, self.clock(), "declined", _person(author), reason)
        return self.action(id)

    def enforcers(self) -> dict[str, str | None]:
        """Those that are at work, each with its last failure or None."""
        since = (self.clock() - _ENFORCER_SILENCE).timestamp()
        reports = self.store.note("enforcers") or {}
        return {name: failure for name, (time, failure) in reports.items() if time >= since}

    def report(self, enforcer: str, failure: str | None) -> None:
        with self.store.transaction():
            reports = self.store.note("enforcers") or {}
            self.store.set_note("enforcers", {**reports, enforcer: [self.clock().timestamp(), failure]})

    def _open(self, id: str) -> Action:
        action = self.action(id)
        if action.state == "ended":
            last = action.history[-1]
            raise FedidsError(f"action {action.id} has ended: {last.event} on {last.time:%Y-%m-%d %H:%M} UTC")
        return action

    def _take_in_changes(self, site: SiteAddresses, policy: ResponsePolicy) -> None:
        """Other networks, another policy or a state begun anew call for a new look at every incident."""
        basis = hashlib.sha256(repr((site.internal, site.home, site.allowed, policy)).encode()).hexdigest()
        with self.store.transaction():
            if basis != self.store.note("basis") or (self.store.note("cursor") or 0) > self.incidents.cursor:
                self.store.set_note("basis", basis)
                self.store.set_note("cursor", 0)
        while True:
            with self.store.transaction():  # in batches, so that a person's decision does not wait for all
                changed, cursor = self.incidents.changed_since(self.store.note("cursor"))
                if not changed or basis != self.store.note("basis"):
                    return
                self._consider(changed, site, policy)
                self.store.set_note("cursor", cursor)

    def _consider(
        self,
        incidents: Iterable[Incident],
        site: SiteAddresses,
        policy: ResponsePolicy,
        listings: bool = False,
    ) -> None:
        proposals, false = list[ProposedAction](), []
        for incident in incidents:
            decisions.note_popular(self.store, popular_in_incident(incident), site)
            if incident.mac:
                self._withdraw_left_behind(incident)
            if incident.verdict != "false":
                proposals += proposals_of(incident, site)
            elif any(proposals_of(incident, site)):
                false.append(incident.id)
        proposals += proposals_of_listings(site) if listings else []
        undecided = {one.address for one in proposals if self._needs_usage(one, policy)}
        decisions.note_popular(self.store, popular_in_traffic(self.incidents, undecided), site)
        for proposal in proposals:
            decisions.consider(self.store, proposal, site, policy, self.clock())
        self._set_aside(false)

    def _needs_usage(self, proposal: ProposedAction, policy: ResponsePolicy) -> bool:
        """Reading the detector's usage is slow, so it waits for a new address or for the policy to act."""
        latest = self.actions(address=proposal.address, limit=1)
        may_approve = bool(policy.rule_for(proposal)) and not proposal.cautions
        return proposal.kind == "block" and (not latest or (may_approve and latest[0].state != "active"))

    def _set_aside(self, incidents: Iterable[str]) -> None:
        """These are considered again as soon as they are not marked false."""
        self.store.set_note("aside", sorted({*(self.store.note("aside") or ()), *incidents}))

    def _withdraw_false(self) -> set[str]:
        false = {id for (id,) in self.incidents.run("SELECT id FROM incidents WHERE verdict = 'false'")}
        withdrawn = self.store.resting_on(false)
        for action in withdrawn:
            decisions.end(self.store, action, self.clock(), "withdrawn", PROGRAM, decisions.FALSE_VERDICT)
        self._set_aside(incident for action in withdrawn for incident in self.store.grounds(action.id))
        return false

    def _withdraw_left_behind(self, incident: Incident) -> None:
        """An address that a device has left may be given to another, which an isolation would cut off."""
        for action in self.store.resting_on({incident.id}):
            if action.kind == "isolate" and action.address != incident.host:
                decisions.end(
                    self.store, action, self.clock(), "withdrawn", PROGRAM, "its device has left it"
                )

    def _withdraw_protected(self, site: SiteAddresses) -> None:
        guards = repr((site.internal, site.home, site.allowed, site.parties, site.tenant))
        if guards != self.store.note("guards"):
            for action in (*self.actions("active"), *self.actions("proposed")):
                incident = self.incidents.incident(action.incident) if action.incident else None
                if protection := site.protects(action.kind, ip_address(action.address), incident):
                    decisions.end(self.store, action, self.clock(), "withdrawn", PROGRAM, protection)
            self.store.set_note("guards", guards)
            self.store.set_note("tenant", site.tenant)


def _person(author: str) -> str:
    """A user who happens to be named like the program must not pass for it."""
    if not author.strip():
        raise FedidsError("a decision needs its author's name")
    return f"user {author}" if author in (PROGRAM, POLICY) else author
