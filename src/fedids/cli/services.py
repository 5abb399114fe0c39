"""`fedids coordinator`, `keeper` and `site`, which run until they are stopped."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fedids.cli.federation import CoordinatorFolder, Folder
from fedids.core.errors import FedidsError


def coordinator(folder: CoordinatorFolder) -> None:
    """Run the coordinator: it listens, and trains on its schedule."""
    from fedids.deployment.coordinating import serve_coordinator

    _serve(serve_coordinator, folder)


def keeper(folder: Folder) -> None:
    """Run a keeper: it dials the coordinator, and checks and cosigns the ledger."""
    from fedids.deployment.folders import require_role
    from fedids.deployment.parties import serve_party

    require_role(folder, "keeper")
    _serve(serve_party, folder)


def site(folder: Folder) -> None:
    """Run a site: it dials the coordinator, trains on its own logs, and receives models."""
    from fedids.deployment.folders import require_role
    from fedids.deployment.parties import serve_party

    require_role(folder, "site")
    _serve(serve_party, folder)


def _serve(service: Callable[[Path], NoReturn], folder: Path) -> NoReturn:
    """FLARE's threads never end, so the process ends under them. A role is safe to stop at any point."""
    from fedids.deployment.status import describe, log_to_stderr

    log_to_stderr()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    try:
        service(folder.resolve())
    except (FedidsError, OSError) as error:
        print(f"fedids: {describe(error)}", file=sys.stderr, flush=True)
        os._exit(2)
    except Exception:
        traceback.print_exc()
        os._exit(1)
