"""Four deployed sites under the default defence, of which west comes to flip its labels."""

import re
import shutil

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.scheduler import request_training
from fedids.deployment.running.status import read_status
from fedids.ledger import audit
from fedids.models.file import load_model
from fedids.simulation.synthetic import traffic
from harness.cluster import KEEPERS, Cluster, set_up
from tests.command import command
from tests.console.support import Visitor
from tests.deployment.checks import edit
from tests.deployment.running.test_service import SITES, until_idle
from tests.deployment.test_upgrade import running

pytestmark = pytest.mark.slow

TRAINING = {"rounds": 3, "hidden": [16], "local_steps": 80, "personalisation": "off"}
HONEST = SITES[:3]


def write_log(home, site, flows=500, *, flipped=False):
    attacks = [traffic.Episode(family, "203.0.113.9", flows // 4) for family in ("dos", "scan")]
    table = traffic.site_traffic(site, flows, attacks)
    if flipped:
        benign = pl.col("label") == "Benign"
        table = table.with_columns(
            pl.when(benign).then(pl.lit("DDoS")).alias("detailed-label"),
            label=pl.when(benign).then(pl.lit("Malicious")).otherwise(pl.lit("Benign")),
        )
    return traffic.write_conn_log(table, home / site / "conn.log")


def found(home, training):
    logs = {site: write_log(home, site) for site in SITES}
    set_up(home, logs, seed=1, from_scratch=True, training=training, timing={"grace_seconds": 0.1})
    for site in SITES:
        edit(home / site / "site.toml", (str(logs[site]), "conn.log"), ("labels = true", "labels = false"))
    return home


@pytest.fixture(scope="module")
def objected(tmp_path_factory):
    """The folders after an honest training and a spoiled one."""
    home = found(tmp_path_factory.mktemp("objected"), TRAINING)
    with running(home) as coordinator:
        assert until_idle(coordinator).review.objections == 0
        assert read_status(home / "coordinator").warnings == ()
        with pytest.raises(FedidsError, match="no site has objected"):
            command("federation", "approve", home / "core", "--investigation")
        write_log(home, "west", 2000, flipped=True)
        request_training(home / "coordinator")
        until_idle(coordinator)
    return home


@pytest.fixture
def home(objected, tmp_path):
    return shutil.copytree(objected, tmp_path / "copy")


def approvals(home):
    for keeper in KEEPERS:
        assert "what each site taught" in command("federation", "approve", home / keeper, "--investigation")
    return [home / keeper / f"investigate-2-by-{keeper}.approval" for keeper in KEEPERS]


def test_a_site_that_alone_objects_does_not_take_the_model_and_the_others_do(tmp_path):
    home = found(tmp_path, TRAINING | {"rounds": 8, "local_steps": 400})
    write_log(home, "west", 100, flipped=True)
    with running(home) as coordinator:
        until_idle(coordinator)
    assert [len(ModelStore(home / site).entries()) for site in SITES] == [1, 1, 1, 0]
    assert "(west) objected to the model of training 1. The other" in read_status(home / "core").warnings[0]


def test_an_overdue_training_still_waits_for_more_than_half_of_the_sites(tmp_path):
    logs = dict.fromkeys((*SITES, "coast", "hills"), tmp_path / "federation.toml")
    set_up(tmp_path, logs, timing={"start_seconds": 1e-9})
    with running(tmp_path, sites=HONEST) as coordinator:
        assert not any(coordinator.attend() for _ in range(3))
    assert read_status(tmp_path / "coordinator").activity == "waiting for coast, hills, west"


def test_operators_are_told_who_objected_and_what_they_can_do(home):
    for party in ("coordinator", "core"):
        for said in (
            command("federation", "status", home / party, status=1),
            Visitor(home / party).get("federation").text,
        ):
            assert "3 members (east, north and south)" in said
            assert "objected to the model of training 2. No site was given it" in said
            assert "approve DIR --investigation" in said
    # Both reasons are true, and a site's secret batches decide which it finds first.
    assert re.search(
        r"than (the last shared|an earlier round's) model\. It keeps its last model",
        command("federation", "status", home / "east", status=1),
    )
    assert all(len(ModelStore(home / site).entries()) == 1 for site in SITES)


def test_an_investigation_takes_the_keepers_approval_and_sites_that_allow_it(home):
    centre, given = home / "coordinator", approvals(home)
    with pytest.raises(FedidsError, match="approval of 3 keepers, and has 2"):
        command("federation", "investigate", centre, *given[:2])
    command("federation", "investigate", centre, *given)
    assert "An investigation has been requested" in read_status(centre).warnings[0]
    with running(home) as coordinator:
        assert until_idle(coordinator).training == 2
    assert "did not open" in read_status(centre).last_error
    assert "writes investigations = true" in read_status(centre).last_error


def test_an_investigation_on_flare_gives_a_sound_model_and_bars_the_poisoner_for_one_training(home):
    centre = home / "coordinator"
    for site in SITES:
        edit(home / site / "site.toml", ("investigations = false", "investigations = true"))
    command("federation", "investigate", centre, *approvals(home))
    with Cluster(home) as cluster:
        cluster.run()
        cluster.wait_for("the investigation ends", lambda: cluster.has_finished(3))
    assert "found that west spoiled the model" in read_status(centre).warnings[0]
    assert "without south; 0 without west. A site that" in read_status(home / "core").warnings[1]
    assert (read_status(centre).round, read_status(centre).rounds) == (3, 3)
    assert "It sits the next training out" in Visitor(home / "west").get("sites/west/standing").text
    investigated = shutil.copy(centre / "model.safetensors", home)
    request_training(centre)
    with running(home, sites=HONEST) as coordinator:  # which does not wait for a barred site
        assert until_idle(coordinator).training == 4
    for site in HONEST:
        store = ModelStore(home / site)
        assert load_model(store.path(2)).ensemble.admitted[-1]
        assert store.entries()[1].comparison.candidate.f1 > 0.95
    chain = audit.verify(home / "core", against=centre, model=investigated, complete=True).chain
    assert (chain.run.plan.sites, chain.review.barred) == (tuple(sorted(HONEST)), ())
