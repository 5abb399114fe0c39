from pathlib import Path

import pytest

from fedids import FedidsError
from fedids.listening.ports import Exporters, is_url, ports_in


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("netflow://:9995", "netflow://127.0.0.1:9995"),
        ("netflow://9995", "netflow://127.0.0.1:9995"),
        ("netflow://", "netflow://127.0.0.1:2055"),
        ("sFlow://0.0.0.0/", "sflow://0.0.0.0:6343"),
        ("ipfix://[::1]", "ipfix://[::1]:4739"),
        (Path("sflow://localhost:1"), "sflow://localhost:1"),
    ],
)
def test_a_port_may_leave_out_its_host_or_number(written, meant):
    assert [str(port) for port in ports_in([written, "conn.log", meant])] == [meant]


@pytest.mark.parametrize("written", ["netflow://:0", "netflow://:70000", "sflow://::1:2", "sflow://a:1/b"])
def test_a_port_that_makes_no_sense_is_refused(written):
    with pytest.raises(FedidsError, match="not a valid port"):
        ports_in([written])


def test_a_file_may_be_named_like_a_scheme():
    assert not any(map(is_url, ["netflow", "netflow.json", "sflow:2026.log", "./sflow://a"]))


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1"])
def test_beyond_loopback_the_exporters_must_be_listed(host):
    (port,) = ports_in([f"netflow://{host}"])
    with pytest.raises(FedidsError, match="--exporter"):
        port.resolve(Exporters())
    assert port.resolve(Exporters(["192.0.2.9"]))[1] == host.strip("[]")


def test_the_narrowest_entry_gives_the_rate():
    exporters = Exporters(["10.0.0.0/8=100", "10.1.1.1=2000", "10.1.0.0/16", "2001:db8::/32=5"])
    addresses = ["10.2.0.1", "10.1.1.1", "10.1.1.2", "2001:db8::7", "11.0.0.1"]
    assert list(map(exporters.rate_of, addresses)) == [100, 2000, 1, 5, None]


@pytest.mark.parametrize("written", ["", "router", "10.0.0.1=", "10.0.0.1=0", "10.0.0.1=1:1000"])
def test_an_exporter_that_makes_no_sense_is_refused(written):
    with pytest.raises(FedidsError, match="is not an exporter"):
        Exporters([written])
