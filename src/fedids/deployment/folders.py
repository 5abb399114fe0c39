"""A folder for each party, made from the federation's file. Only the coordinator's comes with keys."""

from pathlib import Path
from typing import Final, Literal, get_args

from fedids.core.errors import FedidsError
from fedids.core.settings import read_settings
from fedids.core.storage import write_file
from fedids.deployment import certificates
from fedids.deployment.settings import FORMAT_VERSION, FederationSettings
from fedids.secagg.identity import Identity

Role = Literal["coordinator", "keeper", "site"]
COORDINATOR: Final = "coordinator"
STATE_FOLDER = "state"  # a site's detector keeps its incidents here

_PARTY = """\
format_version = {version}
name = "{name}"
address = "{address}"  # the coordinator's
"""
_SITE = """
[data]
paths = ["logs"]  # files, folders or patterns, read anew for every training
# days = 30  # only those that changed within this many days of the newest
# label_file = "labels.csv"
self_labels = {self_labels}  # train on what the behaviours find, where people gave no label
# home = ["10.0.0.0/8", "198.51.100.0/24"]  # the default is the private networks

[privacy]  # the weakest that this site accepts
# epsilon = {epsilon}  # no default: a number, or "off". This is what the coordinator will ask for.
secure = true
defence = true
smallest_cohort = 3

[models]
# recent = ["/opt/zeek/logs/2*"]  # the traffic to compare and calibrate a new model on
# incidents_per_day = 10
promote = "manually"  # or "if-no-worse", or "always"

[intelligence]  # indicators from other sites arrive in any case
share = false  # true reports outside attackers. The members learn an address once two have reported it.
vouch = false  # true reports ordinary outside services, in the same way
witnesses = 2  # the sites that it takes to list an address here
export_witnesses = 3  # and to export it
own = []  # this site's public ranges, such as "198.51.100.0/24". Like private ones, they are never reported.
"""


def role_of(folder: Path) -> Role | None:
    roles: tuple[Role, ...] = get_args(Role)
    return next((role for role in roles if (folder / f"{role}.toml").is_file()), None)


def require_role(folder: Path, *roles: Role) -> Role:
    """The folder's role, which must be one of these."""
    found = role_of(folder)
    if found not in roles:
        cause = f"is a {found}'s folder" if found else f"has no {' or '.join(f'{r}.toml' for r in roles)}"
        raise FedidsError(
            f"{folder} {cause}. Name the {' or '.join(roles)}'s folder from `fedids federation init`."
        )
    assert found
    return found


def parties_in(folder: Path) -> list[Path]:
    """A party's own folder, or those that lie in an organisation's."""
    found = [folder] if role_of(folder) else [path for path in sorted(folder.glob("*")) if role_of(path)]
    if not found:
        raise FedidsError(
            f"{folder} holds no coordinator, keeper or site. Name the folder that `fedids federation init` "
            "or `join` made."
        )
    return found


def party_in(folder: Path, role: Role) -> Path:
    """The party of that role in an organisation's folder. Any other folder is returned as it is."""
    found = [] if role_of(folder) else [path for path in folder.glob("*") if role_of(path) == role]
    return found[0] if len(found) == 1 else folder


def settings_file(folder: Path, *roles: Role) -> Path:
    return folder / f"{require_role(folder, *roles)}.toml"


def welcome_path(centre: Path, name: str) -> Path:
    return centre / f"welcomes/{name}.welcome"


def init(federation_file: Path, out: Path) -> list[Path]:
    """Make a folder for each party that has none in `out` and has not joined yet, and return them."""
    settings = read_settings(federation_file, FederationSettings)
    made, centre = [], out / COORDINATOR
    if not role_of(centre):
        Identity.create(centre, COORDINATOR)
        certificates.create_authority(centre, f"fedids {Identity.load(centre).public.fingerprint[:16]}")
        request = certificates.signing_request(centre, COORDINATOR)
        # The authority's key lies beside this one, so a shorter life would protect nothing.
        certificates.install(
            centre, certificates.issue(centre, COORDINATOR, request, certificates.ROOT_LIFETIME)
        )
        write_file(centre / "coordinator.toml", federation_file.read_bytes())
        made.append(centre)
    root = certificates.credentials_of(centre).root.read_bytes()
    site_part = _SITE.format(
        epsilon=settings.epsilon or '"off"', self_labels=str(not settings.epsilon).lower()
    )
    for role, names, rest in (("keeper", settings.keepers, ""), ("site", settings.sites, site_part)):
        for name in names:
            if not role_of(out / name) and not welcome_path(centre, name).exists():
                text = _PARTY.format(version=FORMAT_VERSION, name=name, address=settings.address) + rest
                write_file(certificates.credentials_of(out / name).root, root)
                write_file(out / name / f"{role}.toml", text.encode())
                made.append(out / name)
    return made
