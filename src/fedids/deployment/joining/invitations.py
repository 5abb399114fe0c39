"""Invitations, as the coordinator's operator makes them and the coordinator remembers them.

An invitation is a secret and a certificate for it. With these its holder can hand in one set of public keys
over mutual TLS, and so the coordinator's port stays closed to strangers. The coordinator keeps no copy.
"""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from pydantic import AwareDatetime, Field, PlainSerializer

from fedids.core.errors import FedidsError
from fedids.core.records import Digest
from fedids.core.settings import check_settings, read_settings
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_versioned
from fedids.deployment.folders import (
    COORDINATOR,
    create_coordinator,
    federation_settings,
    role_of,
)
from fedids.deployment.joining import certificates
from fedids.deployment.joining.enrolment import has_joined
from fedids.deployment.joining.membership import members_of
from fedids.deployment.settings import FederationSettings, HostPort, Organisation, PartyName
from fedids.federation.transports.flare.posts import INVITED
from fedids.secagg.identity import Identity

DAYS = 7
INVITE_AGAIN = "Delete it, and invite that organisation again if it has not joined."
# An invitation that was used in time can fetch its welcome for this long, while others join or approve.
WAITING_PERIOD = timedelta(days=90)


class Invited(Versioned):
    """What an organisation is invited to hold, and until when it may answer."""

    organisation: PartyName
    holds: Organisation
    replacing: PartyName | None = None
    expires: AwareDatetime
    address: Annotated[HostPort, PlainSerializer(str)]
    epsilon: float | None
    regions: bool = False
    """This is true if the federation's members are regions."""


class InvitationRecord(Invited):
    """The coordinator's note of an organisation's latest invitation. No earlier one is honoured."""

    serial: str
    """This is the serial number of the invitation's certificate. It is empty once that is cancelled."""
    earlier_keepers: tuple[str, ...] = ()
    """The organisation's earlier invitations named these keepers."""

    @property
    def keepers(self) -> tuple[str, ...]:
        return tuple(sorted({*self.earlier_keepers, *filter(None, [self.holds.keeper])}))


class Invitation(Invited):
    """The file that an organisation is sent. `root` and `coordinator` pin whom it will talk to and trust."""

    root: str
    coordinator: Digest
    certificate: str
    secret: Annotated[bytes, Field(min_length=32, max_length=32)]


def read_invitation(path: Path) -> Invitation:
    content = path.read_text("utf-8-sig", errors="replace").encode()
    return read_versioned(path, Invitation, "Name the .invitation file that you were sent.", content)


def records_of(centre: Path) -> dict[str, InvitationRecord]:
    return {
        path.stem: read_versioned(path, InvitationRecord, INVITE_AGAIN)
        for path in sorted(centre.glob("invitations/*.json"))
    }


def init_organisations(federation_file: Path, out: Path) -> tuple[Path, list[Path]]:
    """Make the coordinator's folder in its organisation's, and invite those that have no such invitation.

    Until the founding, the file replaces the coordinator's copy. Returns that folder and the invitations.
    """
    settings = read_settings(federation_file, FederationSettings)
    organisations = settings.organisations
    centre = out / next(name for name, held in organisations.items() if held.coordinator) / COORDINATOR
    if not role_of(centre):
        create_coordinator(centre, federation_file)
    records = records_of(centre)
    wanted = {name: held for name, held in organisations.items() if held.parties}
    if not has_joined(centre):
        write_file(centre / "coordinator.toml", federation_file.read_bytes())
        for name, old in list(records.items()):
            outdated = any(getattr(old, key) != value for key, value in _terms(settings).items())
            if outdated or old.holds != wanted.get(name) or not old.serial:
                _record_path(centre, name).unlink()
                del records[name]
    return centre, [invite(centre, name, out, held) for name, held in wanted.items() if name not in records]


