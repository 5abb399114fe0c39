"""The transport for deployments: NVIDIA FLARE's server and client, with the roles as their components.

FLARE keeps its state in module globals, so a process can hold one end only, and must finish with `os._exit`.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from fedids.core.errors import FedidsError, import_extra
from fedids.federation.transports import Endpoint
from fedids.federation.transports.flare.posts import Answerer
from fedids.federation.transports.flare.tls import obstacle
from fedids.federation.transports.flare.workspace import Address, Credentials

if TYPE_CHECKING:
    from fedids.federation.transports.flare.client import Connection
    from fedids.federation.transports.flare.server import FlareTransport

__all__ = ["Address", "Credentials", "dial", "listen", "obstacle"]

FLARE_VERSION = "2.9.0"


def listen(
    workspace: Path, address: Address, credentials: Credentials, answer: Answerer | None = None
) -> "FlareTransport":
    """Start the coordinator's end, on exactly that address."""
    _require_flare()
    from fedids.federation.transports.flare.server import FlareTransport

    return FlareTransport.start(workspace, address, credentials, answer)


def dial(
    workspace: Path, address: Address, credentials: Credentials, name: str, party: Endpoint
) -> "Connection":
    """Start a site's or keeper's end, which answers in the background and dials again when cut off."""
    _require_flare()
    from fedids.federation.transports.flare.client import Connection

    return Connection.start(workspace, address, credentials, name, party)


def _require_flare() -> None:
    found = import_extra("nvflare", "flare").__version__
    if found != FLARE_VERSION:
        # `hardening` replaces parts of FLARE by name, and in another release that could silently miss.
        raise FedidsError(
            f"nvflare {found} is installed, and fedids works with {FLARE_VERSION} only. "
            f"Run: pip install nvflare=={FLARE_VERSION}"
        )
