"""Checks of a coordinator's, keeper's or site's folder."""

import socket
import ssl
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median_low

from cryptography.exceptions import InvalidSignature

from fedids.core.errors import FedidsError
from fedids.core.text import counted
from fedids.core.times import in_words, utc
from fedids.deployment.folders import COORDINATOR, federation_settings, party_settings, role_of
from fedids.deployment.joining import membership
from fedids.deployment.joining.certificates import credentials_of, expiry_warnings, load_certificate
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.running.status import read_status
from fedids.deployment.settings import FederationSettings, KeeperSettings, SiteSettings
from fedids.deployment.upkeep.doctor import detector, machine, site
from fedids.deployment.upkeep.doctor.results import Check, Remarks
from fedids.detection.store.schema import STATE_FOLDER
from fedids.federation.restored.mark import read_mark
from fedids.federation.transports import flare
from fedids.federation.transports.flare.posts import check_admitted
from fedids.federation.transports.flare.tls import tls_context
from fedids.ledger import audit
from fedids.ledger.charter import VERSION
from fedids.ledger.notes import Checkpoint
from fedids.ledger.store import LEDGER_FILE, last_agreed
from fedids.secagg.identity import KEY_FILE, Identity


def checks_of(folder: Path) -> dict[str, Check]:
    checks = {"settings": _settings, "packages": _packages, "keys": _keys, "certificates": _certificates}
    if _has_logs(folder):
        checks |= {"logs": site.check_data, "privacy": site.check_privacy, "model": site.check_model}
        checks["routers"] = site.check_routers
        checks["detector"] = lambda folder: detector.check_state(folder / STATE_FOLDER)
    elif role_of(folder) != "site":
        checks["ledger"] = _ledger
    checks |= {"clock": _clock, "process": _process, "network": _network}
    return {name: partial(check, folder) for name, check in checks.items()}


def _has_logs(folder: Path) -> bool:
    """Tell whether this is a site with logs, which a region's uplink is not."""
    with suppress(FedidsError, OSError):  # the check of the settings reports it
        return isinstance(_read(folder), SiteSettings)
    return False


def _read(folder: Path) -> FederationSettings | KeeperSettings:
    if role_of(folder) == COORDINATOR:
        return federation_settings(folder)
    return party_settings(folder)


def _settings(folder: Path) -> Remarks:
    settings, charter = _read(folder), genesis_of(folder).charter
    if isinstance(settings, FederationSettings):
        membership.check_rules(folder, settings)
        chain = membership.members_of(folder).chain
        if chain.version == VERSION and (wanted := chain.proposal(settings.terms)):
            membership.approvals_for(folder, wanted)
    yield "ok", f"{role_of(folder)} in the federation {charter.id}"


def _packages(folder: Path) -> Remarks:
    role, enabled = role_of(folder), _read(folder).console.enabled
    console = dict.fromkeys(("fastapi", "python_multipart", "uvicorn"), "console")
    training = dict.fromkeys(("jax", "optax", "dp_accounting", "lightgbm") if _has_logs(folder) else (), "")
    yield from machine.check_installed({"nvflare": "flare", **training, **(console if enabled else {})})
    if enabled is None and role != "keeper":
        yield from (
            ("note", f"for a console: {text}")
            for level, text in machine.check_installed(console)
            if level != "ok"
        )
    for found in metadata.distributions(name="nvflare"):
        if found.version != flare.FLARE_VERSION:
            yield (
                "problem",
                f"nvflare {found.version} is installed. Run: pip install nvflare=={flare.FLARE_VERSION}",
            )


def _keys(folder: Path) -> Remarks:
    genesis, keys, settings = genesis_of(folder), Identity.load(folder).public, _read(folder)
    name = COORDINATOR if isinstance(settings, FederationSettings) else settings.name
    # Keys that a later block brought are not here, but a name never gets new ones.
    founded = {
        party.name: party
        for party in (genesis.charter.coordinator, *genesis.charter.keepers, *genesis.founders)
    }
    if keys.name != name or founded.get(name, keys) != keys:
        raise FedidsError(
            f"{folder / KEY_FILE} does not hold the keys that {name} joined with. Restore a backup."
        )
    yield "ok", f"{name} has the fingerprint {keys.fingerprint}"


