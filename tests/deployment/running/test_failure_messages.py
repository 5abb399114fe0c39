"""What `fedids coordinator`, `keeper` and `site` tell an operator when they cannot work."""

import shutil
import socket
import ssl
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from fedids.deployment.folders import party_settings
from fedids.deployment.joining.certificates import credentials_of
from fedids.federation.transports import flare
from fedids.federation.transports.flare.tls import tls_context
from harness.cluster import Cluster, set_up
from tests.federation.transports.ends import provision

pytestmark = pytest.mark.slow

WITHOUT_FLARE = "import sys; sys.modules['nvflare'] = None; from fedids.cli.main import main; main()"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    set_up(folder, dict.fromkeys(("north", "east", "south"), folder / "conn.log"))
    return folder


@pytest.fixture(scope="module")
def address(home):
    return party_settings(home / "core").address


def test_a_port_in_use_is_named(home, address, fedids):
    with socket.create_server((address.host, address.port)):
        said = fedids("coordinator", home / "coordinator", status=2).stderr
    assert f"port {address.port} is in use. Stop what holds it" in said


def test_a_missing_extra_is_named(home):
    command = [sys.executable, "-c", WITHOUT_FLARE, "keeper", home / "edge"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "pip install '.[flare]'" in done.stderr


def test_another_roles_folder_is_named(home, fedids):
    assert "is a keeper's folder" in fedids("site", home / "core", status=2).stderr


def test_an_unreachable_coordinator_is_named_and_the_party_keeps_dialling(home, address, fedids):
    with Cluster(home) as cluster:
        cluster.run("core")
        cluster.wait_for("it complains", lambda: cluster.status("core").last_error)
        shown = fedids("federation", "status", home / "core", status=1).stdout
        assert cluster.stop(["core"]) == {"core": 0}
    for text in (shown, cluster.log("core")):
        assert f"dialling {address}" in text
        assert f"{address} cannot be reached: nothing listens there. Start the coordinator" in text


def obstacle_at(home, address, serve):
    """What a keeper says of a server that treats its connection so."""

    def accept():
        with server.accept()[0] as connection:
            serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=accept)
        thread.start()
        found = flare.obstacle(replace(address, port=server.getsockname()[1]), credentials_of(home / "core"))
        thread.join()
    return found


def as_coordinator(folder):
    def serve(connection):
        try:
            tls_context(credentials_of(folder / "coordinator"), True).wrap_socket(connection, True).close()
        except (ssl.SSLError, ConnectionError):
            return

    return serve


def test_another_federations_coordinator_is_told_from_ones_own(home, address, tmp_path):
    provision(tmp_path, ["coordinator"])
    assert "not valid for this federation" in obstacle_at(home, address, as_coordinator(tmp_path))
    assert obstacle_at(home, address, as_coordinator(home)) is None


def test_another_kind_of_server_is_told_from_a_coordinator(home, address):
    def serve(connection):
        connection.recv(2**16)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    assert "is not a fedids coordinator" in obstacle_at(home, address, serve)


def test_the_status_tells_of_a_full_disk_although_the_party_cannot_write(home, monkeypatch):
    full = shutil.disk_usage(home)._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: full)
    assert "Free some space" in Cluster(home).status("north").warnings[0]
