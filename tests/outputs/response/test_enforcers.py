import base64
import hmac
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from fedids.core.errors import FedidsError
from fedids.outputs.response.enforcers.nftables import ruleset
from fedids.outputs.response.enforcers.webhook import Webhook, sign
from fedids.outputs.response.enforcing import enforce
from fedids.outputs.sinks.sink import Destination, Rejection
from tests.detection.support import until
from tests.outputs.made_up import incident, looked_up
from tests.outputs.receivers import http_receiver
from tests.outputs.response import namespaces
from tests.outputs.response.namespaces import HOME, OUTSIDE, ROUTER

KEY = bytes(range(32))
BOT, NEIGHBOUR, BOT6 = HOME
CONTROLLER, INNOCENT, CONTROLLER6 = OUTSIDE


@pytest.fixture(autouse=True)
def proposals(rig, monkeypatch):
    monkeypatch.setenv("FEDIDS_WEBHOOK_SECRET", "whsec_" + base64.b64encode(KEY).decode())
    rig.add(incident(BOT, CONTROLLER), incident(BOT6, CONTROLLER6))


def approve(rig, address, hours=None):
    return rig.responder.approve(rig.action(address).id, "ana", hours=hours)


@contextmanager
def enforcing(rig, *options, within=()):
    command = [*within, sys.executable, "-m", "fedids", "response", "enforce", rig.folder, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: process.poll() is not None or rig.responder.enforcers())
            yield process
        finally:
            process.terminate()
        assert process.wait() == 0, process.stderr.read()


@pytest.fixture
def network():
    if os.geteuid() or not all(map(shutil.which, ("nft", "ip", "unshare", "nsenter"))):
        pytest.skip("needs root, nftables and iproute2")
    if subprocess.run(["unshare", "--net", "nft", "list", "ruleset"], check=False).returncode:
        pytest.skip("nft cannot work in a new network namespace here")
    with namespaces.network() as made:
        yield made


@pytest.mark.slow
def test_nftables_drops_real_packets_until_the_undo_or_the_timeout(rig, network):
    both_ways = [
        (BOT, CONTROLLER),
        (BOT6, CONTROLLER6),
        (ROUTER, CONTROLLER),
        (BOT, INNOCENT),
        (NEIGHBOUR, INNOCENT),
    ]

    def open_paths():
        return [network.arrives(*ends) + network.arrives(*ends[::-1]) for ends in both_ways]

    with enforcing(rig, "--nftables", within=network.router.enter):
        until(lambda: open_paths() == [2, 2, 2, 2, 2])
        blocks = [approve(rig, CONTROLLER, hours=90 * 24), approve(rig, CONTROLLER6)]
        until(lambda: open_paths() == [0, 0, 0, 2, 2])
        for block in blocks:
            rig.responder.undo(block.id, "ana")
        approve(rig, BOT, hours=24)
        until(lambda: open_paths() == [0, 2, 2, 0, 2])
        approve(rig, BOT, hours=6 / 3600)
        until(lambda: re.search(rf"{BOT} timeout \ds", network.router.run("nft list ruleset")))
    assert BOT in network.router.run("nft list ruleset")
    until(lambda: open_paths() == [2, 2, 2, 2, 2])


@pytest.mark.slow
def test_after_a_reboot_one_run_puts_the_blocks_back_and_leaves_other_tables_alone(rig, network):
    rig.add(looked_up(BOT, "c2.example"))
    for blocked in (CONTROLLER, "c2.example"):
        approve(rig, blocked)
    network.router.run("nft add table inet mine")
    network.router.run(f"{sys.executable} -m fedids response enforce {rig.folder} --nftables --once")
    until(lambda: network.arrives(BOT, INNOCENT))
    assert not network.arrives(BOT, CONTROLLER)
    assert "inet mine" in network.router.run("nft list tables")


def test_no_stored_text_reaches_nft(rig):
    action = approve(rig, CONTROLLER)
    odd = [replace(action, kind="x; flush ruleset"), replace(action, address="::2%x }; flush ruleset")]
    assert "flush" not in ruleset([*odd, replace(action, address="flush ruleset")], rig.now())


