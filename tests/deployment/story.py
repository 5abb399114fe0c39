"""What happens to a federation of real processes on FLARE, once, for test_cluster.py to look at.

In the first training a site, a keeper and the coordinator are killed, while three sites report a scanner.
Then an analyst marks an incident, one site is revoked and another enrolled. The second training is private,
and in it one site is frozen and one killed. Last, a site detects with the coordinator down.
"""

import json
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from fedids.deployment.folders import init
from fedids.deployment.joining import membership
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import request_training
from fedids.deployment.running.supervisor import TURNED_AWAY
from fedids.detection.run import detect
from fedids.intelligence.exchange.campaigns import read_campaigns
from fedids.intelligence.indicators import read_indicators
from fedids.intelligence.verdicts import give_verdict
from fedids.simulation.synthetic import traffic
from harness.cluster import FEDIDS, KEEPERS, Cluster, configure_site, set_up
from tests.command import command
from tests.deployment.checks import change_settings, edit
from tests.deployment.trapped import PROGRAM, finish_despite_kills, set_traps
from tests.detection.support import rule_model

MARKER, MARKED_ADDRESS = "Zq7markerXv9planted", "198.51.100.213"
SEED, DEADLINE, TRAINING = 7, 3000, {"rounds": 3, "hidden": [16], "local_steps": 80}

_SETTINGS = {
    "schedule": {"deadline": DEADLINE},
    "timing": {"grace_seconds": 900, "check_seconds": 1, "sightings_seconds": 4},
}


@dataclass
class Story:
    folder: Path
    logs: dict
    live: dict
    killed: list
    campaigns: list
    status: dict
    alerts: list
    exits: dict
    revoked: tuple


def tell(folder, fedids):
    logs = _write_logs(folder / "traffic")
    an_hour_ago = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
    live = traffic.write_live_logs(folder / "traffic", flows=400, start=an_hour_ago)
    set_up(folder, logs, seed=SEED, training=TRAINING, **_SETTINGS)
    for site in logs:  # the second training is private
        edit(folder / site / "site.toml", ("self_labels = true", "self_labels = false"))
    incidents = {}
    for site in traffic.SCANNED_FIRST:
        edit(folder / site / "site.toml", ("share = false", "share = true"))
        incidents[site] = detect(rule_model(), live[site].attacked, state=folder / site / "state").incidents
    # Central sees the scanner too, and has not opted in.
    assert detect(rule_model(), live["north"].attacked, state=folder / "central/state").incidents
    centre, west = folder / "coordinator", folder / "west"

    def west_is_warned():
        return [len(indicator.sites) for indicator in read_indicators(west / "state")] == [3]

    with Cluster(folder, PROGRAM) as cluster:
        killed = _train_in_the_clear(cluster)
        cluster.wait_for("the fourth site is warned", west_is_warned)
        campaigns = read_campaigns(centre)
        for site in ("north", "west"):
            ModelStore(folder / site).promote()
        scan = next(one for one in incidents["east"] if (one.host, one.family) == (traffic.SCANNER, "scan"))
        give_verdict(folder / "east/state", scan.id, "true")
        _replace_a_site(cluster, logs["central"], fedids)
        revoked = _try_the_revoked_site(cluster)
        killed += _train_privately(cluster)
        cluster.wait_for("the fourth site is warned under the new members' key", west_is_warned)
        status = json.loads(fedids("federation", "status", centre, "--json").stdout)
        exits = cluster.stop(["coordinator"])
        detected = fedids(
            "detect", west / "active.safetensors", live["west"].later, "--state", west / "state"
        )
        exits |= cluster.stop(list(cluster.running))
    return Story(folder, logs, live, killed, campaigns, status, detected.stdout.splitlines(), exits, revoked)


def _write_logs(folder):
    logs = traffic.write_labelled_logs(folder, flows=600)
    table = traffic.site_traffic("north", 500, [traffic.Episode("dos", MARKED_ADDRESS, 100)])
    marked = pl.when(pl.col("label") == "Malicious").then(pl.lit(MARKER))
    columns = {name: marked.otherwise(name) for name in ("uid", "service", "history", "detailed-label")}
    traffic.write_conn_log(table.with_columns(**columns), logs["north"])
    return logs


def _train_in_the_clear(cluster):
    centre = cluster.folder / "coordinator"
    set_traps(cluster, "south", "after Train")
    set_traps(cluster, "edge", "after Propose Verdicts")
    set_traps(cluster, "coordinator", "after Release")
    cluster.run()
    cluster.wait_for("the coordinator has read its file", lambda: cluster.status().running)
    # It reads this when it restarts, and must still finish the training as it began it.
    edit(centre / "coordinator.toml", ('"off"', "8"), ("rounds = 3", 'rounds = 4\npersonalisation = "off"'))
    killed = finish_despite_kills(cluster, 1)
    shutil.copy(centre / "model.safetensors", cluster.folder / "first.safetensors")
    return killed


def _replace_a_site(cluster, log, fedids):
    """Enrol coast and revoke central on the running federation, each command on its own operator's folder."""
    folder, centre, coast = cluster.folder, cluster.folder / "coordinator", cluster.folder / "coast"
    edit(folder / "federation.toml", ('"central"', '"coast"'))
    init(folder / "federation.toml", folder)
    configure_site(coast, log)
    edit(coast / "site.toml", ('"manually"', '"if-no-worse"'), ("# incidents_per_day", "incidents_per_day"))
    edit(coast / "site.toml", ("self_labels = true", "self_labels = false"))
    request = fedids("federation", "join", coast).stdout.strip()
    approvals = [membership.approve_enrolment(folder / keeper, Path(request))[1] for keeper in KEEPERS[1:]]
    approvals += [fedids("federation", "approve", folder / KEEPERS[0], request).stdout.strip()]
    welcome = fedids("federation", "enrol", centre, request, *approvals).stdout.strip()
    fedids("federation", "join", coast, welcome)
    cluster.run("coast")
    approvals = [membership.approve_revocation(folder / keeper, "central")[1] for keeper in KEEPERS]
    fedids("federation", "revoke", centre, *approvals)
    assert cluster.running["central"].wait(600) == TURNED_AWAY
    cluster.kill("central")
    cluster.wait_for("coast has the first model", ModelStore(coast).entries)


def _try_the_revoked_site(cluster):
    """What `doctor` and then `up` say at central."""
    central = cluster.folder / "central"
    edit(central / "site.toml", ("[detector]", "[console]\nenabled = false\n[detector]\nenabled = false"))
    said = command("doctor", central, status=1)
    cluster.start("central-up", [*FEDIDS, "up", central])
    cluster.wait_for("the site ends", lambda: "again" in cluster.log("central-up"))
    cluster.stop(["central-up"])
    return said, cluster.log("central-up")


def _train_privately(cluster):
    change_settings(cluster.folder)
    set_traps(cluster, "west", "frozen Train")
    set_traps(cluster, "coordinator", "overdue Train")
    set_traps(cluster, "east", "after Train 2")
    request_training(cluster.folder / "coordinator")
    return finish_despite_kills(cluster, 2)
