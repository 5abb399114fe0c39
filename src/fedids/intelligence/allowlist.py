"""Reads and edits a site's allowlist, a text file of addresses, networks and names that people may
edit too.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedids.core.addresses import require_network
from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.core.text import printable
from fedids.detection.incidents.triage.suppressions import End, check_width
from fedids.detection.peers.name_patterns import NamePattern
from fedids.detection.store.database import Store

ALLOWLIST_FILE = "allowlist.txt"

_HEADING = (
    "# An address, a network, a name or *.DOMAIN on each line. None is ever reported, matched or exported."
)
_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class AllowlistLine:
    """One line of the allowlist.

    A valid line has a network or a name pattern in `allowed`, and a bad one a `problem`.
    """

    entry: str
    comment: str
    allowed: End | None = None
    problem: str | None = None


def allowlist_lines(state: Path) -> list[AllowlistLine]:
    found = []
    for number, line in enumerate(_lines(state), 1):
        entry, _, comment = map(str.strip, line.partition("#"))
        if entry:
            try:
                found.append(AllowlistLine(entry, comment, _parsed(entry)))
            except ValueError as error:
                problem = f"{state / ALLOWLIST_FILE}, line {number}: {error}"
                found.append(AllowlistLine(entry, comment, problem=problem))
    return found


def read_allowlist(state: Path) -> list[End]:
    """Return the allowlist, or raise if a line is bad.

    Reporting, exporting and blocking must wait for a fix.
    """
    lines = allowlist_lines(state)
    if problem := next((line.problem for line in lines if line.problem), None):
        raise FedidsError(problem)
    return [line.allowed for line in lines if line.allowed]


def usable_allowlist(state: Path) -> list[End]:
    """Return the valid lines, and log a bad one. This is for matching, which must go on."""
    lines = allowlist_lines(state)
    if problem := next((line.problem for line in lines if line.problem), None):
        _log.warning("%s. The other lines still apply.", problem)
    return [line.allowed for line in lines if line.allowed]


def allow(
    state: Path, text: str, reason: str = "", author: str | None = None, confirmed: bool = False
) -> End:
    """Add an address, a network or a pattern of names, unless it is there already."""
    try:
        entry = _parsed(text)
    except ValueError as error:
        raise FedidsError(str(error)) from None
    check_width(entry, confirmed)
    reason = " ".join(reason.split())
    with Store(state, create=True) as store, store.transaction():  # the lock keeps two people's edits apart
        if entry not in [line.allowed for line in allowlist_lines(state)]:
            store.record(author or local_user(), "allowed", "allowlist", f"{entry} {reason}".strip())
            _write(state, [*(_lines(state) or [_HEADING]), f"{entry}  # {reason}" if reason else f"{entry}"])
    return entry


def disallow(state: Path, text: str, author: str | None = None) -> bool:
    """Remove a network or a name, however it is written, or a bad line. Return whether it was there."""
    with Store(state, create=True) as store, store.transaction():
        lines = _lines(state)
        kept = [line for line in lines if not _canonical(text) or _canonical(line) != _canonical(text)]
        if kept != lines:
            store.record(author or local_user(), "disallowed", "allowlist", _canonical(text))
            _write(state, kept)
    return kept != lines


def _parsed(text: str) -> End:
    try:
        return NamePattern.parse(text) or require_network(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not an address, a network like 198.51.100.0/24, or a name like *.example.org"
        ) from None


def _canonical(line: str) -> str:
    entry = line.partition("#")[0].strip()
    try:
        return str(_parsed(entry))
    except ValueError:
        return printable(entry)  # the console shows a bad line in this form, and sends that back


def _lines(state: Path) -> list[str]:
    path = state / ALLOWLIST_FILE
    return path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []


def _write(state: Path, lines: Sequence[str]) -> None:
    write_file(state / ALLOWLIST_FILE, "\n".join([*lines, ""]).encode(errors="replace"))
