"""The deployed coordinator, keepers and sites in this process: the timetable, and failures that pass."""

import errno
import os
import shutil
import time
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest

from fedids.core.errors import FedidsError
from fedids.core.versioned import read_if_present
from fedids.deployment.folders import init
from fedids.deployment.joining import membership
from fedids.deployment.joining.by_files import accept_welcome, request_to_join
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.coordinating import DeployedCoordinator
from fedids.deployment.running.parties import DeployedParty
from fedids.deployment.running.scheduler import request_training
from fedids.deployment.running.status import describe, read_status
from fedids.detection.run import detect
from fedids.federation.history import read_rounds
from fedids.federation.messages import kind_of
from fedids.federation.transports.inprocess import InProcess
from fedids.intelligence.exchange import correlator
from fedids.intelligence.verdicts import give_verdict
from fedids.ledger import audit
from fedids.ledger.charter import VERSION
from fedids.simulation.synthetic import traffic
from harness.cluster import KEEPERS, set_up
from tests.command import command
from tests.deployment.checks import edit
from tests.detection.support import rule_model

pytestmark = pytest.mark.slow

LABELLED, SITES = ("north", "east", "south"), ("north", "east", "south", "west")
TRAINING = {"rounds": 2, "hidden": [4], "local_steps": 2, "personalisation": "off"}


class Network(InProcess):
    def connected(self):
        return set(self.parties)


