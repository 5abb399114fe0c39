"""The systemd unit that runs `fedids up` on an organisation's folder."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.deployment.folders import COORDINATOR, OWN_FOLDERS, federation_settings, parties_in, role_of
from fedids.deployment.running.services import Service, services_of
from fedids.deployment.running.supervisor import PROGRAM, STOP_SECONDS
from fedids.deployment.running.uplink import uplink_folder_of
from fedids.detection.store.schema import STATE_FOLDER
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
TimeoutStopSec={timeout}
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
    """Write a unit that runs this installation of fedids as the folder's owner."""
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
        timeout=STOP_SECONDS + 15,
        capabilities="AmbientCapabilities=CAP_NET_BIND_SERVICE\n" if _has_a_low_port(services) else "",
        writable=" ".join(_quoted(str(path)) for path in _writable(folder, services)),
    )
    write_file(out / f"{name}.service", text.encode())
    return out / f"{name}.service"


def _has_a_low_port(services: list[Service]) -> bool:
    """Tell whether a detector listens to routers on a privileged port."""
    return any(port.number < 1024 for service in services for port in ports_in(service.words))


def _writable(folder: Path, services: list[Service]) -> list[Path]:
    """List the folder, and the places outside it that its links and its detectors' files lead to.

    This makes any that are missing, since systemd starts no unit that lists a missing folder.
    """
    places = [party.resolve() for party in parties_in(folder)]
    for centre in [party for party in places if role_of(party) == COORDINATOR]:
        federation = federation_settings(centre)
        places += [] if federation.parent is None else [uplink_folder_of(centre, federation)]
    places += [target for party in places for target in _linked(party)]
    for service in services:
        state, alerts = (_option(service, name) for name in ("--state", "--to"))
        places += [(service.folder / state).resolve()] if state else []
        places += [(service.folder / alerts).resolve().parent] if alerts and "://" not in alerts else []
    outside = sorted({place for place in places if not place.is_relative_to(folder)})
    for place in outside:
        _make_folder(place, folder.stat())
    return [folder, *outside]


def _linked(party: Path) -> Iterator[Path]:
    """Yield the folders that a party writes to through its links. Links to logs are only read."""
    folders = [party / name for name in (*OWN_FOLDERS, "flare")]
    files = [party / "audit.jsonl", *party.glob("*.sqlite"), *(party / STATE_FOLDER).glob("*.sqlite")]
    for link in filter(Path.is_symlink, (*folders, *files)):
        if not link.exists():
            raise FedidsError(f"the link {link} leads nowhere. Mount its disk, or remove it.")
        yield link.resolve() if link in folders else link.resolve().parent


def _option(service: Service, name: str) -> str | None:
    """Return the last value that a service is given for an option, which is the one that counts."""
    words = [part for word in service.words for part in word.split("=", 1)]
    return next((value for key, value in reversed(list(pairwise(words))) if key == name), None)


def _make_folder(path: Path, owner: os.stat_result) -> None:
    if not path.exists():
        path.mkdir(parents=True)
        if os.geteuid() == 0:
            os.chown(path, owner.st_uid, owner.st_gid)


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise FedidsError(f"a systemd unit cannot hold the path {word!r}. Rename it.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
