"""The folder of each party: telling its role, reading its settings, and making it from the federation's file.

Only the coordinator's folder is made with keys. Every other party makes its own when it joins.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, get_args

from fedids.core.errors import FedidsError
from fedids.core.settings import check_settings, read_settings, read_toml
from fedids.core.storage import write_file
from fedids.deployment.joining import certificates
from fedids.deployment.settings import (
    FORMAT_VERSION,
    FederationSettings,
    KeeperSettings,
    SiteSettings,
    UplinkSettings,
)
from fedids.detection.store.schema import STATE_FOLDER
from fedids.federation.transports.flare import Address
from fedids.secagg.identity import Identity

Role = Literal["coordinator", "keeper", "site"]
COORDINATOR: Final = "coordinator"
ACTIVE_FILE = "active.safetensors"
"""This file is a link to the model that a site has promoted."""
OWN_FOLDERS = (STATE_FOLDER, "models", "tls")
"""These folders belong to a party even if they are links to another disk."""

_PARTY = """\
format_version = {version}
name = "{name}"
address = "{address}"  # the coordinator's
"""
UPLINK_TABLES = "region = true  # this site stands for a whole region, and has no logs of its own\n"
_NO_HOME = '# home = ["10.0.0.0/8", "198.51.100.0/24"]'
_SITE = """
[data]
{paths}  # files, folders or patterns, read anew for every training
# days = 30  # only those that changed within this many days of the newest
# label_file = "labels.csv"
self_labels = {self_labels}  # train on what the behaviours find, where people gave no label
{home}  # the default is the private networks

[privacy]  # the weakest that this site accepts
{epsilon}  # no default: a number, or "off". The coordinator will ask for {asked}.
secure = true
defence = true
smallest_cohort = 3
investigations = false  # true takes part in approved ones, which tell the members what this site taught
accepted_defence = "blind"  # to which an upgrade may move a federation that was founded with "sketch"

[models]
# recent = ["/opt/zeek/logs/2*"]  # the traffic to compare and calibrate a new model on
# incidents_per_day = 10
promote = "manually"  # or "if-no-worse", or "always"
# new_hosts = 0  # "if-no-worse" waits for a person if a model would name more new hosts than this

[detector]  # as `fedids up` runs it
# paths = ["/opt/zeek/logs/current"]  # the default is the paths under [data]
# exporters = ["192.0.2.1"]  # the routers that may send to a path such as "netflow://0.0.0.0:2055"
to = "alerts.jsonl"  # a file, or a SIEM such as "syslog+tls://siem.example.org"
# settings = "detection.toml"  # thresholds, roles, tenants and rules, as `fedids settings` writes them
# options = ["--format", "cef", "--metrics", "9464"]  # any others of `fedids detect`

[intelligence]  # indicators from other sites arrive in any case
share = false  # true reports outside attackers. The members learn of one once two have reported it.
vouch = false  # true reports ordinary outside services, in the same way
witnesses = 2  # the sites that it takes to list an address here
export_witnesses = 3  # and to export it
own = []  # this site's public ranges, such as "198.51.100.0/24". Like private ones, they are never reported.
one_witness = false  # true takes the indicators that one site's analysts publish, and lets yours publish
"""


@dataclass(frozen=True)
class SiteChoices:
    """What a site's operator must decide for itself. An `epsilon` of None is "off"."""

    logs: tuple[str, ...]
    epsilon: float | None
    home: tuple[str, ...] = ()


def role_of(folder: Path) -> Role | None:
    roles: tuple[Role, ...] = get_args(Role)
    return next((role for role in roles if (folder / f"{role}.toml").is_file()), None)


def require_role(folder: Path, *roles: Role) -> Role:
    """Return the folder's role, or raise an error if it is none of `roles`."""
    found = role_of(folder)
    if found not in roles:
        cause = f"is a {found}'s folder" if found else f"has no {' or '.join(f'{r}.toml' for r in roles)}"
        raise FedidsError(
            f"{folder} {cause}. Name the {' or '.join(roles)}'s folder from `fedids federation init`."
        )
    assert found
    return found


