import pytest

from tests.flows.names.support import (
    FLOW,
    FLOW_COLUMNS,
    MAC,
    eve,
    parsed,
    rows,
)
from tests.flows.samples import CLIENT, SERVER, eve_flow, json_lines

GET = {"hostname": "example.org", "url": "/a", "http_method": "GET", "status": 200, "length": 90}
PROGRAM = {"magic": "PE32+ executable (GUI) x86-64, for MS Windows"}


def test_kinds_of_event_that_the_first_lines_lack_are_read_with_the_flows_ends_and_sensor():
    events = [eve("http", GET), eve("quic", {"sni": "example.org"}), eve("tls", {"sni": "example.org"})]
    flows = parsed(*(json_lines(event | {"host": "tap"}) for event in (eve_flow(), *events)))
    assert flows.names.select(*FLOW_COLUMNS, "name", "sensor").rows() == [(*FLOW, "example.org", "tap")] * 3
    assert flows.names.select("kind", "quic").rows() == [("http", None), ("tls", True), ("tls", None)]


@pytest.mark.parametrize(
    ("kind", "fields", "shown"),
    [
        ("tls", {"version": "TLS 1.2"}, True),
        ("tls", {"version": "UNDETERMINED", "ja3": {"hash": "a3"}}, True),
        ("tls", {"version": "UNDETERMINED", "ja3": {}}, False),
        ("tls", {"version": "TLS 1.2", "ja3s": {"hash": "b3"}}, False),
        ("tls", {"subject": "CN=a", "issuerdn": "CN=b"}, False),
        ("quic", {"version": "1", "ja4": "q13"}, True),
        ("quic", {"version": "1", "ja3s": {"hash": "b3"}}, False),
        ("http", {"url": "/"}, True),
        ("http", {"url": "/", "hostname": "2001:db8::1"}, True),
        ("http", {"url": "/libhtp::request_uri_not_seen", "status": 200}, False),
        ("http", {"url": "/", "version": "2"}, False),
        ("alert", {"signature": "a"}, False),
    ],
)
def test_a_row_has_no_name_only_where_the_event_shows_that_the_client_sent_none(kind, fields, shown):
    assert rows(json_lines(eve(kind, fields)), "name") == [(None,)] * shown


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ja3": {"hash": "a3"}, "subject": "CN=a", "issuerdn": "CN=a"}, ("a3", True, None)),
        ({"ja3": {"hash": "a3"}, "ja4": "t13", "subject": "CN=a", "issuerdn": "CN=b"}, ("t13", False, None)),
        ({"ja4": {"hash": "t13"}, "subjectaltname": ["*.Example.org"]}, ("t13", None, False)),
        ({"subjectaltname": ["other.example", "www.example.org"]}, (None, None, False)),
        ({"subjectaltname": ["example.org", "*.org", "awww.example.org"]}, (None, None, True)),
    ],
)
def test_a_handshake_shows_its_client_and_its_certificate(fields, expected):
    event = json_lines(eve("tls", {"sni": "WWW.example.org"} | fields))
    for chunks in ([event], [json_lines(eve_flow()), event]):
        names = parsed(*chunks).names
        assert names.select("fingerprint", "self_signed", "wrong_certificate").rows() == [expected]


@pytest.mark.parametrize(
    ("file", "method", "back", "shown"),
    [
        (PROGRAM, "GET", True, True),
        (PROGRAM, "GET", False, True),
        (PROGRAM, "POST", True, True),
        (PROGRAM, "POST", False, False),
        ({"magic": "ELF 64-bit LSB executable"}, "GET", True, True),
        ({"magic": "PNG image data"}, "GET", True, False),
        ({}, "GET", True, False),
    ],
)
def test_a_downloaded_program_belongs_to_the_clients_request(file, method, back, shown):
    text = json_lines(eve("fileinfo", file, back, http=GET | {"http_method": method}))
    assert rows(text, *FLOW_COLUMNS, "name", "program") == [(*FLOW, "example.org", True)] * shown


def test_a_lease_has_the_host_name_of_its_request():
    def dhcp(kind, address, **more):
        return json_lines(eve("dhcp", {"dhcp_type": kind, "client_mac": MAC, "assigned_ip": address} | more))

    lines = [dhcp("offer", SERVER), dhcp("request", "0.0.0.0", hostname="Desk"), dhcp("ack", "0.0.0.0")]
    lines += [dhcp("ack", CLIENT), dhcp("ack", SERVER, client_mac="02:00:5e:10:00:0b")]
    for chunks in (lines, ["".join(lines)]):
        assert parsed(*chunks).names.select("src_ip", "name").rows() == [(CLIENT, "desk"), (SERVER, None)]


@pytest.mark.parametrize("grouped", [True, False])
def test_answers_are_only_the_data_of_address_records(grouped):
    long = "2001:0db8:0000:0000:0000:0000:0000:0005"
    data = {"CNAME": "203.0.113.1", "A": SERVER, "TXT": "203.0.113.2", "AAAA": long}
    answers = [
        {"rrname": "203.0.113.3", "rrtype": kind, "ttl": 5, "rdata": one} for kind, one in data.items()
    ]
    fields = {"type": "answer", "id": 1, "rrname": "example.org", "rrtype": "ANY"}
    fields |= {"grouped": {kind: [one] for kind, one in data.items()}} if grouped else {"answers": answers}
    assert rows(json_lines(eve("dns", fields)), "answers") == [([SERVER, "2001:db8::5"],)]


def test_a_flow_has_its_first_source_mac_address():
    flows = [eve_flow() | {"ether": {"src_macs": macs}} for macs in ([MAC], [MAC, "02:00:5e:10:00:0b"])]
    assert parsed(json_lines(*flows)).table["src_mac"].to_list() == [MAC, MAC]
    assert "src_mac" not in parsed(json_lines(eve_flow())).table
