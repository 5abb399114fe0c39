"""Checks of the machine: its disk, the files' modes, its clock and the installed packages."""

import os
import shlex
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

from fedids.core.times import TO_THE_MINUTE, in_words
from fedids.deployment.upkeep.doctor.results import Remarks

_LITTLE_ROOM = 256e6
_CLOCK_SLACK = timedelta(minutes=5)
# These files hold keys, or a site's addresses, rows or gradients.
_PRIVATE = ("*.key", "site.state", "training.parquet", "users.json", "state.sqlite", "response.sqlite")


def check_disk(folder: Path) -> Remarks:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    if not os.access(nearest, os.W_OK | os.X_OK):
        yield "problem", f"this user cannot write to {nearest}. Run this as the user that runs fedids."
    elif free < _LITTLE_ROOM:
        yield "problem", f"only {free / 1e6:,.0f} MB are free on the disk of {nearest}. Free some space."
    else:
        yield "ok", f"{free / 1e9:,.1f} GB free"


def check_permissions(folder: Path) -> Remarks:
    if not folder.exists():
        return
    places = (folder, folder / "tls", folder / "state")
    private = sorted(path for place in places for pattern in _PRIVATE for path in place.glob(pattern))
    exposed = [str(path) for path in private if path.stat().st_mode & 0o077]
    owner = folder.stat().st_uid
    # A command that was run with sudo can leave files that the party's own user cannot open.
    foreign = [str(path) for path in private if owner and path.stat().st_uid != owner]
    if exposed:
        yield "problem", f"other users may open private files. Run: chmod 600 {shlex.join(exposed)}"
    if foreign:
        yield (
            "problem",
            f"private files have another owner than their folder. Run: chown {owner} {shlex.join(foreign)}",
        )
    if folder.stat().st_mode & 0o002:
        yield "problem", f"any user may replace its files. Run: chmod o-w {shlex.quote(str(folder))}"
    elif not exposed and not foreign:
        yield "ok", "only their owner can read the private files"


def check_clock(past: Mapping[str, datetime]) -> Remarks:
    """Check that nothing is dated in the future. `past` maps things that have happened to their times."""
    now = datetime.now(UTC)
    what, latest = max(past.items(), key=lambda item: item[1], default=("", now))
    if latest > now + _CLOCK_SLACK:
        yield (
            "problem",
            f"it is {in_words(now)} here, yet {what} at {latest:{TO_THE_MINUTE}}. One of "
            "the clocks is or was wrong: set this one by NTP.",
        )
    elif past:
        yield "ok", "nothing here is dated in the future"


def check_installed(modules: Mapping[str, str]) -> Remarks:
    """Check that modules are installed. Each maps to the extra that brings it, or to "" if it needs none."""
    missing = {extra: module for module, extra in modules.items() if find_spec(module) is None}
    for extra, module in missing.items():
        wanted = f"'.[{extra}]'" if extra else "."
        yield "problem", f"{module} is not installed. In the fedids checkout, run: pip install {wanted}"
    if not missing:
        yield "ok", "all that it needs is installed"
