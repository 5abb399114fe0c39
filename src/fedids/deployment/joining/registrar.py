"""The coordinator's side of joining by invitation and of renewing.

It carries the requests, approvals and welcomes that operators can also pass as files, and `membership`
checks them in the same way.
"""

import logging
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedids.core.records import Refused, require
from fedids.core.versioned import read_if_present
from fedids.deployment.folders import COORDINATOR, federation_settings
from fedids.deployment.joining import membership
from fedids.deployment.joining.certificates import credentials_of
from fedids.deployment.joining.enrolment import (
    Applicant,
    Applicants,
    Application,
    Approvals,
    Reply,
    Request,
    genesis_of,
    has_joined,
)
from fedids.deployment.joining.invitations import INVITE_AGAIN, InvitationRecord, records_of
from fedids.deployment.running.status import StatusWriter
from fedids.federation.transports import flare
from fedids.federation.transports.flare.posts import Post
from fedids.ledger.entries import Approval
from fedids.secagg.signed import Signed

if TYPE_CHECKING:
    from fedids.federation.transports.flare.server import FlareTransport

_LOG = logging.getLogger("fedids")


class UsedInvitation(Application):
    """The keys that an invitation was first used with, and the keepers' approvals of them so far."""

    serial: str
    approvals: tuple[Signed, ...] = ()