@pytest.mark.slow
def test_a_firewall_polls_the_lists_and_a_false_verdict_empties_them(rig, fedids):
    with enforcing(rig, "--serve", "0") as process:
        port = re.search(r"127.0.0.1 port (\d+)", process.stderr.readline())[1]

        def lists():
            urls = [f"http://127.0.0.1:{port}/{kind}.txt" for kind in ("block", "isolate")]
            return [httpx.get(url, trust_env=False).raise_for_status().text for url in urls]

        assert lists() == ["", ""]
        for address in (CONTROLLER, CONTROLLER6, BOT):
            approve(rig, address)
        until(lambda: lists() == [f"{CONTROLLER6}\n{CONTROLLER}\n", f"{BOT}\n"])
        fedids("incidents", "mark", rig.folder, rig.action(BOT).incident, "false")
        until(lambda: lists() == [f"{CONTROLLER6}\n", ""])


def test_the_signature_is_that_of_the_specifications_example():
    key = base64.b64decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    signature = sign(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", '{"test": 2432232314}')
    assert signature == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def told(server):
    return [
        (one["type"].removeprefix("action."), one["data"]["address"])
        for one in map(json.loads, server.bodies)
    ]


@pytest.mark.slow
def test_a_webhook_hears_once_of_each_start_and_end_across_restarts(rig, fedids, monkeypatch):
    monkeypatch.setenv("FEDIDS_HTTP_AUTHORIZATION", "Bearer the SIEM's")
    with http_receiver() as server:
        approve(rig, CONTROLLER, hours=1)
        fedids("response", "enforce", rig.folder, "--webhook", server.url, "--once")
        for minutes in (0, 61, 0):
            rig.wait(minutes=minutes)
            rig.responder.refresh()
            enforce(rig.responder, Webhook(Destination(server.url), rig.responder.store))
    assert told(server) == [("started", CONTROLLER), ("ended", CONTROLLER)]
    for (_, headers), body in zip(server.requests, server.bodies, strict=True):
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body}".encode()
        assert base64.b64decode(headers["webhook-signature"][3:]) == hmac.digest(KEY, signed, "sha256")
        assert "Authorization" not in headers


def test_a_webhook_hears_once_of_each_new_length(rig):
    with http_receiver() as server:
        for hours in (1, 2, 2, 3):
            block = approve(rig, CONTROLLER, hours)
            enforce(rig.responder, Webhook(Destination(server.url), rig.responder.store))
    assert [what for what, _ in told(server)] == ["started", "changed", "changed"]
    assert json.loads(server.bodies[-1])["data"]["expires"] == block.expires.isoformat()
    assert len({headers["webhook-id"] for _, headers in server.requests}) == 3


def test_a_webhook_that_failed_on_a_start_still_hears_of_the_end_and_before_the_next_start(rig):
    with http_receiver() as server:
        webhook = Webhook(Destination(server.url), rig.responder.store)
        server.answer = lambda body: 500 if CONTROLLER in body else 200
        first = approve(rig, CONTROLLER)
        approve(rig, CONTROLLER6)
        with pytest.raises(Rejection):
            enforce(rig.responder, webhook)
        assert rig.responder.enforcers() == {webhook.name: "HTTP status 500"}
        rig.responder.undo(first.id, "ana")
        rig.add(incident(NEIGHBOUR, CONTROLLER))
        approve(rig, CONTROLLER)
        server.answer = lambda body: 500 if "action.ended" in body else 200
        with pytest.raises(Rejection):
            enforce(rig.responder, webhook)
        server.answer = lambda _: 200
        enforce(rig.responder, webhook)
    assert told(server) == [("started", CONTROLLER6), ("ended", CONTROLLER), ("started", CONTROLLER)]


@pytest.mark.parametrize("secret", ["", "c2hvcnQ=", "not base64, though long enough to be a key"])
def test_a_webhook_needs_a_strong_secret(secret, rig, monkeypatch):
    monkeypatch.setenv("FEDIDS_WEBHOOK_SECRET", secret)
    with pytest.raises(FedidsError, match="openssl rand"):
        Webhook(Destination("http://127.0.0.1"), rig.responder.store)
