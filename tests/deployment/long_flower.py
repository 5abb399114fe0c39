"""A secure round of the real roles under `flwr run`. Flower starts a process for each of some 90 messages."""

from fedids.deployment.model_store import ModelStore
from fedids.simulation.traffic import write_labelled_logs
from harness.cluster import KEEPERS, set_up
from harness.flower_network import run_on_flower
from harness.processes import Processes
from tests.deployment import checks
from tests.deployment.trapped import ROOT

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
