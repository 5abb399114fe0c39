from ipaddress import ip_network

import pytest

from fedids.detection.peers import vendors
from fedids.detection.peers.lists import warning_list
from fedids.detection.peers.vendors import vendor_of


def networks(name):
    return [ip_network(entry, strict=False) for entry in warning_list(name)]


@pytest.mark.parametrize(("name", "vendor"), vendors.SERVICE_RANGES.items())
def test_a_service_range_is_its_vendors_except_where_it_is_rented(name, vendor):
    own = networks(name)
    rented = [network for other in vendors.RENTED_RANGES for network in networks(other)]
    found = set()
    for network in own:
        for address in (network[0] - 1, network[0], network[-1], network[-1] + 1):
            is_own = any(address in one for one in own) and not any(address in one for one in rented)
            assert (vendor_of(str(address)) == vendor) == is_own, address
            found.add((address.version, is_own))
    assert {version for version, is_own in found if is_own} == {network.version for network in own}


@pytest.mark.parametrize("name", [*vendors.RENTED_RANGES, "rfc1918", "shodan-scanning"])
def test_an_address_that_anybody_can_use_has_no_vendor(name):
    assert {vendor_of(str(network[end])) for network in networks(name) for end in (0, -1)} == {None}


@pytest.mark.parametrize("text", ["", "printer", "00:11:22:33:44:55", "1.2.3", "\0", "é", "::", "0.0.0.0"])
def test_other_text_has_no_vendor(text):
    assert vendor_of(text) is None