class Meddled:
    """A party whose messages pass through `before` and `after`."""

    def __init__(self, party, before, after=lambda answer: answer):
        self.handle = lambda request: after(party.handle(before(request)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return _founded(tmp_path_factory.getbasetemp() / "founded-once")


@cache  # other modules import the fixture, and would each make their own
def _founded(folder):
    """West has no labels."""
    logs = traffic.write_labelled_logs(folder / "traffic", 200)
    logs["west"] = traffic.write_live_logs(folder / "traffic", 200)["north"].attacked
    settings = {"training": TRAINING, "rules": {"defence": "none"}, "timing": {"grace_seconds": 0.1}}
    set_up(folder, {site: logs[site] for site in SITES}, seed=1, **settings)
    for site in SITES:
        (folder / site / "logs").mkdir()
        shutil.copy(logs[site], folder / site / "logs/conn.log")
        edit(
            folder / site / "site.toml",
            (str(logs[site]), "logs/*.log"),
            ("defence = true", "defence = false"),
            ("self_labels = true", "self_labels = false"),
        )
    return folder


@pytest.fixture
def home(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def start(home):
    def started(party_in=DeployedParty):
        network = Network({name: party_in(home / name) for name in (*KEEPERS, *SITES)})
        coordinator = DeployedCoordinator(home / "coordinator")
        coordinator.attach(network)
        for party in (coordinator, *network.parties.values()):
            if not isinstance(party, Forgetful):
                stack.callback(party.status_writer.close)
        stack.callback(coordinator.role.close)
        stack.callback(network.close)
        return coordinator, network.parties

    with ExitStack() as stack:
        yield started


def until_idle(coordinator):
    assert any(coordinator.attend() for _ in range(3))
    return coordinator.role.chain


def assert_nothing_was_lost(home):
    assert [(r.round, r.void) for r in read_rounds(home / "coordinator/ledger.sqlite")] == [
        (1, None),
        (2, None),
    ]
    assert audit.verify(home / "coordinator", against=home / "core").model_block
    assert [ModelStore(home / site).candidate().number for site in SITES] == [1, 1, 1, 1]


def test_the_schedule_trains_again_from_the_latest_logs_and_verdicts(home, start, monkeypatch):
    edit(home / "coordinator/coordinator.toml", ("[timing]", "[timing]\nevery_hours = 24"))
    coordinator, _ = start()
    first = until_idle(coordinator).run.plan.rows
    assert first.keys() == set(LABELLED)
    assert ModelStore(home / "west").candidate().comparison.candidate.incidents_per_day is not None
    assert "the next training begins at" in read_status(home / "coordinator").activity

    traffic.write_conn_log(traffic.site_traffic("north", 200, seed=1), home / "north/logs/later.log")
    scan = detect(rule_model(), home / "west/logs/conn.log", state=home / "west/state").incidents[0]
    judged = give_verdict(home / "west/state", scan.id, "true")
    assert until_idle(coordinator).training == 1
    tomorrow = time.time() + 24 * 3600 + 1
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: tomorrow)
        coordinator.attend()
    second = until_idle(coordinator)
    assert second.training == 2
    assert second.run.plan.rows["north"] > first["north"] + 100
    assert second.run.plan.rows["east"] == first["east"]
    assert judged / 2 < second.run.plan.rows["west"] <= judged


def test_new_settings_wait_for_the_keepers_approval(home, start, fedids):
    centre = home / "coordinator"
    assert "are the pinned ones" in fedids("federation", "propose", centre, status=2).stderr
    edit(centre / "coordinator.toml", ("rounds = 2", "rounds = 1"))
    coordinator, _ = start()
    with pytest.raises(FedidsError, match="have not approved the settings"):
        coordinator.attend()
    proposal = fedids("federation", "propose", centre).stdout.strip()
    given = [fedids("federation", "approve", home / keeper, proposal) for keeper in KEEPERS]
    assert "rounds = 1," in given[0].stderr
    approvals = [answer.stdout.strip() for answer in given]
    assert "and has 2" in fedids("federation", "adopt", centre, *approvals[:2], status=2).stderr
    fedids("federation", "adopt", centre, *approvals)
    assert until_idle(coordinator).run.plan.training.rounds == 1


def test_operators_add_a_keeper_and_replace_a_lost_one(home, start, fedids):
    centre, (coordinator, parties) = home / "coordinator", start()
    until_idle(coordinator)

    def admit(name, approvers, *options):
        edit(home / "federation.toml", ('"core"', f'"core", "{name}"'))
        said = fedids("federation", "init", home / "federation.toml", "--out", home).stderr
        request = request_to_join(home / name)
        approvals = [fedids("federation", "approve", home / approvers[0], request, *options).stdout.strip()]
        approvals += [membership.approve_enrolment(home / k, request, *options[1:])[1] for k in approvers[1:]]
        welcome = fedids("federation", "enrol", centre, request, *approvals, *options).stdout.strip()
        accept_welcome(home / name, Path(welcome))
        parties[name] = DeployedParty(home / name)
        until_idle(coordinator)
        return said

    assert "With 4 keepers, training goes on while 1 is down" in admit("fourth", KEEPERS)
    del parties["edge"]
    admit("fifth", ("fourth", "core", "cable"), "--replace", "edge")
    del parties["core"]
    request_training(centre)
    assert until_idle(coordinator).training == 2
    assert [ModelStore(home / site).candidate().number for site in SITES] == [2] * 4
    approvals = [membership.approve_revocation(home / k, "west")[1] for k in ("cable", "fourth", "fifth")]
    assert (
        "every round needs all of them" in fedids("federation", "revoke", centre, "west", *approvals).stderr
    )
    for name in ("fourth", "fifth"):
        parties[name].status_writer.close()


def test_operators_remove_one_of_four_keepers_and_the_other_three_go_on(home, start):
    centre, (coordinator, parties) = home / "coordinator", start()
    with pytest.raises(FedidsError, match="edge can only be replaced"):
        command("federation", "approve", home / "core", "--revoke", "edge")
    edit(home / "federation.toml", ('"core"', '"core", "fourth"'))
    command("federation", "init", home / "federation.toml", "--out", home)
    request = request_to_join(home / "fourth")
    for keeper in KEEPERS:
        assert "any two can read" in command("federation", "approve", home / keeper, request)
    (welcome,) = membership.enrol(centre, [request], list(home.glob("*/enrol-fourth-by-*.approval")))
    accept_welcome(home / "fourth", welcome)
    parties["fourth"] = DeployedParty(home / "fourth")
    until_idle(coordinator)

    for keeper in ("core", "cable", "fourth"):
        command("federation", "approve", home / keeper, "--revoke", "edge")
    approvals = list(home.glob("*/revoke-edge-by-*.approval"))
    with pytest.raises(FedidsError, match="approval of 3 keepers, and has 2"):
        command("federation", "revoke", centre, *approvals[:2])
    with pytest.raises(FedidsError, match="removal of edge and west"):
        command(
            "federation",
            "revoke",
            centre,
            *approvals,
            membership.approve_revocation(home / "core", "west")[1],
        )
    assert "With 3 keepers" in command("federation", "revoke", centre, *approvals)
    del parties["edge"]
    request_training(centre)
    chain = until_idle(coordinator)
    assert (chain.training, list(chain.charter.keepers_by_name)) == (2, ["core", "cable", "fourth"])
    assert "edge" not in coordinator.parties
    assert [ModelStore(home / site).candidate().number for site in SITES] == [2] * 4
    audit.verify(home / "fourth", against=centre, complete=True)
    parties["fourth"].status_writer.close()


def test_what_a_new_keeper_approved_waits_with_its_handover_for_the_trainings_end(home, start):
    centre, (coordinator, parties) = home / "coordinator", start()
    coordinator.role.found(genesis_of(centre).founders)
    coordinator.role.begin(coordinator.settings.training, coordinator.settings.schedule, None)
    edit(home / "federation.toml", ('"core"', '"core", "fourth"'))
    init(home / "federation.toml", home)
    request = request_to_join(home / "fourth")
    approvals = [membership.approve_enrolment(home / keeper, request)[1] for keeper in KEEPERS]
    accept_welcome(home / "fourth", *membership.enrol(centre, [request], approvals))
    parties["fourth"] = DeployedParty(home / "fourth")
    approvals = [membership.approve_revocation(home / k, "west")[1] for k in ("core", "edge", "fourth")]
    membership.revoke(centre, "west", approvals)
    until_idle(coordinator)
    assert "west" not in until_idle(coordinator).members.sites
    parties["fourth"].status_writer.close()


class Forgetful:
    """A party that is made anew for every message, as under Flower."""

    def __init__(self, folder):
        self.folder = folder

    def handle(self, request):
        party = DeployedParty(self.folder)
        with closing(party.status_writer):
            return party.handle(request)


def test_a_party_needs_nothing_but_its_folder_between_two_messages(home, start):
    coordinator, _ = start(Forgetful)
    until_idle(coordinator)
    assert_nothing_was_lost(home)


def of_another_release(party):
    def relabelled(message):
        return message.replace(b"fedids/%d" % VERSION, b"fedids/1", 1)

    return Meddled(party, relabelled, relabelled)


def test_a_keeper_of_another_release_is_named_and_the_training_waits_for_it(home, start):
    coordinator, parties = start()
    edge, parties["edge"] = parties["edge"], of_another_release(parties["edge"])
    with pytest.raises(FedidsError, match=r"edge: version mismatch.*Install the same fedids release"):
        coordinator.attend()
    assert "version mismatch" in read_status(home / "edge").last_error
    parties["edge"] = edge
    until_idle(coordinator)
    assert_nothing_was_lost(home)


def test_a_site_of_another_release_is_named_and_the_others_train(home, start):
    coordinator, parties = start()
    parties["west"] = of_another_release(parties["west"])
    coordinator.attend()
    assert "training 1 goes without west: version mismatch" in read_status(home / "coordinator").last_error
    assert coordinator.role.result().usable


@pytest.mark.parametrize("name", ["north", "coordinator"])
def test_a_round_waits_until_a_full_disk_has_room(home, start, monkeypatch, name):
    coordinator, parties = start()
    fsync = os.fsync

    def failing(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if path.is_relative_to(home / name) and path.name != "audit.jsonl":  # whose last block has room
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def fill_at_the_first_round(request):
        if kind_of(request) == "Train":
            patch.setattr("os.fsync", failing)
        return request

    north, parties["north"] = parties["north"], Meddled(parties["north"], fill_at_the_first_round)
    with monkeypatch.context() as patch, pytest.raises((FedidsError, OSError)) as raised:
        coordinator.attend()
    told = north.status_writer.status.last_error if name == "north" else describe(raised.value)
    assert "the disk is full" in told
    assert "Free some space" in told
    parties["north"] = north
    until_idle(coordinator)
    assert_nothing_was_lost(home)


def test_a_round_waits_until_a_keepers_ledger_has_room(home, start):
    coordinator, parties = start()
    database = parties["edge"]._role.ledger.store._db
    database.execute("PRAGMA max_page_count = 6")
    with pytest.raises(FedidsError, match="edge: it has a problem of its own"):
        coordinator.attend()
    assert "Free some disk space" in read_status(home / "edge").last_error
    database.execute("PRAGMA max_page_count = 100000")
    until_idle(coordinator)
    assert_nothing_was_lost(home)


@pytest.mark.parametrize(("grace", "committee"), [(900, KEEPERS), (0.1, KEEPERS[1:])])
def test_sightings_wait_a_while_for_a_keeper_that_has_not_dialled_in_again(home, start, grace, committee):
    """A keeper that misses an exchange is left out for the day, which a restart must not cause."""
    edit(
        home / "coordinator/coordinator.toml",
        ("grace_seconds = 0.1", f"grace_seconds = {grace}\ncheck_seconds = 0.01"),
    )
    coordinator, parties = start()
    coordinator.role.found(genesis_of(home / "coordinator").founders)
    late = parties.pop(KEEPERS[0])
    for _ in range(2):
        coordinator.attend()
        time.sleep(0.2)
    parties[KEEPERS[0]] = late
    until_idle(coordinator)
    period = read_if_present(home / "coordinator" / correlator.SIGHTINGS_FILE, correlator._Period)
    assert period.keepers.keys() == set(committee)
