"""A site's allowlist: a text file of addresses and networks, which people may edit while everything runs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.detection.incidents.suppressions import check_width
from fedids.detection.store import Store
from fedids.intelligence.addresses import Network, network_of

ALLOWLIST_FILE = "allowlist.txt"

_HEADING = "# An address or a network on each line. None is ever reported, matched or exported."
_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class AllowlistLine:
    """It has a `network`, or else a `problem`."""

    entry: str
    comment: str
    network: Network | None = None
    problem: str | None = None


def allowlist_lines(state: Path) -> list[AllowlistLine]:
    found = []
    for number, line in enumerate(_lines(state), 1):
        entry, _, comment = map(str.strip, line.partition("#"))
        if entry:
            try:
                found.append(AllowlistLine(entry, comment, network_of(entry)))
            except ValueError as error:
                problem = f"{state / ALLOWLIST_FILE}, line {number}: {error}"
                found.append(AllowlistLine(entry, comment, problem=problem))
    return found


def read_allowlist(state: Path) -> list[Network]:
    """For reporting, exporting and blocking, which must wait while a line cannot be understood."""
    lines = allowlist_lines(state)
    if problem := next((line.problem for line in lines if line.problem), None):
        raise FedidsError(problem)
    return [line.network for line in lines if line.network]


def usable_allowlist(state: Path) -> list[Network]:
    """For matching, which must go on. A bad line is logged and passed over."""
    lines = allowlist_lines(state)
    if problem := next((line.problem for line in lines if line.problem), None):
        _log.warning("%s. The other lines hold.", problem)
    return [line.network for line in lines if line.network]


def allow(
    state: Path, text: str, reason: str = "", author: str | None = None, confirmed: bool = False
) -> Network:
    """Add an address or a network, unless it is there already."""
    try:
        network = network_of(text)
    except ValueError as error:
        raise FedidsError(str(error)) from None
    check_width(network, confirmed)
    reason = " ".join(reason.split())
    with Store(state, create=True) as store, store.transaction():  # which keeps two people's edits apart
        if network not in [line.network for line in allowlist_lines(state)]:
            store.record(author or local_user(), "allowed", "allowlist", f"{network} {reason}".strip())
            _write(
                state, [*(_lines(state) or [_HEADING]), f"{network}  # {reason}" if reason else f"{network}"]
            )
    return network


def disallow(state: Path, text: str, author: str | None = None) -> bool:
    """Remove a network, in any spelling, or a bad line. Returns whether it was there."""
    with Store(state, create=True) as store, store.transaction():
        lines = _lines(state)
        kept = [line for line in lines if not _spelt(text) or _spelt(line) != _spelt(text)]
        if kept != lines:
            store.record(author or local_user(), "disallowed", "allowlist", _spelt(text))
            _write(state, kept)
    return kept != lines


def _spelt(line: str) -> str:
    entry = line.partition("#")[0].strip()
    try:
        return str(network_of(entry))
    except ValueError:
        return entry


def _lines(state: Path) -> list[str]:
    path = state / ALLOWLIST_FILE
    return path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []


def _write(state: Path, lines: Sequence[str]) -> None:
    write_file(state / ALLOWLIST_FILE, "\n".join([*lines, ""]).encode(errors="replace"))
