"""Five sites, three keepers and a coordinator as real processes on FLARE, through two trainings.

In the first, a site, a keeper and the coordinator are killed. Then one site is revoked and another enrolled.
The second is private, and in it one site is killed and one frozen. Every test looks at what they left.
"""

import base64
import json
import shutil
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedids.deployment import membership
from fedids.deployment.folders import init
from fedids.deployment.model_store import ModelStore
from fedids.deployment.papers import foundation_of
from fedids.deployment.parties import DeployedParty
from fedids.experiments import traffic
from fedids.experiments.cluster import KEEPERS, Cluster, configure_site, set_up
from fedids.federation.history import read_rounds
from fedids.federation.messages import Announce, Declined, Message
from fedids.models.file import load_model
from fedids.trust.identity import Identity
from fedids.trust.records import digest
from fedids.trust.signed import Signed
from tests.deployment.checks import (
    assert_budget_is_recorded,
    assert_model_is_simulates,
    assert_rounds_count_once,
    edit,
)
from tests.deployment.trapped import PROGRAM, finish_despite_kills, set_traps, unsprung

MARKER, MARKED_ADDRESS = "Zq7markerXv9planted", "198.51.100.213"
SEED, TRAINING = 7, {"rounds": 3, "hidden": [16], "local_steps": 20}
PATIENT = {"grace_seconds": 900, "check_seconds": 2}


@dataclass
class Story:
    folder: Path
    logs: dict
    killed: list
    connected: dict
    revoked_said: str
    exits: dict


def write_logs(folder):
    logs = traffic.write_labelled_logs(folder, flows=600)
    table = traffic.site_traffic("north", 500, [traffic.Episode("dos", MARKED_ADDRESS, 100)])
    marked = (pl.when(pl.col("label") == "Malicious").then(pl.lit(MARKER)).otherwise(name).alias(name)
        for name in ("uid", "service", "history", "detailed-label"))  # fmt: skip
    traffic.write_conn_log(table.with_columns(marked), logs["north"])
    return logs


def replace_a_site(cluster, log, fedids):
    """Revoke central and enrol coast on the running federation, each command on its own operator's folder."""
    folder, centre = cluster.folder, cluster.folder / "coordinator"
    edit(folder / "federation.toml", ('"central"', '"coast"'))
    init(folder / "federation.toml", folder)
    configure_site(folder / "coast", log)
    edit(
        folder / "coast/site.toml",
        ('"manually"', '"if-no-worse"'),
        ("# incidents_per_day", "incidents_per_day"),
    )
    request = fedids("federation", "join", folder / "coast").stdout.strip()
    approvals = [membership.approve_enrolment(folder / keeper, Path(request))[1] for keeper in KEEPERS[1:]]
    approvals += [fedids("federation", "approve", folder / KEEPERS[0], request).stdout.strip()]
    welcome = fedids("federation", "enrol", centre, request, *approvals).stdout.strip()
    fedids("federation", "join", folder / "coast", welcome)
    cluster.run("coast")
    approvals = [membership.approve_revocation(folder / keeper, "central")[1] for keeper in KEEPERS]
    fedids("federation", "revoke", centre, "central", *approvals)
    assert cluster.running.pop("central").wait(600) == 2
    return cluster.log("central")


def train_privately(cluster, fedids):
    centre = cluster.folder / "coordinator"
    cluster.stop(["coordinator"])
    edit(centre / "coordinator.toml", ('"off"', "8"), ("rounds = 3", "rounds = 6"), ("= 3000", "= 6"))
    set_traps(cluster, "east", "after Train")
    set_traps(cluster, "west", "frozen Train")
    fedids("federation", "train", centre)
    cluster.run("coordinator")

    def thaw():
        if any(record.training == 2 and not record.void for record in read_rounds(centre / "ledger.sqlite")):
            cluster.running["west"].send_signal(signal.SIGCONT)

    return finish_despite_kills(cluster, 2, thaw)


