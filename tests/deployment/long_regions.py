"""`make regions`: two regions and their parent as twenty processes, killed at the steps that join the tiers.

Then one region is cut off while its site detects, and the next training waits for it.
"""

import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import request_training
from fedids.simulation.synthetic.traffic import write_labelled_logs, write_live_logs
from harness.cluster import FEDIDS, Cluster, set_up
from tests.deployment import checks
from tests.deployment.trapped import PATIENCE, PROGRAM, set_traps

# Standard scaling adds the round of statistics, so that its steps are killed too.
TRAINING = {"rounds": 3, "hidden": [16], "local_steps": 20, "scaling": "standard"}
REGIONS = {"coast": ("a1", "a2", "a3"), "inland": ("b1", "b2", "b3")}
SITE_STEPS = ("Invite", "Train of statistics", "Train", "Account", "Announce", "Finish")
BLOCKS = ("Opening", "Relay", "Commitments", "Verdicts", "Aggregation", "Closing")


def found(folder):
    """Returns each site's log."""
    logs = [*write_labelled_logs(folder / "traffic", 600).values()][:3]
    logs += [*write_labelled_logs(folder / "more", 500).values()][:3]
    logs = dict(zip((site for sites in REGIONS.values() for site in sites), logs, strict=True))
    common = {"seed": 3, "training": TRAINING}
    timing = {"grace_seconds": 900, "check_seconds": 2, "answer_seconds": 3000}
    rules, schedule = {"regions": True}, {"deadline": 6000}
    set_up(folder / "top", dict.fromkeys(REGIONS), rules=rules, schedule=schedule, timing=timing, **common)
    for name, sites in REGIONS.items():
        own = {site: logs[site] for site in sites}
        set_up(
            folder / name,
            own,
            parent=f"../../top/{name}",
            schedule={"deadline": 3000},
            timing=timing,
            **common,
        )
    return logs


def finish_despite_kills(clusters, number):
    killed, deadline = [], time.monotonic() + PATIENCE
    stores = [ModelStore(clusters[name].folder / site) for name, sites in REGIONS.items() for site in sites]
    while True:
        unsprung = [trap for cluster in clusters.values() for trap in cluster.folder.glob("traps/*/*")]
        finished = not unsprung and all(cluster.has_finished(number) for cluster in clusters.values())
        time.sleep(0.5)
        for tier, cluster in clusters.items():
            for name, process in list(cluster.running.items()):
                if process.poll() is not None:
                    assert process.returncode == -signal.SIGKILL, cluster.log(name)
                    killed.append(f"{tier}/{name}")
                    cluster.run(name)
                    deadline = time.monotonic() + PATIENCE
        if finished and all(len(store.entries()) == number for store in stores):
            return killed
        assert time.monotonic() < deadline, ([cluster.status() for cluster in clusters.values()], unsprung)


def fedids(*words):
    return subprocess.run([*FEDIDS, *map(str, words)], check=True, text=True, capture_output=True).stdout


def test_two_regions_through_kills_and_a_cut(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")  # a socket's path must be short
    logs = found(folder)
    with ExitStack() as stack:
        clusters = {name: stack.enter_context(Cluster(folder / name, PROGRAM)) for name in ("top", *REGIONS)}
        top, coast, inland = clusters.values()
        set_traps(top, "coordinator", "after Train 2", "after Finish")
        set_traps(top, "inland", "before Train 1", *(f"after {step}" for step in SITE_STEPS))
        set_traps(coast, "coordinator", "after Invite", "after Train 1", "after Account", "after Finish")
        set_traps(
            coast, "coordinator", "before Propose Relay", *(f"after Propose {block}" for block in BLOCKS)
        )
        set_traps(inland, "edge", "after Propose Relay")
        set_traps(inland, "b2", "after Train 2")
        for cluster in clusters.values():
            cluster.run()
        killed = finish_despite_kills(clusters, 1)
        first = folder / "first.safetensors"
        first.write_bytes((top.folder / "coordinator/model.safetensors").read_bytes())

        top.kill("coast")
        request_training(top.folder / "coordinator")
        top.wait_for("the parent misses the region", lambda: top.status().activity == "waiting for coast")
        site, live = coast.folder / "a1", write_live_logs(folder / "traffic")["north"].attacked
        fedids("model", "promote", site)
        assert fedids("detect", ModelStore(site).active_path, live)
        top.run("coast")
        finish_despite_kills(clusters, 2)
    print("killed:", dict(Counter(killed)))
    for name in clusters:
        checks.assert_rounds_count_once(folder / name, {1: 3, 2: 3})
    for name, sites in REGIONS.items():
        for party in ("coordinator", *sites):
            said = fedids("ledger", "verify", folder / name / party, "--parent", top.folder / "core")
            assert "has every block that was followed" in said
    print(said)
    homes = {site: folder / name / site for name, sites in REGIONS.items() for site in sites}
    settings = TRAINING | {"regions": 2}
    checks.assert_model_is_simulates(folder, first, logs, 3, settings, folder / "simulated", homes)
