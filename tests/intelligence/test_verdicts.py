from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.running.site_rows import LogLearner
from fedids.deployment.settings import DataSettings
from fedids.detection.incidents.families import OF_THE_MODEL
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.features.context import HostContext
from fedids.federation.embedded import federate
from fedids.flows import read_flows
from fedids.intelligence.verdicts import LABELLED_FOLDER, give_verdict, with_verdicts
from fedids.learning.personalisation.personalise import personalise
from fedids.learning.settings import Training
from fedids.ledger.charter import Schedule
from fedids.simulation.synthetic.shapes import connections
from fedids.simulation.synthetic.traffic import (
    START,
    Episode,
    site_traffic,
    write_conn_log,
    write_labelled_logs,
)
from tests.detection.support import chat, ordinary, rule_model, scan, write_log

INVENTORY = "10.1.0.200"
ATTACKS = {"203.0.113.1": "scan", "203.0.113.2": "brute-force", "203.0.113.3": "dos"}


def day_at_north(folder, day):
    """Three attacks, and the harmless sweep for printers that an inventory server makes every day."""
    start, random = START + timedelta(days=day), np.random.default_rng(day)
    table = site_traffic("north", 1000, [Episode(*attack[::-1]) for attack in ATTACKS.items()], start=start)
    times = start.timestamp() + 300 + random.gamma(4, 0.075, 120).cumsum()
    hosts = np.array([f"10.1.2.{host}" for host in range(1, 121)])
    sweep = connections(random, "probe", times, INVENTORY, hosts, np.full(120, 9100))
    table = pl.concat([table, sweep], how="diagonal").sort("ts")
    return write_conn_log(table, folder / f"day{day}.log", labelled=False)


def by_the_model(incidents):
    """Each host's main family, without the few stray flows of a briefly trained model."""
    flagged = [
        (item.count, one) for one in incidents for item in one.evidence if item.detector in OF_THE_MODEL
    ]
    return {one.host: one.family for count, one in sorted(flagged, key=lambda pair: pair[0]) if count >= 10}


@pytest.mark.slow
def test_a_false_verdict_and_a_new_training_remove_a_recurring_incident_and_the_true_ones_stay(tmp_path):
    logs = write_labelled_logs(tmp_path / "logs", flows=2000)
    learners = {
        site: LogLearner(
            tmp_path / site, site, DataSettings(paths=[str(logs[site])]), seed=0, adversarial=True
        )
        for site in ("north", "east", "south")
    }
    state, later = tmp_path / "north/state", day_at_north(tmp_path, 2)
    with federate(learners, tmp_path / "run", seed=0) as federation:

        def train():
            coordinator = federation.coordinator
            result = coordinator.train(
                Training(rounds=8, hidden=(32,)), Schedule(), coordinator.continuation()
            )
            return personalise(learners["north"].local, result.plan, result.state).model

        raised = detect(train(), day_at_north(tmp_path, 1), state=state).incidents
        assert INVENTORY in by_the_model(detect(train(), later).incidents), "more training alone leaves it"
        for incident in raised:
            if incident.host == INVENTORY:
                give_verdict(state, incident.id, "false")
        assert by_the_model(detect(train(), later).incidents) == ATTACKS


@pytest.fixture
def found(tmp_path):
    log = write_log(tmp_path / "conn.log", ordinary(1), scan(100), [chat(200), chat(300)])
    return {one.family: one.id for one in detect(rule_model(), log, state=tmp_path).incidents}


def labels(state):
    table = with_verdicts(pl.DataFrame(schema={"label": pl.String}), state)
    return dict(table["label"].value_counts().iter_rows())


def test_a_verdict_can_be_changed_and_taken_back(tmp_path, found):
    rows = give_verdict(tmp_path, found["scan"], "true")
    assert 20 < rows < 270
    assert give_verdict(tmp_path, found["botnet"], "false") == 2
    assert labels(tmp_path) == {"scan": rows, "benign": 2}
    give_verdict(tmp_path, found["botnet"], "true", "infiltration")
    give_verdict(tmp_path, found["scan"], None)
    assert labels(tmp_path) == {"infiltration": 2}
    with Store(tmp_path) as store:
        assert {one.family: one.verdict for one in store.incidents()} == {"scan": None, "botnet": "true"}


def test_a_site_without_labels_gets_rows_to_train_on(tmp_path):
    log = write_log(tmp_path / "conn.log", ordinary(1), scan(100), [chat(200), chat(300)])
    learner = LogLearner(tmp_path, "north", DataSettings(paths=[str(log)]), seed=0, adversarial=True)
    assert learner.schema(Training()).rows == 0
    for one in detect(rule_model(), log, state=tmp_path / "state").incidents:
        give_verdict(tmp_path / "state", one.id, "true" if one.family == "scan" else "false")
    assert learner.schema(Training()).rows > 20


def test_a_verdicts_rows_are_the_logs_own_and_overrule_its_labels(tmp_path, found):
    table = HostContext().extend(read_flows(tmp_path / "conn.log").table).with_columns(label=pl.lit("botnet"))
    give_verdict(tmp_path, found["botnet"], "false")
    both = with_verdicts(table, tmp_path)
    chats = both.filter(dst_port=6667)
    assert chats["label"].to_list() == [None, None, "benign", "benign"]
    assert chats[:2].drop("label").equals(chats[2:].drop("label"))
    assert both["label"].null_count() == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("id", "verdict", "family", "cause"),
    [
        ("../../x", "true", None, "has no incident"),
        (None, "false", "scan", "only a true incident"),
        (None, "true", "benign", "no family of attack"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, found, id, verdict, family, cause):
    with pytest.raises(FedidsError, match=cause):
        give_verdict(tmp_path, id or found["scan"], verdict, family)
    assert labels(tmp_path) == {}


def test_rows_that_cannot_be_written_leave_the_incident_unmarked(tmp_path, found):
    (tmp_path / LABELLED_FOLDER).touch()
    with pytest.raises(FileExistsError):
        give_verdict(tmp_path, found["scan"], "false")
    with Store(tmp_path) as store:
        assert store.incident(found["scan"]).verdict is None


def test_damaged_or_newer_rows_are_named(tmp_path, found):
    give_verdict(tmp_path, found["scan"], "false")
    (path,) = (tmp_path / LABELLED_FOLDER).iterdir()
    pl.read_parquet(path.read_bytes()).write_parquet(path, metadata={"fedids.format_version": "2"})
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        labels(tmp_path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FedidsError, match=f"{path.name} does not hold"):
        labels(tmp_path)
