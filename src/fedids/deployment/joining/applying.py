"""The requests that members send to the registrar: joining by invitation, approving, and renewing."""

import glob
import math
import ssl
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import require
from fedids.core.storage import write_file
from fedids.deployment.folders import (
    UPLINK_TABLES,
    SiteChoices,
    create_party,
    party_settings,
    require_role,
    role_of,
    site_tables,
)
from fedids.deployment.joining import certificates, membership
from fedids.deployment.joining.by_files import check_welcome, keep_welcome, make_request
from fedids.deployment.joining.enrolment import (
    Applicant,
    Applicants,
    Application,
    Approvals,
    Reply,
    Welcome,
    genesis_of,
    has_joined,
)
from fedids.deployment.joining.invitations import WAITING_PERIOD, Invitation
from fedids.deployment.settings import SiteSettings
from fedids.federation.transports.flare.posts import Unreachable, post, post_as
from fedids.federation.transports.flare.tls import tls_context
from fedids.ledger import entries
from fedids.secagg.identity import Identity

_LONGEST_PAUSE = 10.0
_FIRST_CONTACT_SECONDS = 120  # the coordinator may just be starting


class Joiner:
    """Takes one organisation through joining.

    Every step can be repeated, so it may be stopped at any point.
    """

    def __init__(self, invitation: Invitation, folder: Path, choices: SiteChoices | None = None) -> None:
        """Make the folders and keys that are not there yet."""
        self.invitation, parties = invitation, invitation.holds.parties
        # A member that was set up by hand has a party's folder, and no organisation's around it.
        self.folders = [folder if role_of(folder) else folder / name for name in parties.values()]
        if datetime.now(UTC) > invitation.expires + WAITING_PERIOD:
            raise FedidsError(f"this invitation expired on {invitation.expires:%Y-%m-%d}. Ask for a new one.")
        if choices and (invitation.regions or not invitation.holds.site):
            raise FedidsError("this invitation is not for a site with logs. Leave out --logs and --epsilon.")
        self._context = _tls_context(invitation)
        root = invitation.root.encode()
        for own, (role, name) in zip(self.folders, parties.items(), strict=True):
            if not role_of(own):
                rest = _site_tables(invitation, choices) if role == "site" else ""
                create_party(own, role, name, invitation.address, root, rest)
            elif not _is_folder_of(own, role, name, root):
                raise FedidsError(f"{own} is another party's folder. Give this one another with --out.")
            elif role == "site" and choices:
                _check_unchanged(own, choices)
        self.application = Application(requests=tuple(map(make_request, self.folders)))

    def ask(self) -> Reply:
        # The address comes from the folder, where the operator may have corrected it.
        invitation, address = self.invitation, party_settings(self.folders[0]).address
        reply = Reply.from_bytes(post(address, self._context, "join", self.application.to_bytes()))
        if reply.waiting is None:
            require(len(reply.welcomes) == len(self.folders), "the coordinator's answer is incomplete")
            for folder, welcome in zip(self.folders, reply.welcomes, strict=True):
                same = (welcome.genesis, welcome.handovers)
                require(
                    same == (reply.welcomes[0].genesis, reply.welcomes[0].handovers),
                    "the coordinator gave the site and the keeper different charters",
                )
                require(
                    welcome.charter.coordinator.fingerprint == invitation.coordinator,
                    "the charter names another coordinator than the invitation does",
                )
                check_welcome(folder, welcome, "the coordinator's answer")
        return reply

    def wait(self, tell: Callable[[str], None]) -> tuple[Welcome, ...]:
        """Ask until the coordinator has the welcomes. `tell` is given each new reason to wait."""
        told, pause, give_up_at = "", 0.5, time.monotonic() + _FIRST_CONTACT_SECONDS
        while True:
            try:
                reply = self.ask()
                if reply.waiting is None:
                    return reply.welcomes
                reason, give_up_at = f"Waiting for {reply.waiting}.", math.inf
            except Unreachable as error:
                if time.monotonic() > give_up_at:
                    raise
                reason = f"Waiting, since {error}"
            if reason != told:
                tell(told := reason)
            time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))

    @property
    def is_member(self) -> bool:
        """Whether people have compared this federation's fingerprint before."""
        return all(has_joined(folder) for folder in self.folders)

    def accept(self, welcomes: Sequence[Welcome]) -> None:
        for folder, welcome in zip(self.folders, welcomes, strict=True):
            keep_welcome(folder, welcome)


