"""Joining, as a site's or keeper's operator sees it: ask, then check and accept the answer."""

from pathlib import Path

import tomli_w

from fedids.core.errors import FedidsError
from fedids.core.settings import read_settings
from fedids.core.storage import write_file
from fedids.deployment import certificates
from fedids.deployment.enrolment import GENESIS_FILE, Request, Welcome, genesis_of, read_file
from fedids.deployment.folders import require_role, settings_file
from fedids.deployment.settings import KeeperSettings, SiteSettings
from fedids.ledger.charter import Charter, digest_of
from fedids.secagg.identity import Identity


def party_settings(folder: Path) -> KeeperSettings:
    path = settings_file(folder, "site", "keeper")
    return read_settings(path, SiteSettings if path.stem == "site" else KeeperSettings)


def request_to_join(folder: Path) -> Path:
    """Make this party's keys unless it has them, and write the request for the coordinator's operator."""
    name = party_settings(folder).name
    request = Request.make(
        Identity.create(folder, name),
        "site" if require_role(folder, "site", "keeper") == "site" else "keeper",
        certificates.signing_request(folder, name),
        certificates.credentials_of(folder).root.read_bytes(),
    )
    return request.write(folder / f"{name}.request")


def accept_welcome(folder: Path, path: Path) -> Welcome:
    """Keep the charter and the certificate. A site that names no keepers yet pins the charter's."""
    settings, welcome = party_settings(folder), read_file(path, Welcome)
    charter = welcome.genesis.charter
    if digest_of(welcome.genesis.founders) != charter.founders:
        raise FedidsError(f"{path} lists other founding sites than its charter does")
    if (folder / GENESIS_FILE).exists() and genesis_of(folder).charter.id != charter.id:
        raise FedidsError(f"{path} has another charter than the one that {folder} joined")
    if not certificates.credentials_of(folder).key.exists():
        raise FedidsError(f"{folder} has no keys. Name the folder that the request was made in.")
    if not isinstance(settings, SiteSettings):
        if Identity.load(folder).public not in welcome.charter.keepers:
            raise FedidsError(f"the charter in {path} does not list this keeper's keys")
    elif settings.keepers:
        check_keepers(folder, settings, charter)
    certificates.install(folder, welcome.certificate.encode())
    if isinstance(settings, SiteSettings) and "keepers" not in settings.model_fields_set:
        own = settings_file(folder, "site")
        pinned = tomli_w.dumps({"keepers": _fingerprints(charter)})
        write_file(own, own.read_bytes() + f"\n# The keepers that this site trusts.\n{pinned}".encode())
    welcome.genesis.write(folder / GENESIS_FILE)
    return welcome


def check_keepers(folder: Path, settings: SiteSettings, charter: Charter) -> None:
    trusted, named = {name: text.lower() for name, text in settings.keepers.items()}, _fingerprints(charter)
    if differing := sorted(name for name in trusted | named if trusted.get(name) != named.get(name)):
        raise FedidsError(
            f"the federation's keepers are not those under [keepers] in {folder / 'site.toml'}: they "
            f"differ in {', '.join(differing)}. Ask the keepers' operators for their fingerprints."
        )


def _fingerprints(charter: Charter) -> dict[str, str]:
    return {party.name: party.fingerprint for party in charter.keepers}
