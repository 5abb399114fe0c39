"""A ledger's size before and after pruning, and a restore, with real processes on loopback.

Four sites train the default model three times for 36 rounds, on synthetic traffic and with few local steps,
which do not change a ledger's size. All prune while they run. Then the coordinator, a keeper and a site are
killed in a fourth training, and restored from backups that were taken during the first.
"""

import shutil
import tempfile
from pathlib import Path

from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import request_training
from fedids.simulation.synthetic.traffic import write_labelled_logs
from harness.cluster import FEDIDS, Cluster, set_up

LOST = ("coordinator", "core", "north")


def main(work: Path) -> None:
    home, logs = work / "federation", write_labelled_logs(work / "traffic", 1000)
    set_up(
        home,
        dict(list(logs.items())[:4]),
        training={"rounds": 36, "local_steps": 4, "personalisation": "off"},
    )
    with Cluster(home) as cluster:

        def wait_until_in(training: int) -> None:
            cluster.wait_for(
                "it was under way", lambda: (s := cluster.status()).training == training and s.round > 2
            )

        def finish(training: int) -> None:
            cluster.wait_for(f"training {training} finished", lambda: cluster.has_finished(training), 1200)

        cluster.run()
        wait_until_in(1)
        for name in LOST:
            cluster.call([*FEDIDS, "backup", home / name, work / f"{name}.tar.gz"])
        for training in (1, 2, 3):
            finish(training)
            if training < 3:
                request_training(home / "coordinator")
        cluster.call([*FEDIDS, "ledger", "prune", home])
        request_training(home / "coordinator")
        wait_until_in(4)
        for name in LOST:
            cluster.kill(name)
            shutil.rmtree(home / name)
            cluster.call([*FEDIDS, "restore", work / f"{name}.tar.gz", home / name])
        cluster.run(*LOST)
        finish(4)
        blocks = [entry.block for entry in ModelStore(home / "north").entries()]
        objection = cluster.status("north").objection or "none"
        print(f"north has the models of blocks {blocks}. Its objection: {objection}", flush=True)
        cluster.call([*FEDIDS, "ledger", "verify", home / "coordinator", "--checkpoint", home / "core"])
        cluster.call([*FEDIDS, "doctor", home])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
