"""A whole federation as separate processes on loopback: `make cluster`.

Only here are all the parties' keys made in one place.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedids.core.errors import FedidsError, import_extra
from fedids.core.storage import write_file
from fedids.deployment import membership
from fedids.deployment.folders import COORDINATOR, init, role_of
from fedids.deployment.joining import accept_welcome, request_to_join
from fedids.deployment.model_store import ModelStore
from fedids.deployment.status import PartyStatus, read_status
from fedids.simulation.traffic import write_labelled_logs, write_live_logs
from harness.processes import Processes, free_port

KEEPERS = ("core", "edge", "cable")
FEDIDS = (sys.executable, "-m", "fedids")


def set_up(folder: Path, logs: Mapping[str, Path], **settings: Any) -> None:
    """Found a federation in `folder`, with a site for each log. `settings` are the federation file's."""
    settings = {"address": f"127.0.0.1:{free_port()}", "epsilon": "off", **settings}
    settings = {"keepers": KEEPERS, "sites": list(logs), **settings}
    write_file(folder / "federation.toml", tomli_w.dumps(settings).encode())
    init(folder / "federation.toml", folder)
    for site, log in logs.items():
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


def demonstrate(folder: Path, rounds: int) -> None:
    import_extra("nvflare", "flare")
    logs = write_labelled_logs(folder / "traffic")
    live = write_live_logs(folder / "traffic")["north"]
    set_up(folder, logs, training={"rounds": rounds})
    print(f"Starting a coordinator, {len(KEEPERS)} keepers and {len(logs)} sites, on synthetic traffic.")
    with Cluster(folder) as cluster:
        cluster.run()
        cluster.wait_for("the training begins", lambda: cluster.status().rounds)
        print(f"All are connected. Training for {rounds} rounds.")
        cluster.wait_for("the training ends", lambda: cluster.has_finished(1), 1800)
        north = folder / "north"
        outputs = ("--state", north / "state", "--to", north / "alerts.jsonl")
        for words in (
            ("federation", "status", folder / COORDINATOR),
            ("model", "promote", north),
            ("model", "list", north),
            ("detect", ModelStore(north).active_path, live.attacked, *outputs),
            ("incidents", "list", north),
            ("ledger", "verify", folder / "core"),
        ):
            print(f"\n$ fedids {' '.join(map(str, words))}", flush=True)
            cluster.call([*FEDIDS, *words])
        if failed := {name: code for name, code in cluster.stop(list(cluster.running)).items() if code}:
            raise FedidsError(f"some parties did not stop cleanly: {failed}")
    print(f"\nEvery process has stopped. Their folders are in {folder}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a whole federation on this machine, then stop it.")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where its new folder goes")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))  # so that the parties are ended too
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        demonstrate(Path(tempfile.mkdtemp(prefix="cluster-", dir=arguments.out)), arguments.rounds)
    except FedidsError as error:
        sys.exit(f"fedids: {error}")


if __name__ == "__main__":
    main()
