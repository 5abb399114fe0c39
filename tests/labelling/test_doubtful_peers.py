"""A model reads whether a flow's peer is doubtful, and gets the same answer wherever it runs."""

import pytest

import fedids
from fedids.deployment.running.site_rows import read_rows
from fedids.deployment.settings import DataSettings
from fedids.detection.model.calibration import incidents_per_day
from fedids.detection.model.replay import Replay
from fedids.detection.run import detect
from fedids.features.context import DOUBTFUL_PEER
from fedids.flows import read_flows
from fedids.intelligence.verdicts import give_verdict
from tests.detection.office import HOST, SERVER, browsing, calls, write_conns, write_lookups
from tests.detection.support import DAY, HOUR, peer_model, rule_model

# The address serves a well-known name, then an unknown one, and then the well-known one again.
NAMES = {HOUR: "www.wikipedia.org", 2 * HOUR: "c2.rare.example", 3 * HOUR: "www.wikipedia.org"}
CALLS = calls([hour + at for hour in NAMES for at in (0, 70, 200, 290, 500, 580)])


@pytest.fixture
def logs(tmp_path):
    write_conns(tmp_path / "logs/conn.log", [*(one for one in browsing(4) if one.src != HOST), *CALLS])
    lookups = [(at - 1, HOST, name, "NOERROR", SERVER) for at, name in NAMES.items()]
    return write_lookups(tmp_path / "logs/dns.log", lookups).parent


def rows_at(folder, **data):
    return read_rows(folder, DataSettings(paths=["logs"], **data), unlabelled=True)


def hours_of(table):
    return [int(start.timestamp() - DAY) // HOUR for start in table["start"]]


def test_a_site_trains_on_the_doubt_that_each_flow_met(logs):
    assert hours_of(rows_at(logs.parent, self_labels=True).filter(**{DOUBTFUL_PEER: 1})) == [2] * 6


def test_a_site_without_names_does_not_offer_the_input(logs):
    (logs / "dns.log").unlink()
    assert DOUBTFUL_PEER not in rows_at(logs.parent, self_labels=True)


@pytest.mark.slow
def test_the_detector_its_shadow_and_calibration_give_the_model_the_doubt(logs):
    for incidents in (detect(peer_model(), logs).incidents, Replay(logs).incidents(peer_model())):
        (one,) = incidents
        assert (one.host, one.severity, one.count) == (HOST, "high", 6)
        assert one.drivers[0].feature == DOUBTFUL_PEER
    assert incidents_per_day(peer_model(), logs) > 0


def test_without_names_no_peer_is_doubtful_and_nothing_is_missing(logs, caplog):
    log = logs / "conn.log"
    assert not detect(peer_model(), log).incidents
    assert incidents_per_day(peer_model(), log) == 0
    assert fedids.score(peer_model(), log)["attack"].sum() == 0
    assert "without" not in caplog.text


@pytest.mark.slow
def test_a_model_without_the_input_ignores_it(logs):
    (one,) = detect(rule_model(botnet="https"), logs / "conn.log", home=[f"{HOST}/32"]).incidents[:1]
    named = detect(rule_model(botnet="https"), logs, home=[f"{HOST}/32"]).incidents
    assert {driver.feature for found in (one, *named) for driver in found.drivers} == {"service"}


@pytest.mark.slow
@pytest.mark.parametrize("self_labels", [True, False])
def test_a_verdicts_rows_have_the_input_only_if_the_sites_others_do(logs, self_labels):
    (one,) = detect(peer_model(), logs, state=logs.parent / "state").incidents
    give_verdict(logs.parent / "state", one.id, "true")
    table = rows_at(logs.parent, self_labels=self_labels)
    doubts = [row.get(DOUBTFUL_PEER) for row in table.filter(label="botnet").to_dicts()]
    assert doubts == [1 if self_labels else None] * 6


def test_score_reads_the_names_beside_the_flows(logs):
    flagged = read_flows(logs).table.sort("row").filter(fedids.score(peer_model(), logs)["attack"] == 1)
    assert hours_of(flagged) == [2] * 6
