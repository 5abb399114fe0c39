from ipaddress import ip_address, ip_network

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home, Networks, numbers_of

NETWORKS = st.builds(
    lambda address, bits: ip_network((address, min(bits, address.max_prefixlen)), strict=False),
    st.ip_addresses().filter(lambda address: address.version == 4 or int(address) >> 64),
    st.integers(8, 128),
)


@given(st.lists(NETWORKS, max_size=12), st.lists(st.ip_addresses(v=4), max_size=5))
def test_membership_agrees_with_the_standard_library(networks, strays):
    networks += [network.supernet() for network in networks[::3]]
    edges = [
        (type(n[0]), int(edge) + step) for n in networks for edge in (n[0], n[-1]) for step in (-1, 0, 1)
    ]
    addresses = [*strays, *(kind(number) for kind, number in edges if 0 <= number <= kind._ALL_ONES)]
    found = Networks.of(map(str, networks)).contain(
        numbers_of(pl.Series(list(map(str, addresses)), dtype=str))
    )
    assert found.to_list() == [any(address in network for network in networks) for address in addresses]


def test_spellings_of_one_address_agree_and_other_text_is_none():
    texts = [
        "10.0.0.1",
        "::ffff:10.0.0.1",
        "FE80::1%eth0",
        "10.0.0.256",
        "1.2.3",
        "aa:bb:cc:dd:ee:ff",
        "",
        None,
    ]
    mapped = int(ip_address("::ffff:10.0.0.1"))
    assert numbers_of(pl.Series(texts)).to_list() == [mapped, mapped, int(ip_address("fe80::1")), *[None] * 5]


def test_home_replaces_the_private_networks():
    addresses = ["10.1.2.3", "100.64.0.1", "fd00::1", "198.51.100.7", "host-17"]

    def at_home(home):
        batch = events.events_of(pl.DataFrame({"src_ip": addresses, "dst_ip": "192.0.2.1"}), home, "")
        return (batch["flags"] & events.FROM_HOME > 0).tolist()

    assert at_home(Home()) == [True, True, True, False, False]
    assert at_home(Home(["198.51.100.9/24"])) == [False] * 3 + [True, False]
    with pytest.raises(FedidsError, match=r"--home: '10\.0\.0/8' is not an address"):
        Home(["10.0.0/8"])
