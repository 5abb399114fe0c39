import gzip

import pytest
from mmdb_writer import MMDBWriter
from netaddr import IPSet

from fedids.core.errors import FedidsError
from fedids.detection.peers.lists import warning_list
from fedids.detection.peers.networks import NetworkOwners, number_and_owner
from fedids.detection.peers.vendors import RENTED_RANGES, provider_of

ADDRESS = "203.0.113.9"
SYSTEM = {"autonomous_system_number": 64500, "autonomous_system_organization": "Example Hosting"}
COUNTRY = {"country": {"iso_code": "NL", "names": {"en": "Netherlands"}}}
WHOLE = "AS64500 Example Hosting, NL"


def database(path, record, networks=("203.0.113.0/24", "2001:db8::/32"), version=6):
    writer = MMDBWriter(ip_version=version, ipv4_compatible=version == 6)
    writer.insert_network(IPSet(networks), record)
    writer.to_db_file(str(path))
    return path


def first_in(name):
    return warning_list(name)[0].partition("/")[0]


@pytest.mark.parametrize(
    ("records", "phrase"),
    [
        ([SYSTEM], "AS64500 Example Hosting"),
        ([COUNTRY], "a network in NL"),
        ([{"city": {"names": {"en": "Delft"}}, **COUNTRY}, SYSTEM], WHOLE),
        ([{"traits": SYSTEM, "registered_country": {"iso_code": "NL"}}], WHOLE),
        (
            [{"asn": "AS64500", "as_name": "Example Hosting", "country": "Holland", "country_code": "NL"}],
            WHOLE,
        ),
        ([{"asn": "AS64500", "name": "Example Hosting", "country": "NL"}], WHOLE),
        ([{"isp": "Evil\x1b[2J\n"}], "Evil\ufffd[2J\ufffd"),
        ([{"colour": "red", "country": ["NL"]}], None),
    ],
)
def test_each_makers_layout_is_read(records, phrase, tmp_path):
    owners = NetworkOwners([database(tmp_path / f"{n}.mmdb", one) for n, one in enumerate(records)])
    assert [owners.of(text) for text in (ADDRESS, f"::ffff:{ADDRESS}", "2001:db8::1")] == [phrase] * 3
    assert [owners.of(text) for text in ("192.0.2.1", "a.example", "", "\x00")] == [None] * 4


def test_a_database_of_ipv4_goes_on_after_an_ipv6_address(tmp_path):
    owners = NetworkOwners([database(tmp_path / "4.mmdb", SYSTEM | COUNTRY, ["203.0.113.0/24"], 4)])
    assert [owners.of("2001:db8::1"), owners.of(ADDRESS)] == [None, WHOLE]


def test_without_a_database_the_warning_lists_name_providers_and_vendors(tmp_path):
    rented = first_in("amazon-aws")
    assert NetworkOwners().of(rented) == "Amazon Web Services, where anybody can rent an address"
    assert NetworkOwners().of(first_in("apple")) == "Apple"
    assert all(provider_of(first_in(name)) for name in RENTED_RANGES)
    owners = NetworkOwners([database(tmp_path / "country.mmdb", COUNTRY, [rented])])
    assert owners.of(rented) == "Amazon Web Services in NL, where anybody can rent an address"


@pytest.mark.parametrize(
    ("phrase", "parts"),
    [
        (WHOLE, (64500, "Example Hosting, NL")),
        ("AS64500, NL", (64500, None)),
        ("a network in NL", (None, None)),
        ("Fastly, where anybody can rent an address", (None, "Fastly")),
    ],
)
def test_a_phrase_divides_into_the_fields_of_an_alert(phrase, parts):
    assert number_and_owner(phrase) == parts


def test_a_bad_file_is_refused_by_name(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(database(tmp_path / "good", SYSTEM).read_bytes()))
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    for name in ("packed", "empty", "folder", "missing"):
        with pytest.raises(FedidsError, match=str(tmp_path / name)):
            NetworkOwners([tmp_path / name])


def test_a_file_may_be_overwritten_under_a_running_detector(tmp_path, caplog):
    owners = NetworkOwners([path := database(tmp_path / "asn.mmdb", SYSTEM)])
    path.write_bytes(b"")
    assert (owners.of(ADDRESS), "not a database" in caplog.text) == (None, True)
    database(path, SYSTEM | COUNTRY)
    assert owners.of(ADDRESS) == WHOLE
