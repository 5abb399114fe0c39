"""The coordinator as a service: it trains when that is due, changes members, and hands models out."""

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.core.times import in_words, utc
from fedids.deployment.folders import COORDINATOR, federation_settings
from fedids.deployment.investigating import REQUEST_FILE, requested_investigation
from fedids.deployment.joining.enrolment import PendingAmendment, genesis_of, read_file
from fedids.deployment.joining.membership import approvals_for, check_rules, members_of, pending_changes
from fedids.deployment.running.participation import StandingReports
from fedids.deployment.running.retry import GracePeriod
from fedids.deployment.running.scheduler import next_training
from fedids.deployment.running.status import StatusWriter, describe
from fedids.deployment.running.uplink import parent_charter
from fedids.federation.coordinator import Coordinator
from fedids.federation.history import RoundRecord
from fedids.federation.transports import Transport
from fedids.intelligence.exchange.correlator import exchange
from fedids.ledger.charter import VERSION
from fedids.ledger.contracts import openings
from fedids.ledger.entries import Handover, Investigation, Proposal, Upgrade
from fedids.models.file import save_model
from fedids.models.model import Model
from fedids.secagg.signed import Signed

MODEL_FILE = "model.safetensors"

_REDELIVERY_CHECKS = 10
_MUST_UPGRADE = f"the ledger must be upgraded to version {VERSION}"


class ConnectedTransport(Transport, Protocol):
    def connected(self) -> set[str]:
        """Return the parties that could be asked now."""


