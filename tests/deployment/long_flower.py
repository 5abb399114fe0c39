"""`make flower`: the real roles under `flwr run`, which starts a process for each message."""

from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import request_training
from fedids.deployment.running.status import read_status
from fedids.ledger.audit import verify
from fedids.models.file import load_model
from fedids.simulation.synthetic.traffic import write_labelled_logs
from harness.cluster import KEEPERS, set_up
from harness.flower_network import run_on_flower, start_run
from harness.processes import Processes
from tests.command import command
from tests.deployment import checks, test_investigating
from tests.deployment.running.test_service import until_idle
from tests.deployment.test_upgrade import running
from tests.paths import ROOT

SITES = ("north", "east", "south")
TRAINING = {"rounds": 1, "hidden": [16], "local_steps": 20}


def test_flwr_run_gives_the_model_that_simulate_gives(tmp_path):
    logs = write_labelled_logs(tmp_path / "traffic", 600)
    logs = {site: logs[site] for site in SITES}
    set_up(tmp_path, logs, seed=3, training=TRAINING, timing={"sightings_seconds": 3000})
    nodes = {name: f'folder="{tmp_path / name}"' for name in (*KEEPERS, *SITES)}
    for site in SITES:  # as in the simulation that it is compared with
        checks.edit(tmp_path / site / "site.toml", ("self_labels = true", "self_labels = false"))
    with Processes(tmp_path / "output") as processes:
        centre = f'folder="{tmp_path / "coordinator"}"'
        run_on_flower(processes, tmp_path / "flower", ROOT / "examples/flower", nodes, centre)
        processes.wait_for("the run ends", lambda: processes.running["run"].poll() == 0, 3000)
    assert [ModelStore(tmp_path / site).candidate().number for site in SITES] == [1, 1, 1]
    checks.assert_rounds_count_once(tmp_path, {1: 1})
    model = tmp_path / "coordinator/model.safetensors"
    checks.assert_model_is_simulates(tmp_path, model, logs, 3, TRAINING, tmp_path / "simulated")


def test_sites_object_to_a_spoiled_model_and_an_investigation_gives_a_sound_one(tmp_path):
    training = test_investigating.TRAINING | {"rounds": 1, "local_steps": 200, "strategy": "fedavg"}
    home, sites = test_investigating.found(tmp_path, training), (*SITES, "west")
    centre, app = home / "coordinator", ROOT / "examples/flower"
    checks.edit(centre / "coordinator.toml", ("grace_seconds = 0.1", "sightings_seconds = 3000"))
    with running(home) as coordinator:
        assert until_idle(coordinator).review.objections == 0
    test_investigating.write_log(home, "west", 2000, flipped=True)
    for site in sites:
        checks.edit(home / site / "site.toml", ("investigations = false", "investigations = true"))
    request_training(centre)
    nodes = {name: f'folder="{home / name}"' for name in (*KEEPERS, *sites)}
    with Processes(home / "output") as processes:
        run_on_flower(processes, home / "flower", app, nodes, f'folder="{centre}"')
        processes.wait_for("the training ends", lambda: processes.running["run"].poll() == 0, 3000)
        assert "objected to the model of training 2. No site was given it" in read_status(centre).warnings[0]
        command("federation", "investigate", centre, *test_investigating.approvals(home))
        start_run(processes, app, f'folder="{centre}"')
        processes.wait_for("the investigation ends", lambda: processes.running["run"].poll() == 0, 6000)
    for site in SITES:
        store = ModelStore(home / site)
        assert load_model(store.path(2)).ensemble.admitted[-1]
        assert store.entries()[1].comparison.candidate.f1 > 0.95
    assert len(verify(home / "core", against=centre, complete=True).chain.run.candidates) == 4
