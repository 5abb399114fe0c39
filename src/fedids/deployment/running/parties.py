"""A site, keeper or uplink as a service that answers the coordinator over FLARE."""

import logging
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.deployment.folders import party_settings, require_role
from fedids.deployment.joining.applying import renew_if_due
from fedids.deployment.joining.by_files import check_keepers
from fedids.deployment.joining.certificates import credentials_of
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.running.audit import AuditLog
from fedids.deployment.running.participation import Standing, keep_closing, keep_standing
from fedids.deployment.running.status import StatusWriter, describe, is_full_disk
from fedids.deployment.running.uplink import Uplink
from fedids.deployment.settings import SiteSettings, UplinkSettings
from fedids.detection.store.schema import STATE_FOLDER
from fedids.federation import messages
from fedids.federation.keeper import Keeper
from fedids.federation.messages import Declined, Message
from fedids.federation.site import Delivery, Site
from fedids.federation.transports import flare
from fedids.federation.transports.flare.posts import check_admitted
from fedids.intelligence.exchange.evaluator import Evaluator
from fedids.intelligence.exchange.reporter import Reporter
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Spent
from fedids.secagg.identity import Identity

_PROBE_SECONDS = 30
_RENEWAL_SECONDS = 3600
_LOCAL_PROBLEM = Declined(reason="it has a problem of its own; its operator has the details")


class DeployedParty:
    """Runs a role from its folder, and keeps its status and a site's audit log.

    The cause of a failure stays in the folder, and is never sent to the coordinator.
    """

    def __init__(self, folder: Path) -> None:
        self.settings = party_settings(folder)
        charter = genesis_of(folder).charter
        self.status_writer = StatusWriter(folder, require_role(folder, "site", "keeper"), self.settings.name)
        self._role: Site | Keeper | Uplink
        self._audit: AuditLog | None = None
        if isinstance(self.settings, SiteSettings):
            self._role, self._audit = _site(folder, self.settings, charter), AuditLog(folder)
        elif isinstance(self.settings, UplinkSettings):
            check_keepers(folder, self.settings, charter)
            self._role, self._audit = Uplink(folder), AuditLog(folder)
        else:
            self._role = Keeper(folder, charter, Evaluator().extensions)

    def wait_until_ready(self) -> None:
        while isinstance(self._role, Uplink) and not self._role.is_served():
            self.status_writer.report(activity="waiting for its region's coordinator, keepers and sites")
            time.sleep(1)

    def handle(self, message: bytes) -> bytes:
        try:
            answer = self._role.handle(message)
            self._note(answer)
        except Exception as error:
            self.status_writer.fail_with(error)
            if is_full_disk(error) or isinstance(self._role, Uplink):
                raise  # the coordinator waits for a silent party, but a refusal could make the round void
            answer = messages.reply(self._role.identity, self._role.charter, 0, _LOCAL_PROBLEM)
        try:
            if self._audit:
                self._audit.record(answer)
        except OSError as error:
            self.status_writer.fail_with(error)
            raise
        return answer

    def _note(self, answer: bytes) -> None:
        signed = Message.from_bytes(answer).signed
        if signed.kind == Declined.__name__:
            self.status_writer.fail(f"declined a request: {signed.read(Declined).reason}")
        elif signed.round:
            self.status_writer.report(round=signed.round)
        if signed.kind == Spent.__name__ and isinstance(self._role, Site):
            said = signed.read(Spent)
            objection = (
                f"this site objected to the model of training {said.training}, since {self._role.objection}. "
                "It keeps its last model. An investigation, if the keepers approve one, includes this site "
                "only with investigations = true under [privacy] in site.toml."
            )
            self.status_writer.report(objection=objection if said.worse else None)


def serve_party(folder: Path) -> NoReturn:
    """Answer the coordinator, and dial it again whenever it is gone."""
    party = DeployedParty(folder)
    status_writer, address, credentials = party.status_writer, party.settings.address, credentials_of(folder)
    status_writer.warn_of_expiry()
    party.wait_until_ready()
    link = flare.dial(folder / "flare", address, credentials, party.settings.name, party)
    probe_after = renew_after = 0.0
    try:
        while True:
            if link.connected():
                status_writer.report(
                    activity=f"connected to {address}", connected=("coordinator",), missing=()
                )
                if time.monotonic() > renew_after:
                    _renew(folder, status_writer)
                    renew_after = time.monotonic() + _RENEWAL_SECONDS
            else:
                status_writer.report(activity=f"dialling {address}", connected=(), missing=("coordinator",))
                if time.monotonic() > probe_after:
                    if obstacle := flare.obstacle(address, credentials):
                        status_writer.fail(f"the coordinator at {address} cannot be reached: {obstacle}")
                    else:
                        check_admitted(address, credentials)
                    probe_after = time.monotonic() + _PROBE_SECONDS
            status_writer.warn_of_expiry()
            time.sleep(1)
    except FedidsError as error:
        status_writer.report(last_error=str(error), last_error_at=datetime.now(UTC))
        raise


def _renew(folder: Path, status_writer: StatusWriter) -> None:
    try:
        if renew_if_due(folder):
            logging.getLogger("fedids").info("renewed its certificate")
    except (FedidsError, OSError) as error:
        status_writer.fail(printable(f"its certificate was not renewed: {describe(error)}"))


def _site(folder: Path, settings: SiteSettings, charter: Charter) -> Site:
    # These are imported here, so that a keeper never loads the training libraries.
    from fedids.deployment.models.candidates import receive
    from fedids.deployment.running.site_rows import LogLearner, latest

    check_keepers(folder, settings, charter)
    latest(folder, (*settings.data.paths, *settings.models.recent), None)
    seed, adversarial = Identity.load(folder).seed, charter.rules.defender.adversarial_training
    learner = LogLearner(folder, settings.name, settings.data, seed, adversarial=adversarial)

    def take(delivery: Delivery) -> None:
        keep_closing(folder, delivery.proof)
        if not delivery.judgement.objection:
            receive(folder, settings, learner.local, delivery)
            learner.accept(delivery)

    return Site(
        folder,
        charter,
        learner,
        settings.privacy.policy(),
        on_model=take,
        extensions=Reporter(lambda _: folder / STATE_FOLDER, settings.intelligence).extensions
        | {Standing: keep_standing},
    )