def _certificates(folder: Path) -> Remarks:
    genesis_of(folder)
    credentials, warnings = credentials_of(folder), list(expiry_warnings(folder))
    own, root = load_certificate(credentials.certificate), load_certificate(credentials.root)
    if role_of(folder) == COORDINATOR:
        (folder / "tls/authority.key").stat()
    try:
        credentials.key.stat()
        own.verify_directly_issued_by(root)
        tls_context(credentials, serving=False)
    except (ValueError, TypeError, InvalidSignature, ssl.SSLError):
        raise FedidsError(
            f"the files in {credentials.key.parent} do not belong together. Restore a backup."
        ) from None
    yield from (("problem", warning) for warning in warnings)
    if not warnings:
        yield "ok", f"valid until {own.not_valid_after_utc:%Y-%m-%d}"


def _ledger(folder: Path) -> Remarks:
    charter, ledger = genesis_of(folder).charter, folder / LEDGER_FILE
    if not last_agreed(ledger)[1]:
        if read_status(folder).round and not read_mark(folder):
            raise FedidsError(
                f"{ledger} is missing or empty, though this party has trained. Restore a backup."
            )
        yield "note", "it has no block yet. The first comes when the coordinator and the keepers run."
        return
    try:
        passed = audit.verify(ledger, federation=charter.id)
    except audit.AuditFailed as error:
        raise FedidsError(f"{error}. Keep the file as evidence, and restore a backup.") from None
    yield (
        "ok",
        f"{counted(passed.chain.size, 'block')} pass the audit, in {ledger.stat().st_size / 1e6:.1f} MB",
    )
    yield from (("note", caveat) for caveat in passed.caveats)
    if passed.chain.version < VERSION:
        yield (
            "problem",
            "the ledger must be upgraded. Each keeper runs: fedids federation approve DIR --upgrade",
        )
    if Identity.load(folder).public.signing in passed.chain.members.revoked:
        yield "problem", "this keeper has been removed or replaced, and can be stopped."


def _clock(folder: Path) -> Remarks:
    genesis_of(folder)
    past = {
        "its certificate begins": load_certificate(credentials_of(folder).certificate).not_valid_before_utc
    }
    if updated := read_status(folder).updated:
        past["it last ran"] = updated
    if note := last_agreed(folder / LEDGER_FILE)[1]:
        keepers = membership.members_of(folder).chain.charter.keepers
        times = sorted(filter(None, (Checkpoint.of(note).cosigned_at(note, party) for party in keepers)))
        if times:  # not the latest, which one keeper alone could set
            past["keepers signed the last block"] = utc(median_low(times))
    yield from machine.check_clock(past)


def _process(folder: Path) -> Remarks:
    status, mark = read_status(folder), read_mark(folder)
    yield ("ok", f"running: {status.activity}") if status.running else ("note", "it is not running.")
    if mark and mark.reached is None:
        yield "note", "it was restored from a backup, and catches up once it runs and the keepers are up."
    if status.running and status.missing:
        yield "problem", f"it is not connected to {', '.join(status.missing)}. Run `fedids doctor` there."
    if status.last_error and status.last_error_at:
        yield "note", f"its last error, at {in_words(status.last_error_at)}: {status.last_error}"


def _network(folder: Path) -> Remarks:
    settings = _read(folder)
    if isinstance(settings, FederationSettings):
        binding = settings.binding
        if not read_status(folder).running:
            try:
                socket.create_server((binding.host, binding.port)).close()
            except OSError as error:
                raise FedidsError(
                    f"it cannot listen on {binding}: {error.strerror}. Correct `listen` or `address`."
                ) from None
        yield "ok", f"it listens on {binding} when it runs"
        return
    list(_certificates(folder))  # without which it cannot dial
    if obstacle := flare.obstacle(settings.address, credentials_of(folder)):
        raise FedidsError(f"the coordinator at {settings.address} cannot be reached: {obstacle}")
    check_admitted(settings.address, credentials_of(folder))
    yield "ok", f"the coordinator answers at {settings.address}"