def applicants(keeper: Path) -> tuple[Applicant, ...]:
    """Ask the coordinator which organisations wait for this keeper's approval."""
    require_role(keeper, "keeper")
    genesis_of(keeper)  # raises if it has not joined
    waiting = Applicants.from_bytes(_post_from(keeper, "applicants")).applicants
    for applicant in waiting:
        for request in applicant.requests:
            membership.check_request(keeper, request)
    return waiting


def approve_applicant(keeper: Path, applicant: Applicant, replacing: str | None = None) -> None:
    """Sign a keeper's approval of an applicant, and send it to the coordinator.

    Only the `replacing` that the operator typed is signed, so the coordinator cannot slip in a keeper's
    removal.
    """
    if applicant.replacing != replacing:
        asked = f"with --replace {applicant.replacing}" if applicant.replacing else "without --replace"
        raise FedidsError(
            f"{applicant.organisation} was invited to replace {applicant.replacing or 'no keeper'}. "
            f"If you agree, approve it {asked}."
        )
    identity, charter = Identity.load(keeper), genesis_of(keeper).charter
    changes = membership.admissions(keeper, applicant.requests, replacing)
    signed = tuple(entries.approve(identity, charter, change) for change in changes)
    _post_from(keeper, "approve", Approvals(organisation=applicant.organisation, approvals=signed).to_bytes())


def renew_if_due(folder: Path) -> bool:
    """Renew the party's certificate if it is due, and tell whether it was.

    The next connection uses the new certificate, so nothing has to restart.
    """
    if not certificates.is_due(folder):
        return False
    welcome = Welcome.from_bytes(_post_from(folder, "renew", make_request(folder).to_bytes()))
    certificates.install(folder, welcome.certificate.encode())
    return True


def _post_from(folder: Path, topic: str, body: bytes = b"") -> bytes:
    return post_as(certificates.credentials_of(folder), party_settings(folder).address, topic, body)


def _is_folder_of(folder: Path, role: str, name: str, root: bytes) -> bool:
    same_party = role_of(folder) == role and party_settings(folder).name == name
    return same_party and certificates.credentials_of(folder).root.read_bytes() == root


def _tls_context(invitation: Invitation) -> ssl.SSLContext:
    with tempfile.TemporaryDirectory(prefix="fedids-") as folder:  # `ssl` reads keys only from files
        credentials = certificates.credentials_of(Path(folder))
        write_file(credentials.root, invitation.root.encode(), durable=False)
        write_file(credentials.certificate, invitation.certificate.encode(), durable=False)
        certificates.save_key_for_secret(credentials.key, invitation.secret)
        try:
            return tls_context(credentials, serving=False)
        except ssl.SSLError:
            raise FedidsError("the invitation was damaged on its way. Ask for it again.") from None


def _site_tables(invitation: Invitation, choices: SiteChoices | None) -> str:
    if invitation.regions:
        return UPLINK_TABLES
    asked = invitation.epsilon or "off"
    if not choices:
        raise FedidsError(
            f"the site {invitation.holds.site} needs its logs, and the largest epsilon that it accepts. This "
            f"federation asks for {asked}. If you agree, add: --logs PATH --epsilon {asked}"
        )
    if choices.epsilon and choices.epsilon < (invitation.epsilon or float("inf")):
        raise FedidsError(
            f"this federation trains with epsilon {asked}, so a site that accepts only {choices.epsilon:g} "
            "would sit every training out. Agree on one with the coordinator's operator."
        )
    for pattern in choices.logs:
        if not (Path(pattern).exists() or glob.glob(pattern)):  # noqa: PTH207
            raise FedidsError(f"nothing matches {pattern}. Give --logs a file, a folder or a pattern.")
    return site_tables(invitation.epsilon, choices)


def _check_unchanged(folder: Path, choices: SiteChoices) -> None:
    settings = party_settings(folder)
    if not (
        isinstance(settings, SiteSettings)
        and choices == SiteChoices(settings.data.paths, settings.privacy.epsilon, settings.data.home)
    ):
        raise FedidsError(
            f"{folder / 'site.toml'} says otherwise. Edit it, and join without --logs and --epsilon."
        )