def invite(
    centre: Path,
    organisation: str,
    out: Path,
    holds: Organisation | None = None,
    replacing: str | None = None,
    days: float = DAYS,
) -> Path:
    """Write an invitation into `out`, and cancel the last. Without `holds`, it is for the same parties."""
    settings, records = federation_settings(centre), records_of(centre)
    if not holds:
        if organisation not in records:
            raise FedidsError(
                f"{organisation} was never invited. Say what it holds, with --site or --keeper."
            )
        holds, replacing = records[organisation].holds, replacing or records[organisation].replacing
    lifetime = timedelta(days=days)
    given: dict[str, object] = {"organisation": organisation, "holds": holds, "replacing": replacing}
    given |= _terms(settings)
    invited = check_settings(given | {"expires": datetime.now(UTC) + lifetime}, Invited)
    _check_names(centre, invited, records)
    secret = secrets.token_bytes(32)
    certificate, serial = certificates.issue_for_secret(
        centre, f"{INVITED}{organisation}"[:64], secret, lifetime + WAITING_PERIOD
    )
    invitation = Invitation(
        **dict(invited),
        root=certificates.credentials_of(centre).root.read_text(),
        coordinator=Identity.load(centre).public.fingerprint,
        certificate=certificate.decode(),
        secret=secret,
    )
    path = out / f"{organisation}.invitation"
    write_file(path, invitation.model_dump_json(indent=1).encode(), private=True)
    earlier = records[organisation].keepers if organisation in records else ()
    record = InvitationRecord(**dict(invited), serial=str(serial), earlier_keepers=earlier)
    record.write(_record_path(centre, organisation))
    return path


def keepers_beside(centre: Path, site: str) -> set[str]:
    """Return the present keepers of the organisation that was invited with this site."""
    held = (record.keepers for record in records_of(centre).values() if record.holds.site == site)
    return members_of(centre).chain.charter.keepers_by_name.keys() & {name for own in held for name in own}


def cancel_all(centre: Path) -> list[str]:
    """Cancel every invitation, and return the organisations that were invited and are not members yet."""
    records = records_of(centre)
    for name, record in records.items():
        record.model_copy(update={"serial": ""}).write(_record_path(centre, name))
    members = members_of(centre) if records and has_joined(centre) else None
    known = members.names | members.revoked if members else frozenset()
    return [name for name, record in records.items() if not known.issuperset(record.holds.parties.values())]


def _terms(settings: FederationSettings) -> dict[str, object]:
    return {"address": settings.address, "epsilon": settings.epsilon, "regions": settings.rules.regions}


def _record_path(centre: Path, organisation: str) -> Path:
    return centre / f"invitations/{organisation}.json"


def _check_names(centre: Path, invited: Invited, records: dict[str, InvitationRecord]) -> None:
    holds, replacing = invited.holds, invited.replacing
    names = {name.lower() for name in holds.parties.values()}
    if len(names) < len(holds.parties):
        raise FedidsError(f"the site and the keeper are both named {holds.site}; rename one")
    if replacing and not holds.keeper:
        raise FedidsError("--replace is for a keeper. Name the new one with --keeper.")
    for other, record in records.items():
        taken = names & {name.lower() for name in record.holds.parties.values()}
        if taken and other != invited.organisation:
            raise FedidsError(f"{other} was invited with the name {min(taken)}. Choose another.")
    if not has_joined(centre):
        return
    members = members_of(centre)
    if gone := members.revoked & set(holds.parties.values()):
        raise FedidsError(f"{min(gone)} was revoked, and its name cannot be used again. Choose another.")
    keepers = members.chain.charter.keepers_by_name
    if replacing and replacing not in keepers and holds.keeper not in keepers:
        raise FedidsError(f"{replacing} is not a keeper. The keepers are {', '.join(keepers)}.")
    last = records.get(invited.organisation)
    held = (keepers.keys() & (last.keepers if last else ())) - {holds.keeper, replacing}
    if holds.keeper and held:
        raise FedidsError(
            f"{invited.organisation} holds the keeper {min(held)}, and with a second one it could read every "
            f"site's update. Invite another organisation, or add --replace {min(held)}."
        )
