"""Checking a folder's set-up. Nothing is changed, and only the folder's own coordinator is dialled."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedids.deployment.folders import role_of
from fedids.deployment.upkeep.contents import folders_in
from fedids.deployment.upkeep.doctor import detector, logs, machine, routers
from fedids.deployment.upkeep.doctor.results import Check, Result, run
from fedids.flows import ReadOptions
from fedids.listening.ports import is_url


def examine(
    folder: Path,
    paths: Sequence[Path | str] = (),
    options: ReadOptions | None = None,
    exporters: Sequence[str] = (),
) -> list[Result]:
    """Run every check that applies to `folder`.

    `paths` are logs or ports that a detector is to read. If any are given, `folder` need not exist yet.
    """
    unused = bool(paths) and (not folder.exists() or (folder.is_dir() and not any(folder.iterdir())))
    results = []
    for held in [folder] if unused else folders_in(folder):
        checks: dict[str, Check] = {
            "disk": partial(machine.check_disk, held),
            "permissions": partial(machine.check_permissions, held),
        }
        if role_of(held):
            from fedids.deployment.upkeep.doctor import party  # which a sensor has no use for

            checks |= party.checks_of(held)
        else:
            checks["detector"] = partial(detector.check_state, held)
        results += run(held, checks)
    files = [Path(path) for path in paths if not is_url(path)]
    checks = {
        "logs": partial(logs.check_logs, files, options or ReadOptions()),
        "routers": partial(routers.check_ports, paths, exporters, folder),
    }
    return results + run(folder, checks)
