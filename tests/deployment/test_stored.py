"""Folders that format 1 wrote, less their keys, must go on opening."""

import shutil

import pytest

from fedids.core.errors import FedidsError
from fedids.core.settings import read_settings
from fedids.deployment.folders import party_settings
from fedids.deployment.joining.enrolment import Request, SignedApproval, read_file
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import TrainingRequest
from fedids.deployment.running.status import read_status
from fedids.deployment.settings import FederationSettings
from fedids.ledger.entries import Approval
from tests.deployment.checks import edit
from tests.paths import ROOT

STORED = ROOT / "tests/stored/federation-1"
READERS = {
    "coordinator/coordinator.toml": lambda path: read_settings(path, FederationSettings),
    "coordinator/status.json": lambda path: read_status(path.parent),
    "coordinator/wanted.json": lambda path: read_file(path, TrainingRequest),
    "core/keeper.toml": lambda path: party_settings(path.parent),
    "core/coast.request": lambda path: read_file(path, Request),
    "core/enrol-coast-by-core.approval": lambda path: read_file(path, SignedApproval),
    "north/site.toml": lambda path: party_settings(path.parent),
    "north/models/store.json": lambda path: ModelStore(path.parents[1]).entries(),
}


def stored(name):
    return READERS[name](STORED / name)


def test_the_coordinators_files_open():
    settings, status = stored("coordinator/coordinator.toml"), stored("coordinator/status.json")
    assert (settings.training.epsilon, settings.schedule.deadline, settings.timing.every_hours) == (
        8,
        600,
        168,
    )
    assert (status.running, status.training, status.round) == (False, 2, 4)
    assert stored("coordinator/wanted.json").training == 2


def test_a_keepers_and_a_sites_file_open():
    keeper, site = stored("core/keeper.toml"), stored("north/site.toml")
    assert (keeper.name, str(keeper.address)) == ("core", "ops.example.net:8002")
    assert (site.data.paths, site.privacy.epsilon, site.intelligence.share) == (("logs",), None, True)
    assert site.keepers.keys() == {"core", "edge", "cable"}


def test_a_request_still_verifies_and_its_approval_still_names_it():
    request = stored("core/coast.request")
    request.verify((STORED / "core/root.pem").read_bytes())
    approval = stored("core/enrol-coast-by-core.approval").approval.read(Approval)
    assert approval == Approval(action="enrol", subject=request.party.fingerprint)


def test_the_index_of_a_sites_models_opens():
    first, second = stored("north/models/store.json")
    assert (first.number, second.standing) == (1, "candidate")
    assert second.comparison.active == first.comparison.candidate


@pytest.mark.parametrize("name", READERS)
def test_a_newer_format_is_refused(name, tmp_path):
    path = shutil.copytree(STORED, tmp_path / "copy") / name
    version = "format_version = " if path.suffix == ".toml" else '"version": '
    edit(path, (f"{version}1", f"{version}99"))
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        READERS[name](path)
