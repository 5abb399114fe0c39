"""The systemd unit that runs `fedids up` on an organisation's folder."""

import re
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.settings import read_settings
from fedids.core.storage import write_file
from fedids.deployment.folders import COORDINATOR, parties_in, role_of
from fedids.deployment.joining import party_settings
from fedids.deployment.seat import seat_of
from fedids.deployment.services import Service, services_of
from fedids.deployment.settings import FederationSettings, SiteSettings
from fedids.deployment.supervisor import PROGRAM, STOP_SECONDS
from fedids.listening.ports import ports_in

_UNIT = """\
# Written by `fedids up --systemd`. Put changes of your own into a drop-in: systemctl edit {name}
[Unit]
Description=fedids ({name})
Wants=network-online.target
After=network-online.target

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=15
# It stops its own processes, and starts again one that the kernel killed for its memory.
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={patience}
# FLARE keeps a thread for about a minute after every answer.
TasksMax=infinity
UMask=0027
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={writable}
# The detector's loops are compiled once, and kept here.
CacheDirectory={name}
Environment=XDG_CACHE_HOME=%C/{name}
PrivateTmp=true
NoNewPrivileges=true
{capabilities}
[Install]
WantedBy=multi-user.target
"""


def write_unit(folder: Path, out: Path) -> Path:
    """The service runs as the folder's owner, with this installation of fedids."""
    folder = folder.resolve()
    services = services_of(folder)  # a mistake in a file is better told now than in the journal
    name = "fedids-" + re.sub(r"[^A-Za-z0-9_.-]", "-", folder.name)
    try:
        user = folder.owner()
    except KeyError:
        raise FedidsError(f"the owner of {folder} is no user of this machine. Give it to one.") from None
    program, *words = (*PROGRAM, "up", str(folder))
    text = _UNIT.format(
        name=name,
        user=user,
        command=" ".join([_quoted(program), *(_quoted(word).replace("$", "$$") for word in words)]),
        patience=STOP_SECONDS + 15,
        capabilities="AmbientCapabilities=CAP_NET_BIND_SERVICE\n" if _has_a_low_port(services) else "",
        writable=" ".join(_quoted(str(path)) for path in _writable(folder)),
    )
    write_file(out / f"{name}.service", text.encode())
    return out / f"{name}.service"


def _has_a_low_port(services: list[Service]) -> bool:
    """Whether a detector listens to routers on a port that takes a privilege."""
    return any(port.number < 1024 for service in services for port in ports_in(service.words))


def _writable(folder: Path) -> list[Path]:
    """The folder, and wherever its links and its detectors' files of alerts lead out of it."""
    places = [party.resolve() for party in parties_in(folder)]
    for centre in [party for party in places if role_of(party) == COORDINATOR]:
        federation = read_settings(centre / "coordinator.toml", FederationSettings)
        places += [] if federation.parent is None else [seat_of(centre, federation)]
    for site in [party for party in places if role_of(party) == "site"]:
        settings = party_settings(site)
        if isinstance(settings, SiteSettings) and "://" not in settings.detector.to:
            places.append((site / settings.detector.to).resolve().parent)
    return [folder, *sorted({place for place in places if not place.is_relative_to(folder)})]


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise FedidsError(f"a systemd unit cannot hold the path {word!r}. Rename it.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
