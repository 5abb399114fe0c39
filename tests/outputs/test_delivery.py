import json
import time
from email.utils import formatdate

import pytest

from fedids.outputs import delivery
from fedids.outputs.delivery import Dispatcher
from fedids.outputs.sinks.endpoint import HttpEndpoint
from fedids.outputs.sinks.sink import Busy, Destination
from tests.detection.support import until
from tests.outputs.receivers import http_receiver


@pytest.fixture
def server():
    with http_receiver() as server:
        yield server


def deliver(outbox, url, format="ecs"):
    failure = Dispatcher.to(url, format).deliver(outbox)
    outbox.retry_now()
    return failure, [alert.host for alert in outbox.waiting(100).values()]


@pytest.mark.parametrize(
    "answer",
    [
        (400, {"error": {"reason": "not\nthis"}}),
        (403, "not this"),
        (500, {"message": "not this"}),
        (200, {"errors": True, "message": "not this"}),
        (200, {"ok": False, "error": "not this"}),
    ],
)
def test_a_refused_alert_is_kept_with_the_reason_and_holds_up_no_other(answer, server, outbox):
    server.answer = lambda body: answer if "10.0.0.1" in body else (200, {"errors": False, "error": None})
    failure, waiting = deliver(outbox, server.url)
    assert (waiting, len(server.requests), failure.endswith("(not this)")) == (["10.0.0.1"], 5, True)


@pytest.mark.slow
def test_in_the_background_an_alert_that_met_an_error_is_soon_tried_again(server, outbox, monkeypatch):
    monkeypatch.setattr(delivery, "_FIRST_RETRY", 0.05)
    server.answer = lambda body: 500 if "10.0.0.0" in body and len(server.requests) < 7 else 200
    with Dispatcher.to(server.url, "ecs").in_background(outbox.folder):
        until(lambda: not outbox.status().waiting)
    assert [json.loads(body)["fedids"]["host"][-1] for body in server.bodies] == list("12340")


@pytest.mark.slow
def test_a_run_waits_as_long_as_a_busy_receiver_asks(server, outbox):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return (429, "", {"Retry-After": "1"}) if len(times) == 2 else 200

    server.answer = answer
    assert deliver(outbox, server.url) == (None, [])
    assert times[2] - times[1] >= 1


def test_a_run_does_not_wait_for_long_and_the_alerts_are_kept(server, outbox):
    server.answer = lambda _: (503, "back soon", {"Retry-After": "600"})
    failure, waiting = deliver(outbox, server.url)
    assert ("back soon" in failure, len(waiting), len(server.requests)) == (True, 5, 1)


def test_retry_after_may_be_a_date_and_is_bounded(server):
    for value, seconds in ((formatdate(time.time() + 900, usegmt=True), 900), ("9" * 400, 3600)):
        server.answer = lambda _, value=value: (429, "", {"Retry-After": value})
        with pytest.raises(Busy) as busy:
            HttpEndpoint(Destination(server.url)).post("", {})
        assert busy.value.seconds == pytest.approx(seconds, abs=60)


def test_a_reason_is_short_and_repeats_no_secret(server, outbox, monkeypatch):
    monkeypatch.setenv("FEDIDS_HTTP_AUTHORIZATION", "Bearer swordfish")
    server.answer = lambda _: (404, "no /hook/s3cret for swordfish \x1b[2J" + "[" * 2_000_000)
    failure, _ = deliver(outbox, f"{server.url}/hook/s3cret")
    assert "no ... for ..." in failure
    assert (len(failure) < 500, failure.isprintable()) == (True, True)


def test_a_proxy_in_the_environment_is_not_used(server, outbox, monkeypatch):
    with http_receiver() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert deliver(outbox, server.url) == (None, [])
    assert (len(server.requests), proxy.requests) == (5, [])


@pytest.mark.parametrize("format", ["ecs", "cef"])
def test_splunk_gets_an_envelope_and_each_alert_needs_its_success(format, server, outbox):
    answers = {
        "10.0.0.1": (200, "<html>Sign in</html>"),
        "10.0.0.3": (400, {"text": "Incorrect index", "code": 7}),
    }
    success = (200, {"text": "Success", "code": 0})
    server.answer = lambda body: next((answers[host] for host in answers if host in body), success)
    [first] = outbox.waiting(1).values()
    failure, waiting = deliver(outbox, f"{server.url}/services/collector/event?index=ids", format)
    assert (waiting, "Incorrect index" in failure) == (list(answers), True)
    envelope = json.loads(server.bodies[0])
    assert (envelope["index"], envelope["sourcetype"]) == ("ids", "fedids:alert")
    assert envelope["time"] == pytest.approx(first.last.timestamp(), abs=0.001)
    assert isinstance(envelope["event"], dict) == (format == "ecs")


def test_bulk_keeps_just_the_items_that_failed(server, outbox):
    results = [{"status": status} for status in (201, 429, 409, 400, 201)]
    results[3]["error"] = {"type": "mapper_parsing_exception", "reason": "failed to parse field"}
    server.answer = lambda _: (200, {"errors": True, "items": [{"create": result} for result in results]})
    failure, waiting = deliver(outbox, f"{server.url}/alerts/_bulk")
    assert (waiting, "failed to parse field" in failure) == (["10.0.0.1", "10.0.0.3"], True)


@pytest.mark.parametrize(
    "answer", ["", {"errors": True}, {"items": [{"create": {"status": 201}}]}, {"items": [0] * 5}]
)
def test_bulk_counts_nothing_as_delivered_without_its_result(answer, server, outbox):
    server.answer = lambda _: (200, answer)
    assert len(deliver(outbox, f"{server.url}/_bulk")[1]) == 5


def test_bulk_finds_the_alert_that_a_proxy_objects_to(server, outbox):
    server.answer = lambda body: 403 if "10.0.0.1" in body else (200, {"errors": False})
    assert deliver(outbox, f"{server.url}/_bulk")[1] == ["10.0.0.1"]
