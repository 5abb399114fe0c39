"""Receivers that never finish, and receivers that cut long lines."""

import base64
import json
import os
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from fedids.detection.incidents.incident import Asset, Driver
from fedids.detection.store.database import Store
from fedids.outputs.alerts import FORMATS
from fedids.outputs.alerts.shortening import render_within
from fedids.outputs.delivery import Dispatcher
from fedids.outputs.response.actions import Action
from fedids.outputs.response.enforcers.webhook import Webhook
from fedids.outputs.response.store import ActionStore
from fedids.outputs.sinks import deadline, open_sink
from fedids.outputs.sinks.sink import Destination
from fedids.outputs.sinks.syslog import SyslogSink
from tests.detection.support import until
from tests.outputs.made_up import DEVICE, HOSTILE_NAMES, by_name, incident
from tests.outputs.receivers import certificate, http_receiver
from tests.outputs.sinks.test_sinks import rsyslog

ALERT = incident("10.0.0.7")
HEADERS, BODY = b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"
# This announces a TLS record of 16,000 bytes.
HANDSHAKE = b"\x16\x03\x03\x3e\x80"


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(deadline, "DEADLINE", 0.2)


@contextmanager
def dripping(opening, pem=None):
    """A receiver that goes on for three seconds, a byte at a time. It must be hung up on before that."""
    hung_up = []

    def serve():
        connection = server.accept()[0]
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            connection = context.wrap_socket(connection, server_side=True)
        with connection, suppress(OSError):
            connection.sendall(opening)
            hung_up.append(True)
            for _ in range(150):
                connection.sendall(b"x")
                time.sleep(0.02)
            hung_up.clear()

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"
        thread.join()
    assert hung_up


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "opening"),
    [
        ("http://{}", HEADERS),
        ("http://{}", BODY),
        ("https://{}", HANDSHAKE),
        ("http://{}/_bulk", HEADERS),
        ("http://{}/services/collector", HEADERS),
        ("syslog://{}", b""),
        ("syslog+tls://{}", HANDSHAKE),
    ],
)
def test_no_sink_waits_for_a_receiver_that_drips(url, opening, short_deadline):
    with dripping(opening) as address, pytest.raises(TimeoutError, match="did not finish"):
        open_sink(Destination(url.format(address))).send([(ALERT, "{}")])


@pytest.mark.slow
def test_a_webhook_does_not_wait_for_headers_that_drip_under_tls(tmp_path, monkeypatch):
    monkeypatch.setattr(deadline, "DEADLINE", 1.0)
    monkeypatch.setenv("FEDIDS_WEBHOOK_SECRET", base64.b64encode(bytes(32)).decode())
    pem, block = (
        certificate(tmp_path / "siem.pem"),
        Action("a", "block", "::2", "active", ALERT.last, None, ""),
    )
    with dripping(HEADERS, pem) as address, pytest.raises(TimeoutError, match="did not finish"):
        Webhook(Destination(f"https://{address}", pem), ActionStore(None)).apply([block], ALERT.last)


def test_a_run_ends_and_keeps_its_alerts_if_the_receiver_drips(outbox, short_deadline):
    with dripping(HEADERS) as address:
        assert "did not finish" in Dispatcher.to(f"http://{address}", "ecs").deliver(outbox)
    assert outbox.status().waiting == 5


def test_a_bulk_receiver_that_refuses_slowly_is_not_asked_about_every_alert(short_deadline):
    alerts = [(incident(f"10.0.0.{n}"), "{}") for n in range(64)]
    with http_receiver() as server:
        server.answer = lambda _: time.sleep(0.02) or 413
        with suppress(TimeoutError):
            assert len(open_sink(Destination(f"{server.url}/_bulk")).send(alerts)) == 64
    assert len(server.requests) < 20


def test_a_named_pipe_that_nobody_reads_is_a_failure_and_spoils_no_later_alert(tmp_path, short_deadline):
    os.mkfifo(pipe := tmp_path / "alerts")
    sink = open_sink(Destination(str(pipe)))
    with pytest.raises(TimeoutError):
        sink.send([(ALERT, "first")])
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(TimeoutError):
            sink.send([(ALERT, "x" * 2_000_000)])
        cut = reader.read()
        sink.send([(ALERT, "last")])
        assert (cut + reader.read()).split(b"\n")[1:] == [b"last", b""]


def with_findings(count, text):
    found = [
        by_name("10.0.0.7", f"{n}.{text}", f"203.0.113.{n}", network=text, **DEVICE) for n in range(count)
    ]
    evidence = tuple(
        replace(one.evidence[0], text=f"123 calls to {text}; " * 6, parts={text: 1}) for one in found
    )
    return replace(found[0], evidence=evidence, samples=tuple(one.samples[0] for one in found[:5]))


@pytest.mark.parametrize("format", FORMATS)
def test_rsyslog_gets_an_alert_with_many_findings_whole(format, tmp_path):
    large = with_findings(24, "a-long-name-of-a-command-server.example")
    with Store(tmp_path / "state", create=True) as store, rsyslog(tmp_path) as server:
        store.post(large)
        assert Dispatcher.to(server.url, format).deliver(store) is None
        (line,) = until(lambda: server.bodies)
    if len(FORMATS[format](large)) <= SyslogSink.line_bytes:
        assert line == FORMATS[format](large)
    else:
        assert "strongest of 24 findings" in json.dumps(json.loads(line))
        assert (large.id in line, "203.0.113.0" in line, len(line) > 6000) == (True, True, True)


@pytest.mark.parametrize("text", [*HOSTILE_NAMES.values(), "\U0001f600" * 300], ids=[*HOSTILE_NAMES, "emoji"])
def test_every_format_fits_whatever_the_logs_hold(text):
    text = (text * 100)[:1500]
    large = replace(
        with_findings(3, text),
        **dict.fromkeys(("host", "host_name", "mac", "tenant", "reopened"), text),
        **dict.fromkeys(("notes", "sensors", "addresses"), tuple(f"{n}{text}" for n in range(8))),
        drivers=(Driver(text, text, text, text),) * 3,
        asset=Asset(text, text, "critical"),
        case="c" * 32,
    )
    for name, render in FORMATS.items():
        line = render_within(large, render, SyslogSink.line_bytes)
        assert len(line.encode()) <= (1900 if name == "cef" else SyslogSink.line_bytes), name
        assert (large.id in line, large.case in line) == (True, True)