def parties_in(folder: Path) -> list[Path]:
    """Return `folder` if it is a party's, or else the parties' folders in it."""
    found = [folder] if role_of(folder) else [path for path in sorted(folder.glob("*")) if role_of(path)]
    if not found:
        raise FedidsError(
            f"{folder} holds no coordinator, keeper or site. Name the folder that `fedids federation init` "
            "or `join` made."
        )
    return found


def party_in(folder: Path, role: Role) -> Path:
    """Return the party with this role in an organisation's folder. Any other folder is returned as it is."""
    found = [] if role_of(folder) else [path for path in folder.glob("*") if role_of(path) == role]
    return found[0] if len(found) == 1 else folder


def settings_file(folder: Path, *roles: Role) -> Path:
    return folder / f"{require_role(folder, *roles)}.toml"


def federation_settings(centre: Path) -> FederationSettings:
    return read_settings(settings_file(centre, COORDINATOR), FederationSettings)


def party_settings(folder: Path) -> KeeperSettings:
    path = settings_file(folder, "site", "keeper")
    if path.stem == "keeper":
        return read_settings(path, KeeperSettings)
    given = read_toml(path, SiteSettings)
    return check_settings(given, UplinkSettings if "region" in given else SiteSettings, path)


def welcome_path(centre: Path, name: str) -> Path:
    return centre / f"welcomes/{name}.welcome"


def init(federation_file: Path, out: Path) -> list[Path]:
    """Make a folder for each party that has none in `out` and has not joined yet, and return them."""
    settings = read_settings(federation_file, FederationSettings)
    made, centre = [], out / COORDINATOR
    if not role_of(centre):
        create_coordinator(centre, federation_file)
        made.append(centre)
    root = certificates.credentials_of(centre).root.read_bytes()
    tables = UPLINK_TABLES if settings.rules.regions else site_tables(settings.epsilon)
    for role, names, rest in (("keeper", settings.keepers, ""), ("site", settings.sites, tables)):
        for name in names:
            if not role_of(out / name) and not welcome_path(centre, name).exists():
                create_party(out / name, role, name, settings.address, root, rest)
                made.append(out / name)
    return made


def create_coordinator(folder: Path, federation_file: Path) -> None:
    Identity.create(folder, COORDINATOR)
    certificates.create_authority(folder, f"fedids {Identity.load(folder).public.fingerprint[:16]}")
    request = certificates.signing_request(folder, COORDINATOR)
    # The authority's key lies beside this one, so a shorter life would protect nothing.
    certificates.install(folder, certificates.issue(folder, COORDINATOR, request, certificates.ROOT_LIFETIME))
    write_file(folder / "coordinator.toml", federation_file.read_bytes())


def create_party(folder: Path, role: str, name: str, address: Address, root: bytes, tables: str) -> None:
    write_file(certificates.credentials_of(folder).root, root)
    text = _PARTY.format(version=FORMAT_VERSION, name=name, address=address) + tables
    write_file(folder / f"{role}.toml", text.encode())


def site_tables(asked: float | None, choices: SiteChoices | None = None) -> str:
    """Write the tables of a site.toml. `asked` is the federation's epsilon.

    Without `choices`, the site's operator must fill in the logs and the epsilon.
    """
    lines = {
        "paths": _line("paths", list(choices.logs) if choices else ["logs"]),
        "epsilon": _line("epsilon", choices.epsilon or "off")
        if choices
        else "# " + _line("epsilon", asked or "off"),
        "home": _line("home", list(choices.home)) if choices and choices.home else _NO_HOME,
    }
    return _SITE.format(**lines, asked=asked or "off", self_labels=str(not asked).lower())


def _line(key: str, value: object) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"  # these values are spelt alike in TOML
