"""`fedids up`, its systemd unit, `doctor` and the console know of routers."""

import socket
import subprocess
from contextlib import closing

import pytest

from benchmarks.datagrams import Flow, NetFlow5, free_udp_port
from fedids import FedidsError
from fedids.deployment.running.services import services_of
from fedids.deployment.running.supervisor import Supervisor
from fedids.deployment.running.systemd import write_unit
from fedids.deployment.upkeep.doctor import examine
from fedids.deployment.upkeep.doctor.site import check_routers
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from tests.command import command
from tests.console.support import Visitor
from tests.deployment.checks import edit
from tests.deployment.running.test_supervisor import site_in, tend_until
from tests.listening.support import NEEDS_PROGRAMS, send

pytestmark = [NEEDS_PROGRAMS, pytest.mark.slow]


def listening_site(folder, url, exporter="127.0.0.2=100"):
    site = site_in(folder / "acme")
    edit(
        site / "site.toml", ('# exporters = ["192.0.2.1"]', f'paths = ["{url}"]\nexporters = ["{exporter}"]')
    )
    return site


def test_a_site_s_detector_listens_and_its_counts_are_shown(tmp_path):
    port = free_udp_port()
    site = listening_site(tmp_path, f"netflow://:{port}")

    def has_heard():
        send(port, NetFlow5().datagrams([Flow("10.0.0.1", "172.16.0.1")]), "127.0.0.2")
        if not (site / "state" / FILE_NAME).exists():
            return False
        with Store(site / "state") as store:
            return any(own["records"] for own in store.status().exporters.values())

    with closing(Supervisor()) as supervisor:
        tend_until(supervisor, services_of(site)[:1], has_heard)
        assert [level for level, _ in check_routers(site)] == ["ok"]
    assert "exporter 127.0.0.2: records " in command("doctor", site / "state")
    assert "127.0.0.2" in Visitor(site / "state").get("sites/state/health").text


def test_a_mistake_in_the_site_s_file_is_named(tmp_path):
    with pytest.raises(FedidsError, match=r"site\.toml.*'router' is not an exporter"):
        services_of(listening_site(tmp_path, "sflow://", "router"))


@pytest.mark.parametrize(("port", "is_privileged"), [(2055, False), (555, True)])
def test_only_a_low_port_gives_the_unit_a_privilege(tmp_path, port, is_privileged):
    unit = write_unit(listening_site(tmp_path, f"netflow://:{port}").parent, tmp_path / "units")
    assert ("CAP_NET_BIND_SERVICE" in unit.read_text()) == is_privileged
    assert subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, check=True).stderr == b""


def test_the_doctor_tries_a_port(tmp_path, monkeypatch):
    def problems(url):
        return " ".join(one.text for one in examine(tmp_path / "state", [url]) if one.level == "problem")

    with closing(socket.socket(type=socket.SOCK_DGRAM)) as taken:
        taken.bind(("127.0.0.1", 0))
        url = f"sflow://:{taken.getsockname()[1]}"
        assert "already in use" in problems(url)
    assert problems(url) == ""
    assert "--exporter" in problems("netflow://0.0.0.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install pmacct" in problems(url)
