import ipaddress

import polars as pl
import pytest

from fedids.features.families import family_of
from fedids.flows import read_flows
from fedids.simulation.synthetic import traffic

DOCUMENTATION = [ipaddress.ip_network(n) for n in ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return traffic.write_labelled_logs(tmp_path_factory.mktemp("labelled"), 2000)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return traffic.write_live_logs(tmp_path_factory.mktemp("live"), 1000)


@pytest.mark.parametrize("site", traffic.REGIONS)
def test_a_site_has_benign_traffic_and_its_own_attack(labelled, site):
    flows = read_flows(labelled[site])
    assert (flows.format, flows.counts.rejected) == ("zeek", 0)
    assert flows.table.height == pytest.approx(2000, rel=0.15)
    assert {family_of(label) for label in flows.table["label"]} == {"benign", traffic.REGIONS[site].knows}
    assert flows.table["uid"].is_unique().all()


@pytest.mark.slow
def test_no_address_belongs_to_anyone(labelled, live):
    for site, region in traffic.REGIONS.items():
        table = read_flows([labelled[site], live[site].quiet.parent]).table
        allowed = [ipaddress.ip_network(region.network), *DOCUMENTATION]
        for address in {*table["src_ip"], *table["dst_ip"]}:
            assert any(ipaddress.ip_address(address) in network for network in allowed), address


def test_no_port_gives_an_attack_away(labelled):
    for site in ("north", "south", "west", "central"):
        ports = read_flows(labelled[site]).table.group_by("dst_port").agg(pl.col("label").unique())
        assert all("Benign" in labels for labels in ports["label"].to_list())


def test_the_seed_alone_decides_the_traffic():
    first, again, other = (traffic.site_traffic("east", 200, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_each_site_meets_a_family_that_only_another_had_seen():
    known = {region.knows for region in traffic.REGIONS.values()}
    assert all(region.meets in known - {region.knows} for region in traffic.REGIONS.values())


def test_the_scanner_hits_three_sites_and_then_a_fourth(live):
    def scanned(stage):
        tables = {site: read_flows(getattr(logs, stage)).table for site, logs in live.items()}
        assert all(
            "label" not in table.columns or table["label"].is_null().all() for table in tables.values()
        )
        return {site for site, table in tables.items() if traffic.SCANNER in table["src_ip"]}

    assert [scanned(stage) for stage in ("quiet", "attacked", "later")] == [
        set(),
        {"north", "east", "south"},
        {"west"},
    ]
