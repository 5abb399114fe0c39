"""A site's allowlist: a text file of addresses and networks, which people may edit while everything runs."""

from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.intelligence.addresses import Network, network_of

ALLOWLIST_FILE = "allowlist.txt"

_HEADING = "# An address or a network on each line. None is ever reported, matched or exported."


def read_allowlist(state: Path) -> list[Network]:
    networks = []
    for number, line in enumerate(_lines(state), 1):
        if entry := line.partition("#")[0].strip():
            try:
                networks.append(network_of(entry))
            except ValueError as error:
                raise FedidsError(f"{state / ALLOWLIST_FILE}, line {number}: {error}") from None
    return networks


def allow(state: Path, text: str, reason: str = "") -> Network:
    """Add an address or a network, unless it is there already."""
    try:
        network = network_of(text)
    except ValueError as error:
        raise FedidsError(str(error)) from None
    if network not in read_allowlist(state):
        line = f"{network}  # {' '.join(reason.split())}" if reason.strip() else str(network)
        lines = [*(_lines(state) or [_HEADING]), line, ""]
        state.mkdir(mode=0o700, exist_ok=True)
        write_file(state / ALLOWLIST_FILE, "\n".join(lines).encode(errors="replace"))
    return network


def _lines(state: Path) -> list[str]:
    path = state / ALLOWLIST_FILE
    try:
        return path.read_text("utf-8-sig").splitlines() if path.exists() else []
    except UnicodeDecodeError:
        raise FedidsError(f"{path} is not text in UTF-8. Save it as that.") from None
