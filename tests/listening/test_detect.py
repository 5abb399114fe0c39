"""`fedids detect netflow://... sflow://...` as a real process."""

import json
import os
import socket
import sys
import time
import urllib.request
from contextlib import closing

import psutil
import pytest

from benchmarks.datagrams import Flow, Ipfix, NetFlow5, NetFlow9, SFlow, beacon, free_udp_port
from benchmarks.listening import download, reflection, syn_flood
from fedids.detection.store.database import Store
from harness.processes import Processes, free_port
from tests.listening.support import NEEDS_PROGRAMS, send, softflowd, until, write_capture

pytestmark = [NEEDS_PROGRAMS, pytest.mark.slow]


class Detector:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes
        self.netflow, self.sflow = free_udp_port(), free_udp_port()

    def start(self, *options):
        self.processes.start(
            "detect",
            [
                *(sys.executable, "-m", "fedids", "detect", "--home", "10.0.0.0/8", *options),
                *(f"netflow://:{self.netflow}", f"sflow://127.0.0.1:{self.sflow}"),
                *("--state", self.folder / "state", "--to", self.folder / "alerts"),
            ],
        )
        self.processes.wait_for("it listens", lambda: "listening on" in self.processes.log("detect"))
        self.process = psutil.Process(self.processes.running["detect"].pid)

    def stop(self):
        assert self.processes.stop(["detect"]) == {"detect": 0}
        assert "Traceback" not in self.processes.log("detect")

    def status(self):
        with Store(self.folder / "state") as store:
            return store.status()

    def alerts(self):
        path = self.folder / "alerts"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def children(self, title=""):
        return [one for one in self.process.children(recursive=True) if title in " ".join(one.cmdline())]


@pytest.fixture
def detector(tmp_path):
    (tmp_path / "temporary").mkdir()
    with Processes(tmp_path, {"TMPDIR": str(tmp_path / "temporary")}) as processes:
        yield Detector(tmp_path, processes)


def test_beacons_are_found_at_every_exporter_whatever_its_clock_says(detector, tmp_path):
    detector.start()
    until(lambda: len(list(tmp_path.glob("temporary/fedids-collector-*"))) == 2)
    for host, version in enumerate(["5", "9", "10"], 1):
        packets = [(time.time() - flow.age, flow) for flow in beacon(f"10.0.0.{host}")]
        softflowd(write_capture(tmp_path / "beacon.pcap", packets), detector.netflow, "-v", version)
    for host, ahead in ((4, -1e9), (5, 3e7)):
        exporter = Ipfix(ahead=ahead)
        datagrams = exporter.announcement() + exporter.datagrams(beacon(f"10.0.0.{host}"))
        send(detector.netflow, datagrams, f"127.0.0.{host}")
    detector.stop()
    hosts = {alert["fedids"].get("host") for alert in detector.alerts()}
    assert hosts - {None} == {f"10.0.0.{host}" for host in range(1, 6)}
    assert {name: (own["records"], own["lost"]) for name, own in detector.status().exporters.items()} == {
        "127.0.0.1": (432, 0),
        "127.0.0.4": (144, 0),
        "127.0.0.5": (144, 0),
    }
    assert not list(tmp_path.glob("temporary/fedids-collector-*"))


def test_floods_are_reported_while_they_last_and_a_download_is_not(detector):
    detector.start()
    switch, router = SFlow(1000), Ipfix(1000, ahead=-40_000)
    send(detector.netflow, router.announcement(), "127.0.0.2")

    def victims():
        send(detector.sflow, switch.datagrams(download("10.3.0", 0.05) + syn_flood("10.1.0", 600_000, 0.05)))
        send(detector.netflow, router.datagrams(reflection("10.2.0", 0.05)), "127.0.0.2")
        hosts = {alert["fedids"].get("host") for alert in detector.alerts()} - {None}
        return hosts if len(hosts) >= 2 else None

    assert until(victims) == {"10.1.0.1", "10.2.0.1"}
    detector.stop()
    assert "10.3.0.1" not in json.dumps(detector.alerts())