class Registrar:
    """Answers the requests of parties that join, approve or renew.

    It keeps nothing in memory, so invitations can be made, and the coordinator restarted, at any time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()

    def answer(self, post: Post) -> bytes:
        topics = {
            "join": self._join,
            "renew": self._renew,
            "applicants": self._list,
            "approve": self._approve,
        }
        require(post.topic in topics, "it does not know this request. Install the same release on both.")
        with self._lock:
            return topics[post.topic](post)

    def missing_founders(self) -> list[str]:
        settings, asking = federation_settings(self._folder), self._requests()
        return [name for name in (*settings.keepers, *settings.sites) if name not in asking]

    def _join(self, post: Post) -> bytes:
        record = next((r for r in records_of(self._folder).values() if r.serial == str(post.serial)), None)
        if not record:
            raise Refused("this invitation was withdrawn, or a newer one has replaced it")
        requests = Application.from_bytes(post.body).requests
        asked = [(request.role, request.party.name) for request in requests]
        require(asked == list(record.holds.parties.items()), f"this invitation is for {record.holds}")
        for request in requests:
            membership.check_request(self._folder, request)
        used = self._used(record) or self._use(record, requests)
        require(
            [request.party for request in used.requests] == [request.party for request in requests],
            "this invitation was used already, with other keys. Unless that was you, in another folder, "
            "someone has a copy: tell the coordinator's operator, who can cancel it with a new one.",
        )
        return self._reply(record, used).to_bytes()

    def _use(self, record: InvitationRecord, requests: tuple[Request, ...]) -> UsedInvitation:
        require(
            datetime.now(UTC) < record.expires,
            f"this invitation expired on {record.expires:%Y-%m-%d}. Ask its operator for a new one.",
        )
        if has_joined(self._folder):
            membership.admissions(self._folder, requests, record.replacing)  # such as a name that is taken
        used = UsedInvitation(requests=requests, serial=record.serial)
        used.write(self._path(record))
        _LOG.info(
            "%s has used its invitation, with the fingerprint %s", record.organisation, used.fingerprint
        )
        return used

    def _reply(self, record: InvitationRecord, used: UsedInvitation) -> Reply:
        if not has_joined(self._folder):
            if missing := self.missing_founders():
                return Reply(waiting=f"{', '.join(missing)} to join")
            settings, asking = federation_settings(self._folder), self._requests()
            membership.found(self._folder, [asking[name] for name in (*settings.keepers, *settings.sites)])
        charter = membership.members_of(self._folder).chain.charter
        approvals = [one for one in used.approvals if one.sender in charter.keepers_by_name]
        approvers = self._approvers(record, used) & charter.keepers_by_name.keys()
        if self._changes(record, used) and len(approvers) < charter.quorum:
            return Reply(
                waiting=f"the approval of {charter.quorum} keepers, of which it has {len(approvers)}"
            )
        return Reply(welcomes=membership.admit(self._folder, used.requests, approvals, record.replacing))

    def _renew(self, post: Post) -> bytes:
        request = Request.from_bytes(post.body)
        membership.check_request(self._folder, request)
        require(
            has_joined(self._folder)
            and post.sender == request.party.name
            and request.party in membership.members_of(self._folder),
            f"{post.sender} is not a member with these keys",
        )
        _LOG.info("renewing the certificate of %s", post.sender)
        return membership.admit(self._folder, [request])[0].to_bytes()

    def _list(self, post: Post) -> bytes:
        """List the applicants that wait for this keeper's approval."""
        self._require_keeper(post)
        applicants = []
        for record, used in self._answered():
            try:
                waits = self._changes(record, used) and post.sender not in self._approvers(record, used)
            except Refused:
                continue  # it has been revoked since, or can no longer be admitted
            if waits:
                facts = {"organisation": record.organisation, "replacing": record.replacing}
                applicants.append(Applicant(requests=used.requests, **facts))
        return Applicants(applicants=tuple(applicants)).to_bytes()

    def _approve(self, post: Post) -> bytes:
        self._require_keeper(post)
        given = Approvals.from_bytes(post.body)
        found = [pair for pair in self._answered() if pair[0].organisation == given.organisation]
        require(found, f"{given.organisation} does not ask to join")
        (record, used), charter = found[0], membership.members_of(self._folder).chain.charter
        for approval in given.approvals:
            approval.verify(charter.keepers_by_name[post.sender], genesis_of(self._folder).charter.id)
        require(
            [approval.read(Approval) for approval in given.approvals] == self._changes(record, used),
            "that is not what waits for approval. If the keepers have changed, let this one catch up first.",
        )
        others = [approval for approval in used.approvals if approval.sender != post.sender]
        used.model_copy(update={"approvals": (*others, *given.approvals)}).write(self._path(record))
        return b""

    def _require_keeper(self, post: Post) -> None:
        require(
            has_joined(self._folder)
            and post.sender in membership.members_of(self._folder).chain.charter.keepers_by_name,
            f"{post.sender} is not a keeper",
        )

    def _changes(self, record: InvitationRecord, used: UsedInvitation) -> list[Approval]:
        return [one.approval for one in membership.admissions(self._folder, used.requests, record.replacing)]

    def _approvers(self, record: InvitationRecord, used: UsedInvitation) -> set[str]:
        given, wanted = {(a.sender, a.read(Approval)) for a in used.approvals}, self._changes(record, used)
        return {sender for sender, _ in given if all((sender, change) in given for change in wanted)}

    def _requests(self) -> dict[str, Request]:
        return {request.party.name: request for _, used in self._answered() for request in used.requests}

    def _answered(self) -> list[tuple[InvitationRecord, UsedInvitation]]:
        return [
            (record, used) for record in records_of(self._folder).values() if (used := self._used(record))
        ]

    def _used(self, record: InvitationRecord) -> UsedInvitation | None:
        used = read_if_present(self._path(record), UsedInvitation, INVITE_AGAIN)
        return used if used and used.serial == record.serial else None

    def _path(self, record: InvitationRecord) -> Path:
        return self._folder / f"invitations/{record.organisation}.used"


def listen(folder: Path) -> "FlareTransport":
    binding = federation_settings(folder).binding
    transport = flare.listen(folder / "flare", binding, credentials_of(folder), Registrar(folder).answer)
    _LOG.info("listening on %s", binding)
    return transport


def await_founders(folder: Path) -> "FlareTransport | None":
    """If founders are invited and have not all joined, listen until they have."""
    if has_joined(folder) or not records_of(folder):
        return None
    with closing(StatusWriter(folder, COORDINATOR, COORDINATOR)) as status_writer:
        transport = listen(folder)
        while not has_joined(folder):
            if missing := tuple(Registrar(folder).missing_founders()):
                status_writer.report(activity=f"waiting for {', '.join(missing)} to join", missing=missing)
            time.sleep(0.5)
    return transport
