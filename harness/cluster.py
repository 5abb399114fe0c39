"""A whole federation as separate processes on loopback, one for each party, for tests to kill and measure.

Only here are all the parties' keys made in one place.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedids.core.storage import write_file
from fedids.deployment.folders import COORDINATOR, init, role_of
from fedids.deployment.joining import membership
from fedids.deployment.joining.by_files import accept_welcome, request_to_join
from fedids.deployment.running.status import PartyStatus, read_status
from harness.processes import Processes, free_port

KEEPERS = ("core", "edge", "cable")
FEDIDS = (sys.executable, "-m", "fedids")


def set_up(folder: Path, logs: Mapping[str, Path | None], **settings: Any) -> None:
    """Found a federation in `folder`, with a site for each log and a region's uplink for each None.

    `settings` are the federation file's.
    """
    settings = {"address": f"127.0.0.1:{free_port()}", "epsilon": "off", **settings}
    settings = {"keepers": KEEPERS, "sites": list(logs), **settings}
    write_file(folder / "federation.toml", tomli_w.dumps(settings).encode())
    init(folder / "federation.toml", folder)
    for site, log in logs.items():
        if log:
            configure_site(folder / site, log)
    requests = [request_to_join(folder / name) for name in (*settings["keepers"], *logs)]
    for welcome in membership.enrol(folder / COORDINATOR, requests):
        accept_welcome(folder / welcome.stem, welcome)


def configure_site(folder: Path, log: Path) -> None:
    """What a site's operator does: name the data, and accept the epsilon that the federation asks for."""
    text = (folder / "site.toml").read_text().replace("# epsilon =", "epsilon =")
    paths = tomli_w.dumps({"paths": [str(log.resolve())]}).strip()
    write_file(folder / "site.toml", text.replace('paths = ["logs"]', paths).encode())


class Cluster(Processes):
    """The parties whose folders lie in `folder`, each run by `program ROLE DIR`."""

    def __init__(self, folder: Path, program: Sequence[object] = FEDIDS) -> None:
        # The parties share this machine's cores, and idle BLAS threads would spin against them.
        super().__init__(folder / "output", {"OPENBLAS_NUM_THREADS": "1"})
        self.folder, self._program = folder, program

    def run(self, *names: str) -> None:
        """Start these parties, or all."""
        for name in names or [path.name for path in sorted(self.folder.iterdir()) if role_of(path)]:
            self.start(name, [*self._program, role_of(self.folder / name), self.folder / name])

    def status(self, name: str = COORDINATOR) -> PartyStatus:
        return read_status(self.folder / name)

    def has_finished(self, training: int) -> bool:
        """Whether that training has closed and its model has been handed out."""
        status = self.status()
        return status.running and status.training == training and status.activity.startswith("idle")
