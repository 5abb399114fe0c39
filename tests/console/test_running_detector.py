"""The console, `doctor` and `federation status` beside a real `fedids detect --follow`."""

import json
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest

from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.running.status import StatusWriter
from fedids.deployment.upkeep.doctor.detector import check_state
from fedids.detection.run import detect
from tests.command import command
from tests.console.command import console_on
from tests.console.support import Page, Visitor
from tests.detection.support import (
    DAY,
    alerts_in,
    chat,
    detecting,
    flow,
    ordinary,
    rule_model,
    until,
    write_log,
)

pytestmark = pytest.mark.slow

GREEN = "banner good"


def test_a_missing_log_is_never_called_well_and_its_problem_ends_with_a_restart_on_another(site, tmp_path):
    visitor, state, missing = Visitor(site), site / "state", tmp_path / "typo.log"

    def health():
        return visitor.get("sites/north/health")

    def status(exits):
        return command("federation", "status", site, status=exits)

    def problems():
        return [text for level, text in check_state(state) if level == "problem"]

    with closing(StatusWriter(site, "site", "north")) as party:
        party.report(connected=("coordinator",))
        with detecting(missing, "--state", state, "--silence", 1, "--to", tmp_path / "alerts"):
            warning = f"The log {missing} does not exist"
            until(lambda: warning in health().text)
            assert GREEN not in health().html
            assert warning in visitor.get("sites/north/hosts").text
            assert warning in status(exits=1)
            assert [warning in text for text in problems()] == [True]
            (alert,) = until(lambda: [a for a in alerts_in(tmp_path / "alerts") if "typo" in json.dumps(a)])
            assert warning in json.dumps(alert)

        log = tmp_path / "conn.log"
        with detecting(log, "--state", state, "--to", tmp_path / "alerts"):
            until(lambda: f"The log {log} does not exist" in health().text)
            assert ("typo.log" in health().text, GREEN in health().html) == (False, False)
            assert (str(log) in status(exits=1), len(problems())) == (True, 1)
            write_log(log, [flow(60), flow(7200)])
            until(lambda: GREEN in health().html)
            latest = f"{datetime.fromtimestamp(DAY + 7200, UTC):%F %R}"
            assert f"{log} {latest}" in health().text
            assert f"{log} gave its latest flow at {latest} UTC" in status(exits=0)
            assert problems() == []


def test_an_empty_log_is_awaited_and_a_sensor_that_is_no_longer_read_leaves_no_problem_behind(tmp_path):
    state, old = tmp_path / "north", write_log(tmp_path / "old.log", ordinary(2, packets=(10, 0)))
    assert "one-way" in detect(None, old, state=state).status.problems
    visitor, log = Visitor(state), write_log(tmp_path / "conn.log")
    with detecting(log, "--state", state, "--to", tmp_path / "alerts"):
        until(lambda: f"No flow has come from {log} since" in visitor.get("sites/north/hosts").text)
        assert GREEN not in visitor.get("sites/north/health").html
        with log.open("a") as sensor:
            sensor.write(flow(9000))
        until(lambda: GREEN in visitor.get("sites/north/health").html)


def test_a_running_detector_takes_up_the_model_that_is_promoted_in_the_console(site, tmp_path):
    store, log, alerts = ModelStore(site), write_log(tmp_path / "conn.log"), tmp_path / "alerts"
    # Only this model calls HTTPS botnet traffic, and it does not mind IRC.
    store.add(rule_model(botnet="https"), 12, Comparison(candidate=Figures()))

    def send(at, host):
        with log.open("a") as sensor:
            sensor.writelines([chat(at, f"10.0.1.{host}"), flow(at + 1, f"10.0.2.{host}")])

    def accused():
        return {alert["fedids"].get("host") for alert in alerts_in(alerts)}

    with (
        detecting(store.active_path, log, "--state", tmp_path / "north/state", "--to", alerts) as detector,
        console_on(site) as address,
        httpx.Client(follow_redirects=True, trust_env=False) as client,
    ):
        models = client.get(address).url.join("models")
        send(100, 1)
        until(lambda: "10.0.1.1" in accused())
        origin = {"Origin": f"http://{models.netloc.decode()}"}
        assert client.post(f"{models}/promote", data={"number": 3}, headers=origin).status_code == 200
        until(lambda: "Model 3 is active The running detector uses it" in Page(client.get(models)).text)
        send(200, 2)
        until(lambda: "10.0.2.2" in accused())
        assert (accused() & {"10.0.2.1", "10.0.1.2"}, detector.poll()) == (set(), None)
