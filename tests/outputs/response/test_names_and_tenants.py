from dataclasses import replace

import pytest

from fedids.detection.peers.lists import warning_list
from fedids.intelligence.allowlist import allow
from tests.outputs.made_up import HOSTILE_NAMES, by_name, incident

BOT, SERVER, NAME = "10.0.7.7", "203.0.113.13", "c2.example"
RENTED = warning_list("cloudflare")[0].partition("/")[0]
BY_NAME, BY_ADDRESS = f"the domain {NAME} is listed in feed", f"{SERVER} is listed in feed"
POLICY = '[[approve]]\nfamilies = ["botnet", "indicator"]\nseverity = "medium"\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("found", "blocks"),
    [
        (by_name(BOT, NAME), {SERVER: "active"}),
        (by_name(BOT, NAME, RENTED), {RENTED: "proposed"}),
        (by_name(BOT, NAME, None), {}),
        (by_name(BOT, HOSTILE_NAMES["address"], None), {}),
        (incident(BOT, HOSTILE_NAMES["address"]), {}),
        (by_name(BOT, NAME, notes=(BY_NAME,)), {SERVER: "proposed"}),
        (by_name(BOT, NAME, notes=(BY_NAME,), family="indicator"), {}),
        (by_name(BOT, NAME, notes=(BY_NAME, BY_ADDRESS), family="indicator"), {SERVER: "active"}),
        (by_name("192.0.2.7", NAME, None, tenant="acme"), {}),
    ],
)
def test_a_name_gets_no_proxy_or_shared_address_blocked(found, blocks, rig):
    rig.policy(POLICY)
    assert {address: state for address, state in rig.add(found).items() if address != BOT} == blocks


def test_allowing_a_name_withdraws_the_block_of_its_address(rig):
    rig.policy(POLICY)
    assert rig.add(found := by_name(BOT, NAME))[SERVER] == "active"
    allow(rig.folder, f"*.{NAME}")
    assert rig.add(replace(found, count=999))[SERVER] == "ended"
    assert "name on the allowlist" in rig.action(SERVER).history[-1].reason


def test_only_a_host_of_the_enforcers_own_tenant_is_isolated(rig):
    hosts = {"10.0.0.1": None, "10.0.0.2": "acme", "10.0.0.3": "other"}
    found = [by_name(host, NAME, None, tenant=tenant) for host, tenant in hosts.items()]
    assert rig.add(*found) == {"10.0.0.1": "proposed"}
    rig.policy('tenant = "acme"')
    assert rig.states() == {"10.0.0.1": "ended", "10.0.0.2": "proposed"}
    rig.policy("tenant = acme")
    assert "until this is fixed" in rig.responder.refresh()
    assert [action.address for action in rig.responder.actions("proposed")] == ["10.0.0.2"]
