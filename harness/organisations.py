"""Three organisations on loopback, with the commands that their operators would type: `make cluster`."""

import argparse
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedids.core.errors import FedidsError, import_extra
from fedids.core.storage import write_file
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.status import PartyStatus, read_status
from fedids.detection.store.database import Store
from fedids.simulation.synthetic.traffic import write_labelled_logs, write_live_logs
from harness.cluster import FEDIDS
from harness.processes import Processes, free_port

ORGANISATIONS: dict[str, dict[str, Any]] = {
    "acme": {"coordinator": True, "keeper": "core", "site": "north"},
    "birch": {"keeper": "edge", "site": "east"},
    "cedar": {"keeper": "cable", "site": "south"},
}


class Organisations(Processes):
    """Each has a folder of its name in `folder`. Every command is shown as it is run."""

    def __init__(self, folder: Path) -> None:
        # They share this machine's cores, and idle BLAS threads would spin against them.
        super().__init__(folder / "output", {"OPENBLAS_NUM_THREADS": "1"})
        self.folder = folder

    def fedids(self, *words: object, background: str | None = None) -> None:
        print(f"$ fedids {' '.join(map(str, words))}{' &' * bool(background)}", flush=True)
        if background:
            self.start(background, [*FEDIDS, *words], answered="join" in words)
        else:
            self.call([*FEDIDS, *words])

    def up(self, name: str) -> None:
        self.fedids("up", self.folder / name, background=name)

    def found(self, logs: Mapping[str, Path], **settings: Any) -> None:
        """`logs` has each site's. `settings` are the federation file's."""
        file, address = self.folder / "federation.toml", f"127.0.0.1:{free_port()}"
        settings = {"address": address, "epsilon": "off", "organisations": ORGANISATIONS, **settings}
        write_file(file, tomli_w.dumps(settings).encode())
        self.fedids("federation", "init", file, "--out", self.folder)
        self.up("acme")
        for name, holds in ORGANISATIONS.items():
            self.join(name, logs[holds["site"]])
        seen = {self.fingerprint_seen_by(name) for name in ORGANISATIONS}
        if len(seen) > 1:
            raise FedidsError(f"the organisations see different fingerprints: {seen}")
        print(f"Each sees the fingerprint {min(seen)}, and answers yes.")
        for name in ORGANISATIONS:
            self.confirm(name)

    def join(self, name: str, logs: Path) -> None:
        invitation, choices = self.folder / f"{name}.invitation", ("--logs", logs, "--epsilon", "off")
        self.fedids(
            "federation", "join", invitation, *choices, "--out", self.folder / name, background=f"{name}-join"
        )

    def fingerprint_seen_by(self, name: str) -> str:
        shown = re.compile(r"(\w{64})  the federation")
        return self.wait_for(f"{name} sees the fingerprint", lambda: shown.search(self.log(f"{name}-join")))[
            1
        ]

    def confirm(self, name: str) -> None:
        joining = self.running[f"{name}-join"]
        joining.communicate(b"yes\n")
        if joining.returncode:
            raise FedidsError(f"{name} could not join:\n{self.log(f'{name}-join')}")
        del self.running[f"{name}-join"]
        if name not in self.running:
            self.up(name)

    def status(self) -> PartyStatus:
        return read_status(self.folder / "acme/coordinator")


def demonstrate(folder: Path, rounds: int) -> None:
    import_extra("nvflare", "flare")
    logs = {site: log.parent for site, log in write_labelled_logs(folder / "traffic").items()}
    later = write_live_logs(folder / "later")["north"].attacked
    north = folder / "acme/north"

    def detects_with_a_model() -> bool:
        with Store(north / "state") as store:
            return bool(store.status().model)

    def has_read(rows: int) -> bool:
        with Store(north / "state") as store:
            return store.status().rows_read >= rows

    print("Three organisations found a federation, and train on synthetic traffic.")
    with Organisations(folder) as cluster:
        cluster.found(logs, training={"rounds": rounds})
        cluster.wait_for("the training begins", lambda: cluster.status().rounds)
        print(f"All are connected, and their detectors run without a model. Training for {rounds} rounds.")
        cluster.wait_for("the model arrives", ModelStore(north).entries, 1800)
        cluster.fedids("model", "promote", north)
        cluster.wait_for("the detector has the model", detects_with_a_model)
        _append(later, logs["north"] / "conn.log")
        rows = sum(line[0] != "#" for line in (logs["north"] / "conn.log").read_text().splitlines())
        cluster.wait_for("the detector has read the new traffic", lambda: has_read(rows))
        cluster.fedids("federation", "status", folder / "acme")
        cluster.fedids("model", "list", north)
        cluster.fedids("incidents", "list", north)
        cluster.fedids("ledger", "verify", folder / "birch/edge")
        if failed := {name: code for name, code in cluster.stop(list(cluster.running)).items() if code}:
            raise FedidsError(f"some organisations did not stop cleanly: {failed}")
    print(f"\nEvery process has stopped. Their folders are in {folder}.")


def _append(traffic: Path, log: Path) -> None:
    with log.open("ab") as stream:
        stream.write(traffic.read_bytes())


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
