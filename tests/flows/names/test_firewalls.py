import pytest

from fedids.flows import ReadOptions
from tests.flows.names.support import (
    FLOW,
    FLOW_COLUMNS,
    MAC,
    START,
    parsed,
    rows,
)
from tests.flows.samples import CLIENT, EPOCH, FORTIGATE, SERVER, json_lines, line, pan_os, table


def utm(subtype, fields, port=80):
    return (
        f'eventtime={EPOCH} devname="fw" logid="0317013312" type="utm" subtype="{subtype}" srcip={CLIENT} '
        f"srcport=50000 dstip={SERVER} dstport={port} proto=6 {fields}\n"
    )


@pytest.mark.parametrize(("service", "kind"), [("HTTP", "http"), ("HTTPS", "tls")])
def test_a_fortigate_session_gives_its_name_with_its_own_start(service, kind):
    fields = f'service="{service}" hostname="Example.org" srcmac="{MAC}" '
    flows = parsed('dstname="reverse.example" ' + FORTIGATE, fields + FORTIGATE)
    assert flows.names.select(*FLOW_COLUMNS, "kind", "name").rows() == [(*FLOW, kind, "example.org")]
    assert flows.table["src_mac"].to_list() == [None, MAC]


def test_a_fortigate_without_eventtime_dates_names_by_its_local_time():
    text = 'hostname="example.org" ' + FORTIGATE.replace("eventtime", "other").replace("=1.5", "=1")
    assert rows(text, "start") == [(START,)]


@pytest.mark.parametrize(
    ("subtype", "fields", "expected"),
    [
        ("webfilter", 'url="http://example.org/a.exe" action="passthrough"', [(False, None, True)]),
        ("webfilter", 'url="/a.exe" action="blocked"', [(False, None, False)]),
        ("app-ctrl", 'url="/" httpmethod="POST"', [(False, True, False)]),
        ("ips", 'url="/"', []),
    ],
)
def test_fortigate_filters_log_requests(subtype, fields, expected):
    flows = parsed(FORTIGATE, utm(subtype, f'hostname="example.org" {fields}'))
    assert flows.names.select("proxied", "posted", "program").rows() == expected
    assert flows.names.select(*FLOW_COLUMNS, "sensor").rows() == [(*FLOW, "fw")] * len(expected)
    assert flows.counts.rows == 1


def test_a_fortigate_query_and_its_answer_are_one_row():
    def dns(kind, name, more=""):
        return utm("dns", f'eventtype="dns-{kind}" xid=7 qname="{name}" qtype="A" {more}', 53)

    text = dns("query", "example.org") + dns("response", "example.org", 'ipaddr="203.0.113.5, 203.0.113.6"')
    assert rows(text + dns("response", "no.example", "rcode=3"), "name", "response", "answers") == [
        ("example.org", "NOERROR", ["203.0.113.5", "203.0.113.6"]),
        ("no.example", "NXDOMAIN", []),
    ]


def url_log(url, application="web-browsing", method="", subtype="url"):
    when = "2024/04/19 10:00:00"
    cells = {
        0: 1,
        1: when,
        2: "0070",
        3: "THREAT",
        4: subtype,
        6: when,
        7: CLIENT,
        8: SERVER,
        14: application,
    }
    cells |= {24: 50000, 25: 80, 29: "tcp", 30: "alert", 31: f'"{url}"', 32: "(9999)", 59: "fw", 63: method}
    return line(cells.get(place, "") for place in range(70))


def test_pan_os_logs_urls_among_its_sessions():
    flows = parsed(
        pan_os(more=",0,0,0,0,,fw")
        + url_log("Example.org:8080/a,b.exe?c", method="get")
        + url_log("example.org/", "ssl")
        + url_log("example.org:443/", "http-proxy", "connect")
        + url_log(f"{SERVER}/gate", method="post")
        + url_log("setup.exe", subtype="file")
    )
    assert (flows.table["sensor"].to_list(), flows.counts.rejected) == (["fw"], 0)
    assert flows.names.select(*FLOW_COLUMNS, "sensor").rows() == [(*FLOW, "fw")] * 4
    assert flows.names.select("kind", "name", "proxied", "posted", "program").rows() == [
        ("http", "example.org", False, False, True),
        ("tls", "example.org", None, None, None),
        ("http", "example.org", True, False, False),
        ("http", None, False, True, False),
    ]


def test_pan_os_exports_its_url_log_under_a_header():
    record = {"Receive Time": "2024/04/19 10:00:00", "Type": "THREAT", "Threat/Content Type": "url"}
    record |= {"Source address": CLIENT, "Destination address": SERVER, "Source Port": 50000}
    record |= {"Destination Port": 80, "URL/Filename": "example.org/", "Device Name": "fw"}
    assert rows(table(record), *FLOW_COLUMNS, "name", "sensor") == [(*FLOW, "example.org", "fw")]


def test_a_mapping_names_the_server_and_the_mac_address_of_one_way_records(tmp_path):
    fields = {"start": "t", "src_ip": "a", "src_port": "p", "dst_ip": "b", "dst_port": "q", "protocol": "r"}
    fields |= {"src_packets": "n", "server_name": "sni|web", "src_mac": "m"}
    mapping = "".join(f'{key} = "{value}"\n' for key, value in fields.items()) + 'only = { k = "flow" }'
    (tmp_path / "acme.toml").write_text(mapping)
    sent = {"k": "flow", "t": EPOCH, "a": CLIENT, "p": 50000, "b": SERVER, "q": 80, "r": 6, "n": 3, "m": MAC}
    reply = sent | {
        "a": SERVER,
        "p": 80,
        "b": CLIENT,
        "q": 50000,
        "m": "0200.5e10.00ff",
        "web": "example.org",
    }
    text = json_lines(reply, sent | {"sni": "Example.org"}, sent | {"k": "note", "sni": "other.example"})
    flows = parsed(text, options=ReadOptions(activity=True, mapping=tmp_path / "acme.toml"))
    assert flows.names.select(*FLOW_COLUMNS, "name").rows() == [(*FLOW, "example.org")] * 2
    assert flows.table.select("src_ip", "src_mac").rows() == [(CLIENT, MAC)]
