import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.run import detect
from fedids.outputs.alerts import FORMATS
from fedids.outputs.sinks import SINKS, open_sink, syslog
from fedids.outputs.sinks.sink import Destination
from tests.detection.support import alerts_in, until
from tests.outputs.alerts.test_alerts import AWKWARD, with_text
from tests.outputs.receivers import RSYSLOG_HAS_TLS, RSYSLOGD, Rsyslog, certificate, http_receiver


def rsyslog(folder, pem=None):
    if RSYSLOGD is None or (pem and not RSYSLOG_HAS_TLS):
        pytest.skip("needs rsyslog and rsyslog-openssl, which .ci/run installs")
    return Rsyslog(folder, pem)


@pytest.fixture(params=SINKS)
def receiver(request, tmp_path):
    """A real receiver for each scheme, and the destination that reaches it."""
    scheme = request.param
    pem = certificate(tmp_path / "siem.pem") if scheme.endswith(("tls", "https")) else None
    with http_receiver(pem) if scheme.startswith("http") else rsyslog(tmp_path, pem) as server:
        yield server, Destination(f"{scheme}://{server.url.partition('://')[2]}", pem, pem)


@pytest.mark.slow
def test_every_format_arrives_unchanged(receiver, incidents):
    server, destination = receiver
    sink, incident = open_sink(destination), with_text(incidents[0], AWKWARD)
    lines = [render(incident) for render in FORMATS.values()]
    for at in range(0, len(lines), sink.batch):
        sink.send([(incident, line) for line in lines[at : at + sink.batch]])
    until(lambda: len(server.bodies) == len(lines))
    assert sorted(server.bodies) == sorted(lines)


def test_rsyslog_reads_the_header_as_rfc_5424(incidents, tmp_path):
    with rsyslog(tmp_path) as server:
        open_sink(Destination(server.url)).send([(incidents[0], "one"), (incidents[1], "two")])
        until(lambda: len(server.records) == 2)
    assert server.records[0] == {
        "protocol-version": "1",
        "pri": "162",
        "app-name": "fedids",
        "msgid": "botnet",
        "msg": "one",
    }


def test_a_frozen_syslog_server_does_not_count_as_delivery(incidents, tmp_path, monkeypatch):
    monkeypatch.setattr(syslog, "TIMEOUT", 0.3)
    with rsyslog(tmp_path) as server, ExitStack() as thaw:
        server.process.send_signal(signal.SIGSTOP)
        thaw.callback(server.process.send_signal, signal.SIGCONT)
        with pytest.raises(TimeoutError):
            open_sink(Destination(server.url)).send([(incidents[0], "one")])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["unknown server", "no client certificate", "wrong client certificate"])
def test_a_failed_tls_check_does_not_count_as_delivery(fault, incidents, tmp_path):
    pem, other = certificate(tmp_path / "siem.pem"), certificate(tmp_path / "other.pem")
    files = {"unknown server": (other, pem), "no client certificate": (pem, None)}.get(fault, (pem, other))
    with rsyslog(tmp_path, pem) as server, pytest.raises(OSError):  # noqa: PT011 (any, by the sink's contract)
        open_sink(Destination(server.url, *files)).send([(incidents[0], "one")])
    assert server.bodies == []


@pytest.mark.slow
@pytest.mark.parametrize("status", [503, 401, 302])
def test_alerts_wait_out_a_failing_endpoint(status, model, attacked, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDIDS_HTTP_AUTHORIZATION", "Bearer word")
    with http_receiver() as server:
        server.answer = lambda _: status
        failed = detect(model, attacked, state=tmp_path, to=f"{server.url}/secret?x=1")
        assert (
            failed.status.waiting,
            failed.undelivered.endswith(f"{server.url}: HTTP status {status}"),
        ) == (2, True)
        server.answer = lambda _: 200
        assert detect(model, attacked, state=tmp_path, to=f"{server.url}/secret?x=1").status.waiting == 0
    assert len(server.bodies) == 2
    assert {(path, headers["Authorization"]) for path, headers in server.requests} == {
        ("/secret?x=1", "Bearer word")
    }


def test_newline_framing_gives_a_line_for_each_alert(incidents, tmp_path):
    incident = with_text(incidents[0], AWKWARD)
    alerts = [(incident, render(incident)) for render in FORMATS.values()]
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        url = f"syslog://127.0.0.1:{server.getsockname()[1]}?framing=newline"
        sent = thread.submit(open_sink(Destination(url)).send, alerts)
        with server.accept()[0] as connection, connection.makefile() as stream:
            lines = stream.readlines()
        assert sent.result() == {}
    assert [line.split(" ", 7)[7] for line in lines] == [f"{line}\n" for _, line in alerts]
    with rsyslog(tmp_path) as server:
        open_sink(Destination(f"{server.url}?framing=newline")).send(alerts)
        until(lambda: server.bodies == [line for _, line in alerts])


def test_a_receiver_that_is_down_is_an_error_that_says_where_the_alerts_are(
    fedids, model_file, attacked, tmp_path
):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"syslog://127.0.0.1:{deaf.getsockname()[1]}"
        done = fedids("detect", model_file, attacked, "--state", tmp_path, "--to", url, status=2)
    assert f"2 alerts wait in {tmp_path}" in done.stderr


def test_half_a_line_in_the_file_spoils_no_alert(model, attacked, tmp_path):
    out = tmp_path / "alerts.jsonl"
    out.write_text("{}")
    detect(model, attacked, to=out)
    assert len(alerts_in(out)) == 3


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("udp://127.0.0.1", "cannot be sent to udp"),
        ("syslog://127.0.0.1?framing=lf", "framing=newline"),
        ("syslog://", "not a valid URL"),
        ("http://127.0.0.1:port", "not a valid URL"),
        ("https://user:word@127.0.0.1", "FEDIDS_HTTP_AUTHORIZATION"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_sent(to, cause):
    with pytest.raises(FedidsError, match=cause):
        open_sink(Destination(to))
