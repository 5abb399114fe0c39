"""A federation that an earlier version founded goes on after one upgrade block.

founded-1.tar.xz has its parties' folders as that release left them, with keys made for this test: one
training on synthetic rows, then the revocation of coast, whose checkpoint the keepers were never sent.
founded-2.tar.xz is the same for version 2, where the training was followed by a fourth keeper's handover.
Never remake either.
"""

import sqlite3
import tarfile
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.deployment.joining import membership
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.coordinating import DeployedCoordinator
from fedids.deployment.running.parties import DeployedParty
from fedids.deployment.running.scheduler import next_training, request_training
from fedids.deployment.running.status import read_status
from fedids.deployment.upkeep.doctor.site import check_privacy
from fedids.ledger import entries
from fedids.ledger.audit import PRUNED, verify
from fedids.ledger.charter import VERSION
from fedids.ledger.describe import listing
from fedids.ledger.pruning import prune
from fedids.models.file import load_model
from fedids.secagg.identity import Identity
from tests.command import command
from tests.deployment.checks import edit
from tests.deployment.running.test_service import Network, until_idle
from tests.paths import STORED

pytestmark = pytest.mark.slow

FEDERATION = "2117ab37fb32b4c600a59bbf22942bc9b5b175c992f3502b78ea50db31ae98d7"
KEEPERS, SITES, OLD_BLOCKS = ("core", "edge", "cable"), ("north", "east", "south", "west"), 13


