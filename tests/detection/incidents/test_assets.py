"""The list of assets: its file, and what it adds to alerts, ranking and search."""

import json
import random
from ipaddress import ip_address, ip_network

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.incidents.asset_file import read_assets
from fedids.detection.incidents.incident import Asset
from fedids.detection.store.database import Store
from tests.command import command
from tests.detection.incidents.judged import Site, poller

CLEAN = """address,name,owner,importance
10.0.0.0/24,,Office IT,low
10.0.0.8,pay-1,Finance,critical
10.0.0.9,anna-pc,,
10.0.0.20-10.0.0.29,printers,,medium
2001:db8:1::/64,lab,Research,high
"""


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        (path := tmp_path / "assets.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        command("assets", "load", tmp_path / "state", path)
        return json.loads(command("assets", "list", tmp_path / "state", "--json"))

    return loaded


def test_each_fact_comes_from_the_narrowest_entry_that_has_it(load, tmp_path):
    load(CLEAN)
    with Store(tmp_path / "state") as store:
        assert [store.assets.of(host) for host in ("10.0.0.8", "10.0.0.9", "10.0.0.29", "10.0.0.30")] == [
            Asset("pay-1", "Finance", "critical"),
            Asset("anna-pc", "Office IT", "low"),
            Asset("printers", "Office IT", "medium"),
            Asset(None, "Office IT", "low"),
        ]
        assert store.assets.of("2001:db8:1::5").name == "lab"
        assert [store.assets.of(host) for host in ("10.0.1.1", "10.0.0.0/16", "web-1", None)] == [None] * 4


def test_random_networks_give_what_a_plain_search_does(load, tmp_path):
    dice = random.Random(0)
    networks = {
        ip_network((0x0A000000 + dice.randrange(4096), dice.randrange(21, 33)), strict=False)
        for _ in range(80)
    }
    load("ip,name\n" + "".join(f"{network},n{network}\n" for network in networks))
    with Store(tmp_path / "state") as store:
        for address in (ip_address(0x0A000000 + dice.randrange(5000)) for _ in range(300)):
            best = max(
                (one for one in networks if address in one), key=lambda one: one.prefixlen, default=None
            )
            assert store.assets.of(str(address)) == (best and Asset(f"n{best}"))


def test_a_tenants_entry_is_its_own(load, tmp_path):
    load("address,name,tenant\n10.0.0.8,any,\n10.0.0.8,east-1,east\n10.0.0.9,east-2,east\n")
    with Store(tmp_path / "state") as store:
        found = [
            store.assets.of(host, tenant) for host in ("10.0.0.8", "10.0.0.9") for tenant in ("east", "west")
        ]
    assert [one and one.name for one in found] == ["east-1", "any", "east-2", None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "\ufeffOur machines, January,,,\n,,,\n" + CLEAN.replace("\n1", "\n\n 1"),
        CLEAN.replace("address,name,owner,importance", "IP Address,Host Name,Owner,Criticality").replace(
            "low", "LOW"
        ),
        "".join(f"7,{line}\n" for line in CLEAN.replace("-10", " - 10").splitlines()).replace("7", "rack", 1),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_list(load, saved):
    assert load(saved) == load(CLEAN)


def test_a_short_range_an_interface_and_several_addresses(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        'ip,name\n10.0.0.4-7,a\n10.0.1.7/24,b\n"10.0.2.1, fd00::1",c\n,phone\n'
        "DHCP,laptop\n10.0.3.0 255.255.255.0,d\n"
    )
    networks = [str(network) for entry in read_assets(path)[0] for network in entry.networks]
    assert networks == ["10.0.0.4/30", "10.0.1.7/32", "10.0.2.1/32", "fd00::1/128", "10.0.3.0/24"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("address,name\n10.0.0.300,a\n", "line 2: '10.0.0.300' is not an address"),
        ("address,name\n10.0.0.9-10.0.0.1,a\n", "line 2: .* is not an address"),
        ("address,importance\n10.0.0.1,1\n", "line 2: '1' is no importance"),
        ("address,name\n10.0.0.1,a\n10.0.0.1,b\n", "lines 2 and 3 say different things"),
        ("address,owner\n10.0.0.1,Müller\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("10.0.0.1,a,b\n10.0.0.2,c,d\n", "needs a column of addresses"),
        ("address,name\n", "has a header but no address"),
        ("", "needs a column of addresses"),
    ],
)
def test_a_mistake_is_named_and_keeps_the_old_list(load, tmp_path, content, cause):
    before = load(CLEAN)
    with pytest.raises(FedidsError, match=cause):
        load(content)
    assert json.loads(command("assets", "list", tmp_path / "state", "--json")) == before


@pytest.mark.slow
def test_assets_reach_alerts_ranking_and_search_and_stored_incidents_too(load, tmp_path):
    def listed(what, *options):
        return json.loads(command("incidents", what, site.state, "--json", *options))

    site = Site(tmp_path)
    load(CLEAN)
    site.day(*(call for n in (7, 8, 21) for call in poller(f"192.0.{n}.1", host=f"10.0.0.{n}")))
    alerts = (tmp_path / "1.jsonl").read_text().splitlines()
    assert ["pay-1" in one and "Finance" in one for one in alerts if "10.0.0.8" in one] == [True]
    assert [one["address"] for one in listed("hosts")] == ["10.0.0.8", "10.0.0.21", "10.0.0.7"]
    assert [one["first_host"] for one in listed("cases")] == ["10.0.0.8", "10.0.0.21", "10.0.0.7"]
    assert [[one["host"] for one in listed("list", "--host", text)] for text in ("finan", "PAY-1", "%")] == [
        ["10.0.0.8"],
        ["10.0.0.8"],
        [],
    ]
    load("address,owner,importance\n10.0.0.7,Özil,high\n")
    assert listed("hosts")[0]["address"] == "10.0.0.7"
    assert [one["host"] for one in listed("list", "--host", "özil")] == ["10.0.0.7"]
