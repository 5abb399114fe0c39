"""`fedids up`, and the `coordinator`, `keeper` and `site` that it starts. They run until they are stopped."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fedids.cli.deployment.federation import CoordinatorFolder, Folder
from fedids.cli.state import say
from fedids.core.errors import FedidsError


def up(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An organisation's folder, or a party's.")],
    systemd: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Run nothing, and write a unit here, such as /etc/systemd/system."),
    ] = None,
) -> None:
    """Run all that an organisation holds: coordinator, keeper, site, detector and console."""
    from fedids.deployment.running.status import log_to_stderr
    from fedids.deployment.running.supervisor import supervise
    from fedids.deployment.running.systemd import write_unit

    if systemd:
        unit = write_unit(folder, systemd)
        print(unit)
        say(f"It runs as {folder.owner()}, who owns {folder} and must be able to read the logs.")
        say(f"Start it with: systemctl enable --now {unit.absolute()}")
        return
    log_to_stderr()
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    supervise(folder, lambda: bool(received))


def coordinator(folder: CoordinatorFolder) -> None:
    """Run the coordinator: it listens, and trains on its schedule."""
    from fedids.deployment.running.serving import serve_coordinator

    _serve(serve_coordinator, folder)


def keeper(folder: Folder) -> None:
    """Run a keeper: it dials the coordinator, and checks and cosigns the ledger."""
    from fedids.deployment.folders import require_role
    from fedids.deployment.running.parties import serve_party

    require_role(folder, "keeper")
    _serve(serve_party, folder)


def site(folder: Folder) -> None:
    """Run a site: it dials the coordinator, trains on its own logs, and receives models."""
    from fedids.deployment.folders import require_role
    from fedids.deployment.running.parties import serve_party

    require_role(folder, "site")
    _serve(serve_party, folder)


def _serve(service: Callable[[Path], NoReturn], folder: Path) -> NoReturn:
    """Run a party until it is stopped.

    FLARE's threads never end, so the process exits without waiting for them. A role is safe to stop anywhere.
    """
    from fedids.deployment.running.status import describe, log_to_stderr
    from fedids.deployment.running.supervisor import TURNED_AWAY
    from fedids.federation.transports.flare.posts import TurnedAway

    log_to_stderr()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    try:
        service(folder.resolve())
    except (FedidsError, OSError) as error:
        print(f"fedids: {describe(error)}", file=sys.stderr, flush=True)
        os._exit(TURNED_AWAY if isinstance(error, TurnedAway) else 2)
    except Exception:
        traceback.print_exc()
        os._exit(1)