def unpacked(version, folder):
    with tarfile.open(STORED / f"founded-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def home(tmp_path):
    return unpacked(1, tmp_path)


def accept_blind(home, sites=SITES):
    for site in sites:
        edit(home / site / "site.toml", ("secure = true", 'secure = true\naccepted_defence = "blind"'))


@contextmanager
def running(home, keepers=KEEPERS, sites=SITES):
    with ExitStack() as stack:
        network = stack.enter_context(
            closing(Network({n: DeployedParty(home / n) for n in (*keepers, *sites)}))
        )
        coordinator = DeployedCoordinator(home / "coordinator")
        coordinator.attach(network)
        stack.callback(coordinator.role.close)
        for party in (coordinator, *network.parties.values()):
            stack.callback(party.status_writer.close)
        yield coordinator


def approve_and_submit(home):
    membership.upgrade(
        home / "coordinator", [membership.approve_upgrade(home / keeper)[1] for keeper in KEEPERS]
    )


def drop(folder, table, since):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as db, db:
        db.execute(f"DELETE FROM {table} WHERE number >= {since}")


def test_it_goes_on_from_its_model_once_the_keepers_approve(home, fedids):
    centre, before = home / "coordinator", load_model(home / "coordinator/model.safetensors")
    fedids("ledger", "verify", centre, "--federation", FEDERATION, "--save-checkpoint", home / "held")
    old_model = ModelStore(home / "north").path(1)
    for table in ("blocks", "checkpoints"):
        drop(home / "cable", table, 6)  # a keeper that fell behind under the old contracts
    request_training(centre)
    accept_blind(home)
    with running(home) as coordinator:
        with pytest.raises(FedidsError, match="must be upgraded to version 3") as waiting:
            coordinator.attend()
        coordinator.status_writer.fail(str(waiting.value))  # as the service does
        assert "approval of the upgrade" in read_status(centre).activity
        approvals = [fedids("federation", "approve", home / k, "--upgrade").stdout.strip() for k in KEEPERS]
        too_few = fedids("federation", "upgrade", centre, *approvals[:2], approvals[0], status=2).stderr
        assert "takes the approval of 3 keepers, and has 2" in too_few
        fedids("federation", "upgrade", centre, *approvals)
        coordinator.attend()
        assert coordinator.attend()
        assert read_status(centre).last_error is None
        assert np.array_equal(np.frombuffer(coordinator.role.chain.run.initial, np.float32), before.weights)

    for party in ("coordinator", *KEEPERS):
        audit = verify(home / party, against=home / "held", federation=FEDERATION, model=old_model)
        assert list(audit.not_rerun.values()) == [list(range(OLD_BLOCKS))]
        assert (audit.chain.training, audit.chain.members.sites.keys()) == (2, set(SITES))
    assert verify(centre).model_block == audit.chain.size - 1
    blocks = list(listing(centre / "ledger.sqlite"))
    assert blocks[OLD_BLOCKS]["description"].startswith("Upgraded to version 3")
    assert (blocks[-1]["version"], blocks[-1]["rules"]) == (VERSION, OLD_BLOCKS)
    assert all(len(ModelStore(home / site).entries()) == 2 for site in SITES)
    assert "needs no upgrade" in fedids("federation", "approve", home / "core", "--upgrade", status=2).stderr
    assert prune(centre / "ledger.sqlite").blocks
    (home / "cable/ledger.sqlite").unlink()  # so it catches up across version 1's pruned rounds
    with running(home) as restarted:
        assert restarted.attend()
    assert PRUNED in verify(home / "cable", against=centre, model=old_model).not_rerun


LATER_KEEPERS = ("core", "edge", "fibre")


def approvals_with(home, *options, keepers=LATER_KEEPERS):
    for keeper in keepers:
        command("federation", "approve", home / keeper, "--upgrade", *options)
    return list(home.glob("*/upgrade-*.approval"))


def test_version_2_trains_blind_from_its_model_at_the_sites_that_accept_that(tmp_path):
    home, centre = unpacked(2, tmp_path), tmp_path / "coordinator"
    before, old_model = load_model(centre / "model.safetensors"), ModelStore(home / "north").path(1)
    assert 'accepted_defence = "blind"' in command("federation", "upgrade", centre, *approvals_with(home))
    request_training(centre)
    with running(home, (*KEEPERS, "fibre")) as coordinator:
        with pytest.raises(FedidsError, match="north, east, south, west: the federation has moved to"):
            coordinator.attend()
        assert 'writes accepted_defence = "blind"' in read_status(home / "north").last_error
    accept_blind(home)
    edit(centre / "coordinator.toml", ("[training]", '[rules]\ndefence = "blind"\n[training]'))
    with running(home, (*KEEPERS, "fibre")) as coordinator:
        until_idle(coordinator)
        run = coordinator.role.chain.run
        assert np.array_equal(np.frombuffer(run.initial, np.float32), before.weights)
        assert (run.layout.blind, run.judgements.keys()) == (True, set(SITES))
    assert verify(home / "fibre", against=centre, model=old_model).chain.rules.defence == "blind"
    assert verify(centre).model_block > verify(centre, model=old_model).model_block


def test_doctor_tells_a_site_that_it_has_not_accepted_the_move(tmp_path):
    home, centre = unpacked(2, tmp_path), tmp_path / "coordinator"

    def told(site):
        return [kind for kind, said in check_privacy(home / site) if "accepted_defence" in said]

    accept_blind(home, SITES[:3])
    assert (told("north"), told("west")) == ([], ["note"])
    command("federation", "upgrade", centre, *approvals_with(home))
    request_training(centre)
    with running(home, (*KEEPERS, "fibre")) as coordinator:
        assert "west" not in until_idle(coordinator).run.plan.rows
    assert (told("north"), told("west")) == ([], ["problem"])


def test_keepers_can_keep_the_defence_and_then_no_site_has_to_accept_anything(tmp_path):
    home, centre = unpacked(2, tmp_path), tmp_path / "coordinator"
    approvals_with(home, keepers=["core"])
    approvals = approvals_with(home, "--keep-defence", keepers=["edge", "fibre"])
    with pytest.raises(FedidsError, match="must agree on whether to give --keep-defence"):
        command("federation", "upgrade", centre, *approvals)
    command("federation", "upgrade", centre, *approvals_with(home, "--keep-defence"))
    request_training(centre)
    with running(home, (*KEEPERS, "fibre")) as coordinator:
        chain = until_idle(coordinator)
        assert (chain.training, chain.rules.defence, chain.run.layout.blind) == (2, "sketch", False)
    assert all(len(ModelStore(home / site).entries()) == 2 for site in SITES)


def test_a_training_that_the_upgrade_interrupts_is_given_up_and_the_next_is_due(home):
    for party in ("coordinator", *KEEPERS):
        for table in ("blocks", "checkpoints"):
            drop(home / party, table, 6)
    approve_and_submit(home)
    with running(home) as coordinator:
        coordinator._upgrade()
        chain = coordinator.role.chain
        assert (chain.version, chain.phase, chain.training, chain.continuation) == (VERSION, "idle", 1, None)
        assert next_training(home / "coordinator", coordinator.role.ledger, 1e6) <= time.time()


def test_no_block_takes_the_place_of_one_that_was_signed_under_the_old_contracts(home):
    drop(home / "coordinator", "checkpoints", OLD_BLOCKS - 1)
    approve_and_submit(home)
    with running(home) as coordinator, pytest.raises(FedidsError, match="in the middle of a block"):
        coordinator.attend()


def test_the_contract_takes_nothing_but_an_approved_upgrade_of_the_same_rules(home):
    def approved(upgrade):
        signed = tuple(entries.approve(Identity.load(home / k), charter, upgrade) for k in KEEPERS)
        return upgrade.model_copy(update={"approvals": signed})

    with running(home) as coordinator:
        charter, ledger = coordinator.role.charter, coordinator.role.ledger
        good = approved(entries.Upgrade.of(charter))

        def with_threshold(**change):
            screening = good.rules.screening.model_copy(update=change)
            return good.model_copy(update={"rules": good.rules.model_copy(update={"screening": screening})})

        for entry, reason in (
            (entries.Void(reason=""), "must be upgraded"),
            (entries.Upgrade.of(charter), "takes the approval of 3 keepers"),
            (with_threshold(largest_norm=99), "approved something else"),
            (approved(with_threshold(norm_ratio=99)), "may not change the rule screening.norm_ratio"),
        ):
            with pytest.raises(Refused, match=reason):
                ledger.draft(entry, b"")
        coordinator.role.amend(good)
        with pytest.raises(Refused, match="follows version 3 already"):
            ledger.draft(good, b"")