class DeployedCoordinator:
    """Runs the coordinator role from its folder, going on from wherever it last stopped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = federation_settings(folder)
        self._genesis = genesis_of(folder)
        charter = self._genesis.charter
        check_rules(folder, self.settings)
        parent = parent_charter(folder, self.settings)
        if (parent and parent.id) != (charter.parent_charter and charter.parent_charter.id):
            raise FedidsError(
                f"{folder / 'coordinator.toml'}: the parent was fixed at the founding. Restore `parent`."
            )
        self.status_writer = StatusWriter(folder, COORDINATOR, COORDINATOR)
        self.parties = {party.name for party in (*charter.keepers, *self._genesis.founders)}
        self._due_since: float | None = None
        self._sightings_due_since: float | None = None
        self._published = 0
        self._standings = StandingReports()
        self._offer_after: dict[str, float] = {}
        self._housekeeping_after = self._sightings_after = 0.0

    def attach(
        self, network: ConnectedTransport, bar: Callable[[Collection[str]], None] = lambda _: None
    ) -> None:
        """Begin to use a network.

        `bar` shuts revoked sites out of it, though the ledger refuses them anyway.
        """
        self._network, self._bar, timing = network, bar, self.settings.timing
        self._grace = GracePeriod(
            network.connected, self.status_writer, timing.grace_seconds, timing.answer_seconds
        )
        self.role = Coordinator(
            self.folder,
            self._genesis.charter,
            network,
            retry=self._grace,
            approvals=self._approvals,
            keeper_timeout=timing.answer_seconds,
            site_timeout=timing.answer_seconds,
        )
        self._note_members()

    def attend(self) -> bool:
        """Do whatever can be done now, and tell whether the coordinator is idle, with no training due."""
        if not self._settle():
            return False
        role = self.role
        if role.under_way:
            self._train()
        self._hand_out()
        due = next_training(self.folder, role.ledger, self.settings.timing.every_hours)
        investigating = requested_investigation(self.folder, role.chain.training)
        if not investigating and (due is None or due > time.time()):
            plan = f"at {in_words(utc(due))}" if due else "on request"
            self.status_writer.report(activity=f"idle; the next training begins {plan}")
            return True
        if not self._sites_are_in():
            return self._wait_for(role.chain.members.sites)
        if investigating:
            self._open_investigation()
        if role.under_way or not investigating:
            self._train()
        return False

    def _settle(self) -> bool:
        """Finish any block that was begun, and apply changes of members.

        Return False if too few keepers are up.
        """
        charter, role = self.role.charter, self.role
        self._housekeep_if_due()
        if len(charter.keepers_by_name.keys() & self._network.connected()) < charter.quorum:
            return self._wait_for(charter.keepers_by_name)
        size = len(role.ledger)
        role.found(self._genesis.founders)
        if len(role.ledger) > size:  # a restored coordinator may have caught up with changes of members
            self._note_members()
        if role.chain.version < VERSION:
            self._upgrade()
        while role.ledger.promised or role.chain.phase in ("committed", "judged", "stopped"):
            role.step(self._after_round)
        self._amend()
        return True

    def _approvals(self, wanted: Proposal | Investigation) -> tuple[Signed, ...]:
        if isinstance(wanted, Proposal):
            return approvals_for(self.folder, wanted)
        requested = requested_investigation(self.folder, wanted.training)
        return requested.approvals if requested else ()

    def _sites_are_in(self) -> bool:
        """Tell whether a training can start.

        A site that misses the start is out of the whole training, so this waits a while for all of them.
        """
        chain, now = self.role.chain, time.monotonic()
        members = chain.members.sites.keys() - chain.review.barred
        self._due_since = self._due_since or now
        present = len(members & self._network.connected())
        overdue = now - self._due_since > self.settings.timing.start_seconds
        fewest = openings.fewest_sites(chain, self.settings.training, {})
        return present == len(members) or (overdue and present >= fewest)

    def _wait_for(self, names: Collection[str]) -> bool:
        self.status_writer.report(
            activity=f"waiting for {', '.join(sorted(set(names) - self._network.connected()))}"
        )
        return False

    def _train(self) -> None:
        role, settings = self.role, self.settings
        if not role.under_way:
            self._open(None if settings.from_scratch else role.continuation(self.folder / MODEL_FILE))
        self._report_round()
        role.train(settings.training, settings.schedule, observer=self._after_round)
        self._due_since = None

    def _open(self, earlier: Model | None, investigation: Investigation | None = None) -> None:
        role, settings = self.role, self.settings
        self.status_writer.report(activity="opening a training", round=0, rounds=settings.training.rounds)
        if left_out := role.begin(settings.training, settings.schedule, earlier, investigation):
            self.status_writer.fail(f"training {role.chain.training} goes without {left_out}")

    def _open_investigation(self) -> None:
        """Open the requested investigation, or drop the request so that it does not hold up
        later trainings.
        """
        try:
            self._open(None, self.role.investigation())
        except FedidsError as error:
            if self.role.under_way:  # its block only waits for the keepers
                raise
            self._due_since = None
            self.status_writer.fail(
                f"the investigation did not open: {error}. Its approvals hold until the next training, so "
                "you can request it again."
            )
        (self.folder / REQUEST_FILE).unlink()

    def _after_round(self, record: RoundRecord) -> None:
        if record.void:
            self.status_writer.fail(f"round {record.round} was void: {record.void}")
        elif record.refused:
            reasons = "; ".join(f"{site}: {why}" for site, why in record.refused.items())
            self.status_writer.fail(f"round {record.round} went without {reasons}")
        self._report_round()
        self._amend()
        self._housekeep_if_due()

    def _report_round(self) -> None:
        chain, rounds = self.role.chain, self.role.chain.run.plan.training.rounds
        candidate = chain.run.plan.candidate
        self.status_writer.report(
            activity=f"investigating, with candidate {candidate}" if candidate else "training",
            training=chain.training,
            round=self._round(),
            rounds=rounds,
        )

    def _round(self) -> int:
        """Return the round's number, counted from the last restart."""
        run = self.role.chain.run
        return min(run.round - run.began, run.plan.training.rounds)

    def _housekeep_if_due(self) -> None:
        self._grace.notice_returns()
        if len(self.role.ledger) and time.monotonic() > self._housekeeping_after:
            self._housekeeping_after = time.monotonic() + self.settings.timing.check_seconds
            self._housekeeping()

    def _housekeeping(self) -> None:
        self.status_writer.warn_of_expiry()
        present = self.role.chain.members.sites.keys() & self._network.connected()
        # Sightings stay within a region.
        due = present and not self.role.chain.rules.regions and time.monotonic() > self._sightings_after
        if due and self._keepers_are_in():
            try:
                exchange(self.role, self.folder, present)
            except (FedidsError, OSError) as error:
                self.status_writer.fail(f"sightings were not exchanged: {describe(error)}")
            self._sightings_after = time.monotonic() + self.settings.timing.sightings_seconds
            self._sightings_due_since = None

    def _keepers_are_in(self) -> bool:
        """Tell whether an exchange of sightings can start.

        A keeper that misses one is left out for the day, so this waits a while for all of them.
        """
        now = time.monotonic()
        self._sightings_due_since = self._sightings_due_since or now
        overdue = now - self._sightings_due_since > self.settings.timing.grace_seconds
        return overdue or self.role.charter.keepers_by_name.keys() <= self._network.connected()

    def _upgrade(self) -> None:
        """Put the approved upgrade on the ledger, or raise an error.

        Nothing else can go on it before that.
        """
        promised = self.role.ledger.promised
        if promised and promised.chain.version < VERSION:
            raise FedidsError(
                "the earlier fedids stopped in the middle of a block, which keepers may have signed. Run "
                "every party with that release until the coordinator is idle, and then upgrade."
            )
        if promised:
            self.role.step()
        self._amend()
        if self.role.chain.version < VERSION:
            self.status_writer.report(activity="waiting for the keepers' approval of the upgrade")
            raise FedidsError(
                f"{_MUST_UPGRADE}. Each keeper's operator runs `fedids "
                "federation approve DIR --upgrade`. Then run: "
                f"fedids federation upgrade {self.folder} APPROVAL..."
            )
        if (self.status_writer.status.last_error or "").startswith(_MUST_UPGRADE):
            self.status_writer.report(last_error=None, last_error_at=None)

    def _amend(self) -> None:
        handover_waits = False
        for path in pending_changes(self.folder):
            change, chain = read_file(path, PendingAmendment).entry, self.role.chain
            if isinstance(change, Upgrade):
                done = chain.version >= change.version
            elif chain.version < VERSION or (isinstance(change, Handover) and self.role.under_way):
                handover_waits |= isinstance(change, Handover)
                continue
            elif isinstance(change, Handover):
                done = change.keepers == chain.charter.keepers
            else:
                enrolled = change.action == "enrol" and change.party in chain.members.sites.values()
                done = enrolled or change.party.signing in chain.members.revoked
            if not done:
                try:
                    self.role.ledger.draft(change, b"")
                except Refused as error:
                    if handover_waits:  # the new keeper may be among those that approved it
                        continue
                    self.status_writer.fail(f"the request to {change.purpose} was dropped: {error}")
                else:
                    self.role.amend(change)
            path.unlink()
            self._note_members()

    def _note_members(self) -> None:
        members = members_of(self.folder)
        self.parties = {*self.role.charter.keepers_by_name, *members.chain.members.sites}
        self._bar(members.revoked - self.parties)  # a keeper that leaves may have to sign its handover

    def _hand_out(self) -> None:
        """Keep the finished model, and offer it to each site that connects without it."""
        role, now = self.role, time.monotonic()
        if role.chain.phase != "closed":
            return
        if self._published != role.chain.training:
            result = role.result()
            if result.usable:
                save_model(result.model, self.folder / MODEL_FILE)
            else:
                self.status_writer.fail(f"training {role.chain.training} gave no model: {result.message}")
            self.status_writer.report(training=role.chain.training, round=self._round())
            self._published, self._offer_after = role.chain.training, {}
        connected, members = self._network.connected(), role.chain.members.sites.keys()
        self._standings.send(role, connected)
        if any(self._offer_after.get(site, 0) <= now for site in members & connected):
            lacking = set(role.deliver())
            self._offer_after = dict.fromkeys(members - lacking, float("inf"))
            if failed := sorted(lacking & connected & self._network.connected()):
                pause = _REDELIVERY_CHECKS * self.settings.timing.check_seconds
                self._offer_after |= dict.fromkeys(failed, now + pause)
                self.status_writer.fail(
                    f"{', '.join(failed)} did not take the model. Each one's status says why."
                )