def test_each_exporter_has_its_own_health(detector, tmp_path):
    metrics, flow = free_port(), Flow("10.0.0.1", "172.16.0.1")
    (tmp_path / "conn.log").touch()
    listed = [f"--exporter=127.0.0.{host}" for host in range(1, 6)]
    detector.start(*listed, "--silence", "2", "--metrics", metrics, tmp_path / "conn.log")
    lossy, untemplated, late, switch = NetFlow5(), NetFlow9(), NetFlow5(ahead=-7200), SFlow(100)
    send(detector.netflow, lossy.datagrams([flow] * 330)[::2], "127.0.0.1")
    send(detector.netflow, [b"", b"\0\5 not NetFlow"], "127.0.0.1")
    send(detector.netflow, lossy.datagrams([flow]) * 3, "127.0.0.9")

    def problems():
        send(detector.netflow, untemplated.datagrams([flow]), "127.0.0.2")
        send(detector.netflow, late.datagrams([flow]), "127.0.0.3")
        send(detector.sflow, switch.datagrams([flow]), "127.0.0.4")
        found = detector.status().problems
        return found if {"gaps", "templates", "router-clock", "unlisted", "silent"} <= found.keys() else None

    found = until(problems)
    for kind, host in {"gaps": 1, "templates": 2, "router-clock": 3, "unlisted": 9}.items():
        assert f" 127.0.0.{host}" in found[kind]
        assert " 127.0.0.4" not in found[kind]
    assert "conn.log" in found["silent"]
    scraped = urllib.request.urlopen(f"http://127.0.0.1:{metrics}/metrics").read().decode().splitlines()
    assert {
        'fedids_exporter_records_total{exporter="127.0.0.1"} 180.0',
        'fedids_exporter_lost_total{exporter="127.0.0.1"} 150.0',
        'fedids_exporter_malformed_total{exporter="127.0.0.1"} 2.0',
        'fedids_exporter_last_heard_seconds{exporter="127.0.0.5"} 0.0',
        "fedids_datagrams_unlisted_total 3.0",
        'fedids_problem{kind="templates"} 1.0',
        'fedids_problem{kind="capacity"} 0.0',
    } <= set(scraped)
    detector.stop()
    assert detector.status().exporters["127.0.0.3"]["clock_error"] == pytest.approx(-7200, abs=3)
    assert found["gaps"] in (tmp_path / "alerts").read_text()


def test_its_children_are_started_again_and_end_when_it_is_killed(detector, tmp_path):
    detector.start()
    flows = [Flow("10.0.0.1", "172.16.0.1")]
    until(lambda: detector.children("nfacctd: Core"))[0].kill()
    until(lambda: any("pmacct was killed by signal 9" in json.dumps(one) for one in detector.alerts()))
    until(lambda: detector.children("sfacctd: Core"))[0].parent().kill()
    send(detector.netflow, NetFlow5().datagrams(flows))
    until(lambda: "the receiver was killed" in detector.processes.log("detect"))
    send(detector.sflow, SFlow().datagrams(flows), "127.0.0.2")
    until(lambda: [own["records"] for own in detector.status().exporters.values()] == [1, 1])
    children = detector.children()
    assert len(children) >= 6
    detector.process.kill()
    until(lambda: all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in children))
    for port in (detector.netflow, detector.sflow):
        with closing(socket.socket(type=socket.SOCK_DGRAM)) as probe:
            probe.bind(("127.0.0.1", port))


def test_a_mistake_gives_one_message(fedids, tmp_path):
    def message(*arguments, **options):
        (line,) = fedids("detect", *arguments, status=2, **options).stderr.splitlines()
        return line

    with closing(socket.socket(type=socket.SOCK_DGRAM)) as taken:
        taken.bind(("127.0.0.1", 0))
        url = f"sflow://:{taken.getsockname()[1]}"
        assert "Address already in use" in message(f"netflow://:{free_udp_port()}", url)
        assert "apt install pmacct" in message(url, env={**os.environ, "PATH": str(tmp_path)})
    assert "netflow://" in message(tmp_path / "conn.log", "--exporter", "192.0.2.1")
