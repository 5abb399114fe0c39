"""Peers' names, devices and tenants on the console's pages."""

from dataclasses import replace

import pytest

from fedids.core.text import printable
from fedids.detection.store.database import Store
from tests.console.support import Visitor
from tests.intelligence.support import record
from tests.outputs.made_up import DEVICE, HOSTILE_NAMES, by_name

HOST, NAME, AT = "10.0.0.7", "agent.vendor.example", "sites/north"


def test_an_incident_shows_its_device_and_its_peer_and_can_be_suppressed_by_domain(state):
    record(state, made := by_name(HOST, NAME, None, network="AS64500", parts={"rhythm": 1.0}, **DEVICE))
    visitor = Visitor(state)
    text = visitor.get(f"{AT}/incidents/{made.id}").text
    for fact in (
        NAME,
        "Network: AS64500",
        "Score: rhythm +1",
        "Host name anna-pc",
        DEVICE["mac"],
        "Tenant acme",
    ):
        assert fact in text
    page = visitor.post(f"{AT}/incidents/{made.id}/suppress", days=1, reason="ours")
    assert f"UTC: beacon from {HOST} to *.{NAME} port 443 in tenant acme" in page.text
    (wider,) = (link for link in page.links if "/suppressions?" in link)
    trial = visitor.client.get(wider).text
    assert ("All flows to *.vendor.example" in trial, "findings in 1 stored incident" in trial) == (
        True,
        True,
    )
    assert f"{NAME} 123" in visitor.get(f"{AT}/search", text="*.Vendor.example").text


@pytest.mark.parametrize(("path", "field"), [("suppressions", "peer"), ("allowlist", "address")])
def test_a_wide_pattern_must_be_confirmed(state, path, field):
    visitor, form = Visitor(state), {"days": 1, "reason": "ours"}
    assert "*.vendor.example" in visitor.post(f"{AT}/{path}", **form, **{field: "*.Vendor.Example"}).text
    wide = form | {field: "*.duckdns.org"}
    refused, taken = (
        visitor.post(f"{AT}/{path}", **wide),
        visitor.post(f"{AT}/{path}", **wide, confirmed=True),
    )
    assert (refused.status, "a wide pattern" in refused.text) == (409, True)
    assert (taken.status, "*.vendor.example" in taken.text, "*.duckdns.org" in taken.text) == (
        200,
        True,
        True,
    )


def test_each_tenants_host_has_its_own_page(state):
    record(state, *(by_name(HOST, f"{tenant}.example", tenant=tenant) for tenant in ("acme", "other")))
    visitor = Visitor(state)
    pages = [visitor.client.get(link).text for link in visitor.first.links if f"/host?address={HOST}" in link]
    assert [("acme.example" in page, "other.example" in page) for page in pages] == [
        (True, False),
        (False, True),
    ]
    assert visitor.get(f"{AT}/host", address=HOST).text.count("Timeline · tenant") == 2


@pytest.mark.slow
@pytest.mark.parametrize("text", HOSTILE_NAMES.values(), ids=HOSTILE_NAMES)
def test_a_hostile_name_stays_text_on_every_page(state, text):
    made = by_name(HOST, text, None, network=text, parts={text: 1.0}, host_name=text, mac=text)
    record(state, replace(made, evidence=(replace(made.evidence[0], text=f"calls to {text}"),)))
    pages = (visitor := Visitor(state)).tour()
    pages["of the name"] = visitor.get(f"{AT}/host", address=printable(text[:300]))
    for page in pages.values():
        assert (page.status, "img" in page.tags, page.text.isprintable()) == (200, False, True)
    assert printable(text.partition("\r")[0][:200]) in pages[f"/{AT}/incidents/{made.id}"].text
    with Store(state) as store:
        assert store.count() == 1
