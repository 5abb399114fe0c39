"""The single entry point to response, for the commands, the console and a running detector."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path
from typing import Self

from fedids.core.authors import PROGRAM
from fedids.core.errors import FedidsError
from fedids.core.times import in_words
from fedids.detection.incidents.incident import Incident
from fedids.detection.store.database import Store
from fedids.outputs.response import decisions, usage
from fedids.outputs.response.actions import (
    DEFAULT_HOURS,
    MOST_HOURS,
    POLICY,
    Action,
    ActionEvent,
    EventName,
    Kind,
    State,
)
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import ResponsePolicy, read_policy
from fedids.outputs.response.proposals import ProposedAction, proposals_of, proposals_of_listings
from fedids.outputs.response.store import ActionStore
from fedids.outputs.response.usage import Usage

_ENFORCER_SILENCE = timedelta(minutes=1)
# The same approval from the same person within this time was sent twice.
_REPEAT = timedelta(minutes=1)
_BATCH = 250


class Responder:
    """Lists, approves and ends a state folder's actions.

    A responder belongs to one thread. Any number of them, in any processes, may share a folder.
    """

    def __init__(
        self,
        state: Path,
        site: Callable[[], SiteAddresses],
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.incidents, self._read_site, self.clock = Store(state), site, clock
        self.store = ActionStore(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.incidents:  # leaving the block closes it, even if the other fails to close
            self.store.close()

    def site(self) -> SiteAddresses:
        home = tuple(ip_network(text, strict=False) for text in self.incidents.note("home") or ())
        return replace(self._read_site(), home=home)

    def refresh(self) -> str | None:
        """Bring the actions up to date. Return the problem that hinders proposals or the policy, if any.

        Even then, actions still expire, and a false verdict still removes their ground.
        """
        if self.store.read_only:
            return None
        self._expire()
        try:
            site, policy, problem = self._settings()
        except (FedidsError, OSError) as error:
            self._end_lapsed()
            return f"nothing is proposed or approved until this is fixed: {error}"
        self._withdraw_protected(site)
        # New grounds come before lost ones, so that an action never ends while something calls for it.
        uses, listed = Usage(self.incidents), self.store.listings()
        listings = {one.address: one for one in proposals_of_listings(site)}
        news = [one for address, one in listings.items() if listed.get(address, ("", ""))[1] != one.reason]
        if news:
            self._consider(news, (), site, policy, uses)
        self._process_changes(site, policy, uses)
        self._process_verdicts(self._new_verdicts(), site, policy, uses)
        if listed.keys() - listings.keys():
            self._unlist(listings)
        return problem

    def actions(
        self,
        state: State | None = None,
        address: str | None = None,
        incident: str | None = None,
        limit: int = -1,
        offset: int = 0,
    ) -> list[Action]:
        """List actions as `ActionStore.actions` does. `incident` matches any of an action's grounds.

        Expiries and false verdicts are applied first, and so is any new verdict on that `incident`.
        """
        if (verdicts := self._end_lapsed()) and incident in verdicts:
            with suppress(FedidsError, OSError):  # a refresh reports it
                site, policy, _ = self._settings()
                self._process_verdicts([str(incident)], site, policy, Usage(self.incidents))
        return self.store.actions(state, address, incident, limit, offset)

    def counts(self) -> dict[State, int]:
        self._end_lapsed()
        return self.store.counts()

    def decisions(self, limit: int) -> tuple[list[tuple[Action, ActionEvent]], int]:
        """Return the latest decisions on actions, and the number of all decisions."""
        self._end_lapsed()
        return self.store.decisions(limit), self.store.count_decisions()

    def action(self, id: str) -> Action:
        self._end_lapsed()
        if action := self.store.action(id.strip().lower()):
            return action
        raise FedidsError(f"{self.incidents.folder} has no action {id}")

    def approve(self, id: str, author: str, reason: str = "", hours: float | None = None) -> Action:
        """Make a proposal active. With `hours`, an action that is already active ends that long from now."""
        length, site = DEFAULT_HOURS if hours is None else hours, self.site()
        if not 0 < length <= MOST_HOURS:
            raise FedidsError(f"an action must last more than 0 hours, and at most {MOST_HOURS:,.0f}")
        self.refresh()
        with self.store.transaction():
            action = self._open(id)
            if action.state == "active" and hours is None:
                raise FedidsError(
                    f"action {action.id} is active already, until {in_words(action.expires)}. "
                    "To change that, give its hours."
                )
            if protection := site.protects(action.kind, action.address):
                raise FedidsError(protection)
            last, now = action.history[-1], self.clock()
            is_the_same = abs(action.expires - last.time - timedelta(hours=length)) < timedelta(seconds=1)
            if not (is_the_same and last.author == _person(author) and now - last.time < _REPEAT):
                decisions.approve(self.store, action, now, _person(author), reason, length)
        return self.action(id)

    def undo(self, id: str, author: str, reason: str = "") -> Action:
        """End an active action, or decline a proposal."""
        self.refresh()
        with self.store.transaction():
            action = self._open(id)
            event: EventName = "undone" if action.state == "active" else "declined"
            decisions.end(self.store, action, self.clock(), event, _person(author), reason)
        return self.action(id)

    def enforcers(self) -> dict[str, str | None]:
        """Return the enforcers that have reported lately, each with its last failure or None."""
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
            raise FedidsError(f"action {action.id} has ended: {last.event} on {in_words(last.time)}")
        return action

    def _settings(self) -> tuple[SiteAddresses, ResponsePolicy, str | None]:
        """Return the site's addresses, its policy, and any problem that keeps the policy from approving."""
        site = self.site()
        try:
            policy = read_policy(self.incidents.folder)
            problem = site.doubt if policy.approve else None
        except (FedidsError, OSError) as error:
            policy = ResponsePolicy(tenant=self.store.note("tenant"))
            problem = f"the policy approves nothing until this is fixed: {error}"
        return replace(site, tenant=policy.tenant), policy, problem

    def _expire(self) -> None:
        if self.store.overdue(self.clock()):
            with self.store.transaction():
                decisions.expire(self.store, self.clock())

    def _end_lapsed(self) -> dict[str, str | None]:
        """End the actions that are overdue or rest only on false incidents. Return the other new verdicts.

        This needs no settings, and takes the lock only if there is something to do.
        """
        if self.store.read_only:
            return {}
        self._expire()
        verdicts = self._new_verdicts()
        if false := {id: verdict for id, verdict in verdicts.items() if verdict == "false"}:
            with self.store.transaction():
                for incident, action, *_ in self.store.resting_on(false):
                    decisions.lose_ground(self.store, action, incident, decisions.FALSE_VERDICT, self.clock())
                self.store.set_verdicts(false)
        return {id: verdict for id, verdict in verdicts.items() if id not in false}

    def _new_verdicts(self) -> dict[str, str | None]:
        """Return the verdicts that the actions do not reflect yet, with None for one that was taken back."""
        seen = self.store.verdicts()
        given = dict(self.incidents.run("SELECT id, verdict FROM incidents WHERE verdict NOTNULL"))
        return {id: given.get(id) for id, _ in sorted(given.items() ^ seen.items())}

    def _process_changes(self, site: SiteAddresses, policy: ResponsePolicy, uses: Usage) -> None:
        """Reconsider the incidents that have changed since the last call.

        All incidents are reconsidered if the networks, the allowlist or the policy have changed, or the state
        is new.
        """
        basis = hashlib.sha256(repr((site.internal, site.home, site.allowed, policy)).encode()).hexdigest()
        if basis != self.store.note("basis") or (self.store.note("cursor") or 0) > self.incidents.cursor:
            with self.store.transaction():
                self.store.set_note("basis", basis)
                self.store.set_note("cursor", 0)
        while basis == self.store.note("basis"):
            # Small batches keep a person's decision from waiting for all of them.
            cursor = self.store.note("cursor")
            changed, after = self.incidents.changed_since(cursor, _BATCH)
            if not changed:
                return
            self._reconsider(changed, site, policy, uses)
            with self.store.transaction():  # another process may have got further, or started again
                if (basis, cursor) == (self.store.note("basis"), self.store.note("cursor")):
                    self.store.set_note("cursor", after)

    def _process_verdicts(
        self, ids: Iterable[str], site: SiteAddresses, policy: ResponsePolicy, uses: Usage
    ) -> None:
        found = {id: self.incidents.incident(id) for id in ids}
        if judged := list(filter(None, found.values())):
            self._reconsider(judged, site, policy, uses)
        if gone := [id for id, incident in found.items() if not incident]:
            self.store.set_verdicts(dict.fromkeys(gone))

    def _reconsider(
        self, incidents: Sequence[Incident], site: SiteAddresses, policy: ResponsePolicy, uses: Usage
    ) -> None:
        proposals = [p for one in incidents if one.verdict != "false" for p in proposals_of(one, site)]
        self._consider(proposals, incidents, site, policy, uses)

    def _consider(
        self,
        proposals: Sequence[ProposedAction],
        incidents: Sequence[Incident],
        site: SiteAddresses,
        policy: ResponsePolicy,
        uses: Usage,
    ) -> None:
        """Record the proposals, and remove these incidents as grounds where they no longer hold."""
        # The detector's tables are slow to read, so that is done before the lock is taken.
        found = uses.of({one.address for one in proposals if self._needs_usage(one, policy)})
        by_id = {incident.id: incident for incident in incidents}
        called_for = {(one.incident and one.incident.id, one.kind, one.address) for one in proposals}
        with self.store.transaction():
            usage.note(self.store, found)
            for incident in incidents:
                usage.note_popular(self.store, incident, site)
            for proposal in proposals:
                decisions.consider(self.store, proposal, site, policy, self.clock())
            seen = self.store.verdicts(by_id)
            for id, action, kind, address in self.store.resting_on(by_id):
                if (id, kind, address) not in called_for and (
                    why := _why_lost(by_id[id], kind, address, site, seen.get(id))
                ):
                    decisions.lose_ground(self.store, action, id, why, self.clock())
            self.store.set_verdicts({id: incident.verdict for id, incident in by_id.items()})

    def _needs_usage(self, proposal: ProposedAction, policy: ResponsePolicy) -> bool:
        """Return whether to read the address's uses: if they are unknown or stale, or the policy is about to
        act.
        """
        if proposal.kind != "block":
            return False
        if (uses := usage.noted(self.store, proposal.address)).is_stale:
            return True
        has_cautions = proposal.cautions or uses.cautions or uses.as_a_client(proposal)
        may_approve = not has_cautions and policy.rule_for(proposal)
        return bool(may_approve and not self.store.actions("active", proposal.address))

    def _unlist(self, listed: Collection[str]) -> None:
        """Remove the listing as a ground for each address that is no longer in `listed`.

        An active action whose only ground is the listing stays. The person who approved it chose its length,
        which is often longer than the listing's.
        """
        with self.store.transaction():
            for address, (id, _) in self.store.listings().items():
                action = None if address in listed else self.store.action(id)
                if action and not (action.state == "active" and len(action.grounds) == 1):
                    decisions.lose_ground(self.store, id, None, decisions.UNLISTED, self.clock())

    def _withdraw_protected(self, site: SiteAddresses) -> None:
        guards = repr((site.internal, site.home, site.allowed, site.parties, site.tenant))
        if guards == self.store.note("guards"):
            return
        with self.store.transaction():
            for id, kind, address in self.store.open_subjects():
                if (protection := site.protects(kind, address)) and (action := self.store.action(id)):
                    decisions.end(self.store, action, self.clock(), "withdrawn", PROGRAM, protection)
            self.store.set_note("guards", guards)
            self.store.set_note("tenant", site.tenant)


def _why_lost(
    incident: Incident, kind: Kind, address: str, site: SiteAddresses, verdict_before: str | None
) -> str | None:
    """Return why an incident that no longer calls for an action has stopped being its ground, or None.

    Often it has not: stronger evidence on other peers can crowd an attacker out of an incident, and that
    clears nobody.
    """
    if incident.verdict == "false":
        return decisions.FALSE_VERDICT
    if verdict_before == "true" and incident.verdict is None:
        return "its incident's true verdict was taken back"
    # An address that a device has left may be given to another, which an isolation would cut off.
    if kind == "isolate" and incident.mac and address != incident.host:
        return "its device has left it"
    return site.protects(kind, address, incident)


def _person(author: str) -> str:
    """Return the name to record for an author. A user who is named like the program must not pass for it."""
    if not author.strip():
        raise FedidsError("a decision needs its author's name")
    return f"user {author}" if author in (PROGRAM, POLICY) else author
