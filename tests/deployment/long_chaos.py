"""`make chaos`: a site, a keeper and the coordinator are each killed at every step of theirs."""

import shutil

from fedids.deployment.model_store import ModelStore
from fedids.deployment.timetable import request_training
from fedids.experiments.cluster import Cluster, set_up
from fedids.experiments.traffic import write_labelled_logs
from tests.deployment import checks
from tests.deployment.trapped import PROGRAM, ROUND, finish_despite_kills, set_traps, unsprung

SITES = ("north", "east", "south")
SITE_STEPS = ("Invite", "Train of statistics", "Train", "Announce", "Finish")
KEEPER_STEPS = ("Propose Founding", "Propose Opening", *ROUND[1:], "Propose Closing", "Attest")
TRAINING = {"rounds": 3, "hidden": [16], "local_steps": 20}


def after(steps):
    return [f"after {step}" for step in steps]


def test_kill_9_at_every_step(tmp_path):
    logs = {
        site: log for site, log in write_labelled_logs(tmp_path / "traffic", 600).items() if site in SITES
    }
    set_up(tmp_path, logs, seed=3, training=TRAINING, timing={"grace_seconds": 900, "check_seconds": 2})
    with Cluster(tmp_path, PROGRAM) as cluster:
        set_traps(cluster, "east", "before Train", *after(SITE_STEPS))
        set_traps(cluster, "edge", *after(KEEPER_STEPS))
        set_traps(cluster, "coordinator", *after(SITE_STEPS + KEEPER_STEPS))
        set_traps(cluster, "coordinator", *(f"before {step}" for step in ROUND if "Propose" in step))
        cluster.run()
        killed = finish_despite_kills(cluster, 1)
        shutil.copy(tmp_path / "coordinator/model.safetensors", tmp_path / "first.safetensors")

        cluster.stop(["coordinator"])
        checks.edit(tmp_path / "coordinator/coordinator.toml", ('"off"', "8"))
        set_traps(cluster, "south", "before Train", *after(["Invite", "Train", "Account"]))
        set_traps(cluster, "coordinator", *after(["Invite", "Train", "Account"]))
        request_training(tmp_path / "coordinator")
        cluster.run("coordinator")
        killed += finish_despite_kills(cluster, 2)
        cluster.wait_for(
            "all have both", lambda: all(len(ModelStore(tmp_path / s).entries()) == 2 for s in SITES)
        )
        assert unsprung(cluster) == []
    print({name: killed.count(name) for name in killed})
    checks.assert_rounds_count_once(tmp_path, {1: 3, 2: 3})
    checks.assert_budget_is_recorded(tmp_path, SITES, training=2)
    checks.assert_model_is_simulates(
        tmp_path / "first.safetensors", logs, 3, TRAINING, tmp_path / "simulated"
    )
