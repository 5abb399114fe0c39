import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.detection.engine import Engine
from fedids.detection.health.monitor import Health, Status
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.model.thresholds import Calibration
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.models.file import load_model
from tests.paths import STORED

TOMORROW = datetime.now(UTC) + timedelta(days=1)


@pytest.fixture
def store(incidents, tmp_path):
    with Store(tmp_path / "state", create=True) as store:
        for incident in incidents:
            store.save(incident)
        yield store


def test_a_host_is_found_by_any_spelling_of_its_address(store, incidents):
    store.save(replace(incidents[0], id="six", host="2001:db8::1"))
    assert [incident.id for incident in store.incidents(Filter(host=" 2001:DB8:0::0001"))] == ["six"]


def test_filters_pages_and_counts(store, incidents):
    bot, scanner = incidents
    store.set_verdict(scanner.id, "false")
    store.save(scanner)
    judged = replace(scanner, verdict="false")
    assert store.incidents() == [bot, judged]
    assert store.incidents(limit=1, offset=1) == store.incidents(Filter(verdict="false")) == [judged]
    assert store.incidents(Filter(verdict="open")) == store.incidents(Filter(host=bot.host)) == [bot]
    assert store.count(Filter(severity="low")) == store.count(Filter(host="' OR 1 --")) == 0
    assert store.counts("family", Filter(since=scanner.last)) == {"scan": 1}


def test_the_cursor_gives_each_change_once(store, incidents):
    seen, cursor = store.changed_since(0)
    assert (seen, store.changed_since(cursor)) == (incidents, ([], cursor))
    store.save(grown := replace(incidents[0], count=99))
    assert store.changed_since(cursor)[0] == [grown]


def test_a_hosts_incidents_come_in_one_order_however_they_were_saved(store, incidents):
    bot = incidents[0]
    for id, weight in (("y", 1), ("z", 3), ("x", 2)):
        store.save(replace(bot, id=id, weight=weight))
    assert [one.id for one in store.of_host(bot.host, bot.first) if one.id != bot.id] == ["x", "y", "z"]


def test_text_that_is_not_valid_unicode_is_stored(store, incidents):
    store.save(odd := replace(incidents[0], notes=("cannot read conn\udcff.log",)))
    assert store.incident(odd.id) == odd


def test_an_alert_posted_during_a_delivery_is_not_taken_for_delivered(store, incidents):
    store.post(incidents[0])
    sending = store.waiting(10)
    store.post(incidents[0])
    store.delivered(sending)
    assert [alert.revision for alert in store.waiting(10).values()] == [2]


def test_pruning_keeps_verdicts_unsent_alerts_and_the_cursor(store, incidents):
    bot, scanner = incidents
    for name in ("old", "latest"):
        store.save(replace(bot, id=name))
    store.set_verdict(bot.id, "true")
    store.post(scanner)
    store.run("UPDATE incidents SET saved = 0")
    store.prune()
    assert {incident.id for incident in store.incidents()} == {bot.id, scanner.id, "latest"}


def test_a_problem_that_comes_and_goes_gives_one_alert_a_day():
    health = Health(Status())
    for _ in range(5):
        health.report("silent", "nothing")
        health.clear("silent")
    assert len(health.alerts) == 1
    health.status.alerted["silent"] -= 86400
    health.report("silent", "nothing")
    assert len(health.alerts) == 2


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({}, "needs a host"),
        ({"host": "printer"}, "not an address"),
        ({"family": "scans"}, "no family"),
        ({"port": 70000}, "not a port"),
    ],
)
def test_a_suppression_that_could_not_work_is_refused(rule, cause):
    with pytest.raises(FedidsError, match=cause):
        Suppression("why", TOMORROW, **rule)


def test_state_is_private_and_a_missing_damaged_or_newer_one_is_refused(store, tmp_path):
    assert (store.folder / FILE_NAME).stat().st_mode & 0o077 == 0
    with pytest.raises(FedidsError, match="no detector state"):
        Store(tmp_path)
    (tmp_path / FILE_NAME).write_text("something else" * 100)
    with pytest.raises(FedidsError, match="not a database"):
        Store(tmp_path)
    store.run("PRAGMA user_version = 99")
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        Store(store.folder)


def test_a_stored_state_and_calibration_of_format_1_carry_on(tmp_path):
    site = load_model(STORED / "calibrated-1.safetensors")
    assert Calibration.of(site).incidents_per_day == 10
    state = shutil.copytree(STORED / "state-1", tmp_path / "state")
    with Store(state) as store:
        (sweep,) = store.incidents(Filter(family="scan"))
        assert (sweep.host, sweep.count, sweep.verdict, sweep.model) == (
            "203.0.113.66",
            147,
            "true",
            site.hash,
        )
        assert store.suppressions()[0].reason == "our own scanner"
        (kept,) = store.flows(sweep.id)
        again = kept.table.select(pl.exclude(r"^host\..*$"))
        Engine(site, store).process([replace(kept, table=again)])
        grown = store.incident(sweep.id)
        assert (grown.count, grown.samples) == (147 + again.height, sweep.samples)
