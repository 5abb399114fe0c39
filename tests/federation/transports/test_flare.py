"""Whom a real FLARE server and its clients turn away. The tests share one network and run in order."""

import json
import re
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.deployment.joining.certificates import credentials_of, issue, signing_request
from fedids.federation.transports import flare
from fedids.federation.transports.flare.tls import tls_context
from tests.federation.transports.ends import on_flare, provision

pytestmark = pytest.mark.slow

SUBMIT = """
import os, sys
from nvflare.fuel.flare_api.flare_api import new_secure_session
from nvflare.private.fed import authenticator
authenticator._get_client_ip = lambda: "127.0.0.1"
try:
    new_secure_session("admin@example.org", sys.argv[1], timeout=4).submit_job(sys.argv[1])
except Exception as error:
    print("refused:", type(error).__name__, error, flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with on_flare(tmp_path_factory.mktemp("flare")) as started:
        yield started


def is_served(network, credentials, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.maximum_version = version
    context.load_verify_locations(credentials_of(network.folder / "north").root)
    if credentials:
        context.load_cert_chain(credentials.certificate, credentials.key)
    plain = socket.create_connection((network.address.host, network.address.port), 120)
    try:
        with context.wrap_socket(plain) as secured:
            secured.sendall(b"GET / HTTP/1.1\r\nHost: coordinator\r\n\r\n")
            return secured.recv(4) == b"HTTP"
    except (ssl.SSLError, ConnectionError):
        return False


def test_a_member_is_served(network):
    assert is_served(network, credentials_of(network.folder / "north"))


def test_tls_1_2_is_refused(network):
    assert not is_served(network, credentials_of(network.folder / "north"), ssl.TLSVersion.TLSv1_2)


def test_no_certificate_is_refused(network):
    assert not is_served(network, None)


def test_another_federations_certificate_is_refused(network, tmp_path):
    provision(tmp_path, ["north"])
    assert not is_served(network, credentials_of(tmp_path / "north"))


def test_the_coordinator_has_one_port_and_parties_have_none(network):
    listening = {
        name: [tuple(c.laddr) for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        for name, process in network.processes.running.items()
    }
    assert listening == {"coordinator": [("127.0.0.1", network.address.port)], "north": [], "south": []}


def test_nothing_calls_anywhere_but_the_coordinator(network):
    known = {("127.0.0.1", network.address.port), ("127.0.0.1", network.port)}  # the second is this test's
    for process in network.processes.running.values():
        sockets = psutil.Process(process.pid).net_connections()
        assert sockets
        assert all(known & {tuple(one.laddr), tuple(one.raddr)} for one in sockets)


def test_a_party_runs_no_command_for_the_coordinator(network, tmp_path):
    (tmp_path / "rows").write_text("private")
    assert network.call("command", "north", "sys.shell", f"cat {tmp_path / 'rows'}") is None
    assert (network.folder / "north/flare/audit.log").read_text() == ""


def test_a_job_cannot_be_submitted_even_with_an_administrators_certificate(network, tmp_path):
    kit = tmp_path / "kit"
    request = signing_request(kit, "admin@example.org")
    credentials_of(kit).certificate.write_bytes(
        issue(network.folder / "coordinator", "admin@example.org", request)
    )
    admin = {
        "project_name": "fedids",
        "server_identity": "coordinator",
        "scheme": "http",
        "host": network.address.host,
        "port": network.address.port,
        "connection_security": "mtls",
        "with_file_transfer": True,
        "upload_dir": "transfer",
        "download_dir": "transfer",
        "authenticate_msg_timeout": 3,
        "client_key": str(credentials_of(kit).key),
        "client_cert": str(credentials_of(kit).certificate),
        "ca_cert": str(credentials_of(network.folder / "north").root),
    }
    write_file(kit / "startup/fed_admin.json", json.dumps({"format_version": 1, "admin": admin}).encode())
    write_file(kit / "local/resources.json", b'{"format_version": 1, "admin": {}}')

    def turned_away():
        """On a loaded machine an attempt can time out before the server has seen it."""
        done = subprocess.run(
            [sys.executable, "-c", SUBMIT, kit], capture_output=True, text=True, check=False
        )
        # Which of the two the client raises depends on when it notices the closed connection.
        assert re.search("refused: (FLCommunicationError|NoConnection)", done.stdout), done
        log = (network.folder / "coordinator/flare/flare.log").read_text()
        return "only connect through an admin listener" in log

    network.processes.wait_for("the server turns it away", turned_away)


def test_a_party_that_dies_is_absent_at_once_and_is_back_after_a_restart(network):
    assert network.exchange({"north": b"die", "south": b"!"}, None) == {"south": b"south!"}
    network.start_party("north")
    network.wait_for("north")
    assert network.exchange({"north": b"!"}, None) == {"north": b"north!"}


def open_websocket(network, name):
    """A connection as FLARE's client opens it, and the status that it is answered with."""
    context = tls_context(credentials_of(network.folder / name), serving=False)
    secured = context.wrap_socket(socket.create_connection((network.address.host, network.address.port), 60))
    secured.sendall(
        b"GET /f3 HTTP/1.1\r\nHost: coordinator\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    return secured, int(secured.recv(4096).split()[1])


def seconds_until_closed(secured):
    began = time.monotonic()
    with secured, suppress(ConnectionError, ssl.SSLError):
        while (received := secured.recv(4096)) and received[0] != 0x88:  # RFC 6455's closing frame
            pass
    return time.monotonic() - began


def test_an_oversized_frame_is_refused_by_its_header(network):
    secured, status = open_websocket(network, "north")
    assert status == 101
    secured.sendall(b"\x82\xff" + (64 << 20).to_bytes(8) + bytes(4))  # binary and masked, of 64 MiB
    with suppress(ConnectionError, ssl.SSLError):
        secured.sendall(bytes(5 << 20))
    assert seconds_until_closed(secured) < 30


def test_a_barred_party_is_not_asked_learns_why_and_is_kept_from_flare(network):
    held, status = open_websocket(network, "south")
    assert status == 101
    network.call("bar", ["south"])
    assert seconds_until_closed(held) < 30
    with (again := open_websocket(network, "south"))[0]:
        assert again[1] == 410
    assert network.exchange({"north": b"!", "south": b"!"}, None) == {"north": b"north!"}
    network.processes.wait_for("south ends", lambda: "it has been revoked" in network.processes.log("south"))


def test_another_release_of_flare_is_refused(network, tmp_path, monkeypatch):
    monkeypatch.setattr("nvflare.__version__", "3.0.0")
    with pytest.raises(FedidsError, match=r"pip install nvflare==2\.9\.0"):
        flare.listen(tmp_path, network.address, credentials_of(tmp_path))


def test_flare_allocates_no_more_than_the_largest_message():
    program = """
from nvflare.fuel.f3.comm_config import CommConfigurator
from fedids.federation.transports.flare.hardening import harden
harden("north", None, None)
print(CommConfigurator().get_streaming_max_blob_size() >> 20, CommConfigurator().get_max_message_size() >> 20)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["512", "512"]
