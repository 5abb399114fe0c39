"""Debian's Unbound, with the manual's configuration. It has a root zone of its own, and asks nobody else."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from fedids.outputs.response.enforcers.lists import Lists, zone
from tests.detection.support import until
from tests.outputs.made_up import HOSTILE_NAMES, looked_up
from tests.outputs.response.test_enforcers import enforcing
from tests.paths import ROOT

pytestmark = pytest.mark.slow

UNBOUND = shutil.which("unbound") or shutil.which("unbound", path="/usr/sbin")
MANUAL = ROOT / "docs/response.md"
NAME, LONGEST = "c2.example.org", ".".join(["a" * 55] * 4) + ".oooorg"
OTHERS = ("example.org", "www.example.org", f"under.{NAME}")


@contextmanager
def unbound(folder, lists_port):
    """Gives a function that tells whether a name resolves, or None while Unbound is starting."""
    if not (UNBOUND and shutil.which("dig")):
        pytest.skip("needs unbound and bind9-dnsutils, which .ci/run installs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    records = "".join(f"{name}. 300 A 192.0.2.1\n" for name in (NAME, LONGEST, *OTHERS))
    (folder / "root.zone").write_text(f". 300 SOA localhost. a.localhost. 1 300 300 86400 300\n{records}")
    documented = re.search(r"```\n(server:.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (folder / "unbound.conf").write_text(f"""
        server:
            interface: 127.0.0.1@{port}
            outgoing-interface: 127.0.0.1
            do-ip6: no
            do-not-query-address: 0.0.0.0/0
            directory: "{folder}"
            chroot: ""
            username: ""
            pidfile: ""
            use-syslog: no
        auth-zone:
            name: "."
            zonefile: root.zone
        {documented.replace("8653", lists_port)}
    """)

    def resolves(name):
        command = ["dig", "-r", "@127.0.0.1", "-p", str(port), "+tries=1", "+timeout=1", name]
        answer = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return True if "192.0.2.1" in answer else False if "NXDOMAIN" in answer else None

    with subprocess.Popen([UNBOUND, "-d", "-c", folder / "unbound.conf"]) as process:
        try:
            yield resolves
        finally:
            process.terminate()


def test_unbound_obeys_the_zone_and_follows_its_changes(rig, tmp_path):
    first, second = looked_up("10.0.7.7", NAME), looked_up("10.0.7.8", LONGEST)
    rig.add(first, second)
    rig.responder.approve(rig.action(NAME).id, "ana")
    with enforcing(rig, "--serve", "0") as process:
        port = re.search(r"127.0.0.1 port (\d+)", process.stderr.readline())[1]
        assert httpx.get(f"http://127.0.0.1:{port}/names.txt", trust_env=False).text == f"{NAME}\n"
        assert httpx.get(f"http://127.0.0.1:{port}/block.txt", trust_env=False).text == ""
        with unbound(tmp_path, port) as resolves:
            until(lambda: resolves(NAME) is False)
            assert all(map(resolves, (LONGEST, *OTHERS)))
            rig.store.set_verdict(first.id, "false")
            rig.responder.approve(rig.action(LONGEST).id, "ana")
            until(lambda: (resolves(NAME), resolves(LONGEST)) == (True, False))


def test_the_serial_rises_with_each_change_and_with_nothing_else(rig):
    def serial(*active):
        lists = Lists(rig.responder.store)  # as after a restart
        lists.apply(active, now)
        return int(
            re.search(rb"localhost\. (\d+)", lists({"PATH_INFO": "/names.rpz"}, lambda *_: None)[0])[1]
        )

    rig.add(looked_up("10.0.7.7", NAME))
    now, name = rig.now(), rig.action(NAME)
    serials = [serial(), serial(name), serial(name, replace(name, kind="block")), serial()]
    assert [one - int(now.timestamp()) for one in serials] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    "name",
    [
        *HOSTILE_NAMES.values(),
        "*.example.org",
        ".example.org",
        "org",
        "0.0.0.0.0.rpz-client-ip",
        f"a.{LONGEST}",
    ],
    ids=lambda name: ascii(name[:20]),
)
def test_a_text_that_would_mean_more_than_one_name_is_neither_proposed_nor_served(name, rig):
    assert set(rig.add(looked_up("10.0.7.7", name))) == {"10.0.7.7", "203.0.113.13"}
    assert zone([name], 1) == zone([], 1)
