import pytest

from tests.flows.names.support import (
    FLOW,
    FLOW_COLUMNS,
    MAC,
    parsed,
    rows,
)
from tests.flows.samples import CLIENT, ECS, SAMPLES, SERVER, json_lines

EVIDENCE = ("kind", "name", "fingerprint", "self_signed", "proxied", "posted", "program")


def event(dataset, fields):
    ends = {"source": {"ip": CLIENT, "port": 50000}, "destination": {"ip": SERVER, "port": 80}}
    return {"@timestamp": ECS["@timestamp"], "event": {"dataset": dataset}} | ends | fields


def tls(name="example.org", fingerprint=None, self_signed=None):
    return [("tls", name, fingerprint, self_signed, None, None, None)]


def http(name="example.org", proxied=False, posted=False, program=False):
    return [("http", name, None, None, proxied, posted, program)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "fields", "expected"),
    [
        (
            "suricata.eve",
            {"tls": {"client": {"server_name": "Example.org", "ja3": "a3"}}},
            tls(fingerprint="a3"),
        ),
        (
            "zeek.ssl",
            {"zeek.ssl.server.name": "example.org", "zeek.ssl.validation.status": "self signed certificate"},
            tls(self_signed=True),
        ),
        ("zeek.ssl", {"tls": {"established": True}}, []),
        (
            "zeek.http",
            {"url": {"domain": "example.org", "path": "/a.exe"}, "http.request.method": "post"},
            http(posted=True, program=True),
        ),
        (
            "zeek.http",
            {"url.original": "http://example.org/", "http.request.method": "GET"},
            http(proxied=True),
        ),
        ("acme.firewall", {"url.original": "http://example.org/", "http.request.method": "GET"}, http()),
        ("suricata.eve", {"destination.domain": "example.org", "http.request.method": "GET"}, http()),
        ("acme.firewall", {"destination.domain": "reverse.example", "http.request.method": "GET"}, []),
        ("netflow.log", {"destination.domain": "reverse.example"}, []),
        ("suricata.eve", {"suricata.eve.event_type": "fileinfo", "url.domain": "example.org"}, []),
    ],
)
def test_an_ecs_event_gives_the_name_that_the_client_used(dataset, fields, expected):
    line = json_lines(event(dataset, fields))
    for chunks in ([line], [json_lines(ECS), line]):
        names = parsed(*chunks).names
        assert names.select(EVIDENCE).rows() == expected
        assert names.select(FLOW_COLUMNS).rows() == [FLOW] * len(expected)


def test_only_a_sensor_of_packets_shows_that_a_handshake_had_no_name():
    named = event("zeek.ssl", {"tls": {"client": {"server_name": "example.org"}}})
    others = [event(dataset, {"tls": {"established": True}}) for dataset in ("zeek.ssl", "acme.server")]
    assert rows(json_lines(named, *others), "name") == [("example.org",), (None,)]


@pytest.mark.parametrize(("port", "kind"), [(80, "http"), (443, "tls")])
def test_a_flow_gives_its_own_name_and_mac_address(port, kind):
    flow = ECS | {"url": {"domain": "example.org"}, "destination": ECS["destination"] | {"port": port}}
    flows = parsed(json_lines(flow | {"source": ECS["source"] | {"mac": "02-00-5E-10-00-0A"}}))
    assert flows.names.select("kind", *FLOW_COLUMNS).rows() == [(kind, *FLOW[:-1], port)]
    assert flows.table["src_mac"].to_list() == [MAC]
    assert "src_mac" not in parsed(json_lines(ECS)).table


def test_a_query_and_its_answer_are_one_row():
    client, server = {"ip": CLIENT, "port": 50000}, {"ip": SERVER, "port": 53}
    asked = {"id": 7, "question": {"name": "Example.org", "type": "A"}}
    answer = asked | {
        "type": "answer",
        "response_code": "NOERROR",
        "resolved_ip": ["203.0.113.5", "203.0.113.6"],
    }
    text = json_lines(
        event("suricata.eve", {"source": client, "destination": server, "dns": asked | {"type": "query"}}),
        event("suricata.eve", {"source": server, "destination": client, "dns": answer}),
        {"@timestamp": ECS["@timestamp"], "dns": answer},
    )
    assert rows(text, "src_ip", "dst_port", "name", "query_type", "response", "answers") == [
        (CLIENT, 53, "example.org", "A", "NOERROR", answer["resolved_ip"])
    ]


def test_security_onion_has_its_own_fields():
    dns = {
        "query": {"name": "example.org", "type": 1, "type_name": "A"},
        "answers": {"name": ["a.example", SERVER]},
    }
    ssl = {"server_name": "example.org", "certificate": {"subject": "CN=a", "issuer": "CN=a"}}
    web = {"virtual_host": "example.org", "method": "GET", "uri": "/", "status_code": 200}
    lease = {"assigned_ip": CLIENT, "message_types": ["REQUEST", "ACK"]}
    events = json_lines(
        event("zeek.dns", {"dns": dns | {"response": {"code": 0, "code_name": "NOERROR"}}}),
        event("zeek.ssl", {"ssl": ssl, "hash": {"ja3": "a3"}}),
        event("zeek.http", {"http": web, "file": {"resp_mime_types": ["application/x-dosexec"]}}),
        event("zeek.dhcp", {"dhcp": lease, "host": {"mac": MAC, "hostname": "Desk"}}),
    )
    flow = SAMPLES["security-onion"][1]
    for chunks in ([flow, events], [flow + events]):
        flows = parsed(*chunks)
        assert (flows.format, flows.counts.rows) == ("security-onion", 1)
        assert flows.names.select("response", "answers").row(0) == ("NOERROR", [SERVER])
        assert flows.names.select(EVIDENCE).rows()[1:3] == tls("example.org", "a3", True) + http(program=True)
        assert flows.names.select("src_ip", "mac", "name").row(3) == (CLIENT, MAC, "desk")