@pytest.fixture(scope="module")
def story(tmp_path_factory, fedids):
    folder = tmp_path_factory.mktemp("cluster")
    logs = write_logs(folder / "traffic")
    settings = {"schedule": {"deadline": 3000}, "rules": {"void_limit": 100}, "timing": PATIENT}
    set_up(folder, logs, seed=SEED, training=TRAINING, **settings)
    with Cluster(folder, PROGRAM) as cluster:
        set_traps(cluster, "south", "after Train")
        set_traps(cluster, "edge", "after Propose Verdicts")
        set_traps(cluster, "coordinator", "after Release")
        cluster.run()
        killed = finish_despite_kills(cluster, 1)
        shutil.copy(folder / "coordinator/model.safetensors", folder / "first.safetensors")
        ModelStore(folder / "north").promote()
        said = replace_a_site(cluster, logs["central"], fedids)
        killed += train_privately(cluster, fedids)
        cluster.wait_for("west has the model", lambda: len(ModelStore(folder / "west").entries()) == 2)
        connected = json.loads(fedids("federation", "status", folder / "coordinator", "--json").stdout)
        assert unsprung(cluster) == []
        return Story(folder, logs, killed, connected, said, cluster.stop(list(cluster.running)))


def sent(story, party, pattern):
    return [path.read_bytes() for path in sorted((story.folder / "wire" / party).glob(pattern))]


def refusal(party, request):
    return Message.from_bytes(party.handle(request)).signed.read(Declined).reason


@pytest.fixture
def forgetful_site(story, tmp_path):
    """A copy of north that has seen no ledger and no model, and so is the easiest to deceive."""
    gone = shutil.ignore_patterns("site.state", "models", "active.safetensors")
    return shutil.copytree(story.folder / "north", tmp_path / "north", ignore=gone)


def test_the_model_is_the_one_that_simulate_gives_although_three_parties_were_killed(story, tmp_path):
    assert story.killed[:3] == ["south", "edge", "coordinator"]
    assert_model_is_simulates(story.folder / "first.safetensors", story.logs, SEED, TRAINING, tmp_path)


def test_every_copy_of_the_ledger_verifies_and_no_round_counts_twice(story):
    assert_rounds_count_once(story.folder, {1: 3, 2: 6})


def test_no_privacy_is_spent_without_being_recorded(story):
    assert story.killed[3:] == ["east"]
    assert_budget_is_recorded(story.folder, ["north", "east", "south", "west", "coast"], training=2)


def test_a_frozen_site_misses_the_deadline_and_rejoins(story):
    rounds = [
        r for r in read_rounds(story.folder / "coordinator/ledger.sqlite") if r.training == 2 and not r.void
    ]
    took_part = ["west" in (*record.accepted, *record.excluded) for record in rounds]
    assert not took_part[0]
    assert any(took_part)


def test_a_revoked_site_is_out_and_an_enrolled_one_is_in(story):
    assert "it has been revoked" in story.revoked_said
    assert story.connected["connected"] == sorted([*KEEPERS, "north", "east", "south", "west", "coast"])
    rounds = [r for r in read_rounds(story.folder / "core/ledger.sqlite") if r.training == 2]
    assert {site for record in rounds for site in record.accepted} >= {"coast"}
    assert membership.roll_of(story.folder / "core").revoked == {"central"}


def test_every_process_stops_cleanly(story):
    assert list(story.exits.values()) == [0] * 9
    assert not any("Traceback" in path.read_text() for path in story.folder.glob("output/*.log"))


def test_a_marker_in_a_sites_rows_is_in_no_message_and_no_file_of_another_party(story):
    rows = pl.read_parquet(story.folder / "north/training.parquet")
    assert {MARKER, MARKED_ADDRESS} <= {*rows["uid"], *rows["src_ip"]}
    plain = [MARKER.encode(), MARKER.lower().encode(), MARKED_ADDRESS.encode()]
    encoded = [base64.urlsafe_b64encode(bytes(shift) + text)[4:-4] for text in plain for shift in range(3)]
    files = [path for name in ("wire", "coordinator", *KEEPERS) for path in (story.folder / name).rglob("*")]
    content = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"Upload" in content
    assert [text for text in plain + encoded if text in content] == []


