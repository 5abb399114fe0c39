from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.addresses import number_of, parse_address, parse_network, require_network


@pytest.mark.parametrize(
    ("text", "address", "network"),
    [
        ("192.0.2.1", "192.0.2.1", "192.0.2.1/32"),
        ("::FFFF:192.0.2.1", "192.0.2.1", "192.0.2.1/32"),
        ("::ffff:c000:201", "192.0.2.1", "192.0.2.1/32"),
        ("2001:DB8:0::1", "2001:db8::1", "2001:db8::1/128"),
        ("fe80::1%eth0", "fe80::1", "fe80::1/128"),
        ("fe80::1%a/b;\n%", "fe80::1", "fe80::1/128"),
        ("fe80::%eth0/64", None, "fe80::/64"),
        ("192.0.2.7/24", None, "192.0.2.0/24"),
        ("::ffff:192.0.2.0/120", None, "192.0.2.0/24"),
        ("::ffff:192.0.2.0/64", None, "::/64"),
        ("192.0.2.1%evil.example", None, None),
        ("00:11:22:33:44:55", None, None),
        ("host.example", None, None),
        ("", None, None),
        (None, None, None),
    ],
)
def test_each_spelling_has_one_value(text, address, network):
    assert parse_address(text) == (address and ip_address(address))
    assert parse_network(text) == (network and ip_network(network))


@given(st.ip_addresses())
def test_the_parsers_and_the_numbering_agree(address):
    parsed = parse_address(address.exploded)
    assert parse_network(str(address)) == ip_network(parsed)
    assert number_of(str(address)) == number_of(str(parsed))


def test_a_typed_network_is_trimmed_or_refused_with_an_example():
    assert require_network(" 10.1.2.3/16 ") == ip_network("10.1.0.0/16")
    with pytest.raises(ValueError, match=r"'10\.1/16' is not an address, or a network like"):
        require_network("10.1/16")
