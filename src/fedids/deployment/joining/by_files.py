"""A site's or keeper's part in joining: making a request, then checking and keeping the welcome.

Operators can pass these as files. With an invitation, `applying` sends the same ones over the network.
"""

from pathlib import Path

import tomli_w

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.deployment.folders import party_settings, require_role, settings_file
from fedids.deployment.joining import certificates
from fedids.deployment.joining.enrolment import (
    GENESIS_FILE,
    Request,
    Welcome,
    genesis_of,
    has_joined,
    read_file,
)
from fedids.deployment.settings import MemberSettings
from fedids.ledger.charter import Charter, check_distinct, digest_of
from fedids.secagg.identity import Identity


def make_request(folder: Path) -> Request:
    """Make a request to join, and first the party's keys if it has none."""
    name = party_settings(folder).name
    return Request.make(
        Identity.create(folder, name),
        "site" if require_role(folder, "site", "keeper") == "site" else "keeper",
        certificates.signing_request(folder, name),
        certificates.credentials_of(folder).root.read_bytes(),
    )


def request_to_join(folder: Path) -> Path:
    request = make_request(folder)
    return request.write(folder / f"{request.party.name}.request")


def accept_welcome(folder: Path, path: Path) -> Welcome:
    welcome = read_file(path, Welcome)
    check_welcome(folder, welcome, str(path))
    keep_welcome(folder, welcome)
    return welcome


def check_welcome(folder: Path, welcome: Welcome, source: str) -> None:
    """Refuse a welcome unless its charter has this party's own keys and the keepers that it trusts.

    Each party checks its own keys, so parties that see the same fingerprint know that all keys are right.
    """
    settings, charter, founders = party_settings(folder), welcome.genesis.charter, welcome.genesis.founders
    if digest_of(founders) != charter.founders:
        raise FedidsError(f"{source} lists other founding sites than its charter does")
    check_distinct([charter.coordinator, *welcome.charter.keepers, *founders])
    if has_joined(folder) and genesis_of(folder).charter.id != charter.id:
        raise FedidsError(f"{source} has another charter than the one that {folder} joined")
    if not certificates.credentials_of(folder).key.exists():
        raise FedidsError(f"{folder} has no keys. Name the folder that the request was made in.")
    own = Identity.load(folder).public
    if not isinstance(settings, MemberSettings):
        if own not in welcome.charter.keepers:
            raise FedidsError(f"the charter in {source} does not list this keeper's keys")
    elif any(party.name == own.name and party != own for party in founders):
        raise FedidsError(f"the charter in {source} lists other keys under this site's name")
    elif settings.keepers:
        check_keepers(folder, settings, charter)


def keep_welcome(folder: Path, welcome: Welcome) -> None:
    """Keep the charter and the certificate. A site that names no keepers yet pins the charter's."""
    settings = party_settings(folder)
    certificates.install(folder, welcome.certificate.encode())
    if isinstance(settings, MemberSettings) and "keepers" not in settings.model_fields_set:
        own = settings_file(folder, "site")
        pinned = tomli_w.dumps({"keepers": _fingerprints(welcome.genesis.charter)})
        write_file(own, own.read_bytes() + f"\n# The keepers that this site trusts.\n{pinned}".encode())
    welcome.genesis.write(folder / GENESIS_FILE)


def check_keepers(folder: Path, settings: MemberSettings, charter: Charter) -> None:
    trusted, named = {name: text.lower() for name, text in settings.keepers.items()}, _fingerprints(charter)
    if differing := sorted(name for name in trusted | named if trusted.get(name) != named.get(name)):
        raise FedidsError(
            f"the federation's keepers are not those under [keepers] in {folder / 'site.toml'}: they "
            f"differ in {', '.join(differing)}. Ask the keepers' operators for their fingerprints."
        )


def _fingerprints(charter: Charter) -> dict[str, str]:
    return {party.name: party.fingerprint for party in charter.keepers}