def test_the_audit_log_lists_every_message_that_left(story):
    lines = [json.loads(line) for line in (story.folder / "south/audit.jsonl").read_text().splitlines()]
    left = [(Message.from_bytes(m).signed.kind, len(m), digest(m)) for m in sent(story, "south", "*.out")]
    assert Counter((line["kind"], line["bytes"], line["sha256"]) for line in lines) == Counter(left)


def test_a_new_model_is_a_candidate_beside_the_active_one_unless_the_site_chose_otherwise(story):
    store = ModelStore(story.folder / "north")
    first, second = store.entries()
    assert (first.standing, second.standing) == ("active", "candidate")
    assert second.comparison.active == first.comparison.candidate
    assert first.comparison.candidate.f1 > 0.5
    assert first.comparison.candidate.incidents_per_day > 0
    shared = load_model(story.folder / "first.safetensors")
    assert not np.array_equal(load_model(store.path(1)).weights, shared.weights)
    assert "calibration" in load_model(story.folder / "coast/active.safetensors").notes


def test_an_older_model_passed_off_as_the_newest_is_refused(story, forgetful_site, tmp_path):
    announce, finish = sent(story, "north", "*Announce.in")[0], sent(story, "north", "*Finish.in")[0]
    current = DeployedParty(shutil.copytree(story.folder / "north", tmp_path / "current", symlinks=True))
    assert "older than the ledger seen before" in refusal(current, finish)
    site = DeployedParty(forgetful_site)
    assert Message.from_bytes(site.handle(announce)).signed.kind == "Challenge"
    assert "proof" in refusal(site, finish)
    assert ModelStore(forgetful_site).entries() == []


def test_a_model_without_a_quorum_of_keepers_is_refused(story, forgetful_site):
    proof = Message.from_bytes(sent(story, "north", "*Announce.in")[-1]).signed.read(Announce).proof
    short = proof.model_copy(update={"note": "".join(proof.note.splitlines(keepends=True)[:-1])})
    coordinator, charter = Identity.load(story.folder / "coordinator"), foundation_of(forgetful_site).charter
    request = Message(Signed.make(coordinator, charter.id, "north", 0, Announce(proof=short))).to_bytes()
    assert "2 keepers cosigned the checkpoint, and a quorum is 3" in refusal(
        DeployedParty(forgetful_site), request
    )


def test_a_site_refuses_less_privacy_than_its_own_file_asks_for(story, forgetful_site):
    edit(forgetful_site / "site.toml", ('epsilon = "off"', "epsilon = 3"))
    site = DeployedParty(forgetful_site)
    for invite in sent(story, "north", "*Invite.in")[:1] + sent(story, "north", "*Train.in")[:1]:
        assert "requires an epsilon of at most 3" in refusal(site, invite)


def test_the_cause_of_a_failure_stays_at_the_site(story, forgetful_site):
    (forgetful_site / "bad.log").write_text(f"{MARKER}\n")
    edit(forgetful_site / "site.toml", (str(story.logs["north"]), "bad.log"))
    site = DeployedParty(forgetful_site)
    assert refusal(site, sent(story, "north", "*Invite.in")[0]).startswith("it has a problem of its own")
    assert "bad.log" in site.reporter.status.last_error


def test_on_a_full_disk_nothing_leaves_a_site_until_there_is_room(story, forgetful_site):
    invite, site = sent(story, "north", "*Invite.in")[0], DeployedParty(forgetful_site)
    (forgetful_site / "audit.jsonl").unlink()
    (forgetful_site / "audit.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        site.handle(invite)
    assert "Free some space" in site.reporter.status.last_error
    (forgetful_site / "audit.jsonl").unlink()
    assert Message.from_bytes(site.handle(invite)).signed.kind == "Offered"
