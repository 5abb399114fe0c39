"""`make chaos`: a site, a keeper and the coordinator are each killed at every step of theirs.

Then a site is frozen past a real deadline, and last the kills are repeated under differential privacy.
A second test kills them in the round of statistics, which only standard scaling has.
"""

import shutil
from collections import Counter

from fedids.deployment.running.scheduler import request_training
from fedids.federation.history import read_rounds
from fedids.simulation.synthetic.traffic import write_labelled_logs
from harness.cluster import Cluster, set_up
from tests.deployment import checks
from tests.deployment.trapped import PROGRAM, ROUND, finish_despite_kills, set_traps

SITES = ("north", "east", "south", "west")
SITE_STEPS = ("Invite", "Train", "Announce", "Finish")
KEEPER_STEPS = ("Propose Founding", "Propose Opening", *ROUND[1:], "Propose Closing", "Attest")
TRAINING = {"rounds": 3, "hidden": [16], "local_steps": 20}
DEADLINE = 40


def after(steps):
    return [f"after {step}" for step in steps]


def train_again(cluster, training, *replacements):
    cluster.stop(["coordinator"])
    checks.edit(cluster.folder / "coordinator/coordinator.toml", *replacements)
    checks.change_settings(cluster.folder)
    request_training(cluster.folder / "coordinator")
    cluster.run("coordinator")
    return finish_despite_kills(cluster, training)


def found(folder, training):
    """Return each site's log."""
    logs = write_labelled_logs(folder / "traffic", 600)
    logs = {site: logs[site] for site in SITES}
    timing = {"grace_seconds": 900, "check_seconds": 2}
    set_up(folder, logs, seed=3, training=training, schedule={"deadline": 3000}, timing=timing)
    for site in SITES:  # as in a private training, and in the simulation that the model is compared with
        checks.edit(folder / site / "site.toml", ("self_labels = true", "self_labels = false"))
    return logs


def test_kill_9_at_every_step(tmp_path):
    logs = found(tmp_path, TRAINING)
    with Cluster(tmp_path, PROGRAM) as cluster:
        set_traps(cluster, "east", "before Train", *after(SITE_STEPS))
        set_traps(cluster, "edge", *after(KEEPER_STEPS))
        set_traps(cluster, "coordinator", *after(SITE_STEPS + KEEPER_STEPS))
        set_traps(cluster, "coordinator", *(f"before {step}" for step in ROUND if "Propose" in step))
        cluster.run()
        killed = finish_despite_kills(cluster, 1)
        shutil.copy(tmp_path / "coordinator/model.safetensors", tmp_path / "first.safetensors")

        set_traps(cluster, "west", "frozen Train 2")
        killed += train_again(cluster, 2, ("deadline = 3000", f"deadline = {DEADLINE}"))

        set_traps(cluster, "south", "before Train", *after(["Invite", "Train", "Account"]))
        set_traps(cluster, "coordinator", *after(["Invite", "Train", "Account"]))
        killed += train_again(cluster, 3, (f"deadline = {DEADLINE}", "deadline = 3000"), ('"off"', "8"))
    print("killed:", dict(Counter(killed)))
    checks.assert_rounds_count_once(tmp_path, {1: 3, 2: 3, 3: 3})
    checks.assert_budget_is_recorded(tmp_path, SITES, training=3)
    checks.assert_model_is_simulates(
        tmp_path, tmp_path / "first.safetensors", logs, 3, TRAINING, tmp_path / "simulated"
    )
    _, missed, rejoined = (r for r in read_rounds(tmp_path / "coordinator/ledger.sqlite") if r.training == 2)
    assert (missed.void, "west" in missed.accepted, "west" in rejoined.accepted) == (None, False, True)
    assert missed.seconds >= DEADLINE


def test_kill_9_in_the_round_of_statistics(tmp_path):
    training = TRAINING | {"scaling": "standard", "local_steps": 200}
    logs, model = found(tmp_path, training), tmp_path / "coordinator/model.safetensors"
    with Cluster(tmp_path, PROGRAM) as cluster:
        set_traps(cluster, "east", "after Train of statistics")
        set_traps(cluster, "edge", "after Deliver of statistics")
        set_traps(cluster, "coordinator", "after Train of statistics", "after Release of statistics")
        cluster.run()
        print("killed:", dict(Counter(finish_despite_kills(cluster, 1))))
    checks.assert_model_is_simulates(tmp_path, model, logs, 3, training, tmp_path / "simulated")
