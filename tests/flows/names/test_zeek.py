import zipfile

import pytest

from fedids.flows import read_flows
from tests.flows.names.support import (
    ACTIVITY,
    DHCP,
    DNS,
    ENDS,
    FLOW,
    FLOW_COLUMNS,
    HTTP,
    MAC,
    SSL,
    START,
    ZEEK_LOGS,
    as_json,
    as_stream,
    as_tsv,
    parsed,
    rows,
)
from tests.flows.samples import CLIENT, SERVER, ZEEK_FIELDS

every_shape = pytest.mark.parametrize("write", [as_tsv, as_json, as_stream])


@pytest.mark.slow
@every_shape
def test_a_folder_and_an_archive_give_the_names_of_every_log(write, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    sip = ENDS | {"trans_depth": 0, "method": "INVITE", "uri": "sip:a@example.org", "call_id": "1"}
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for log, record in (ZEEK_LOGS | {"conn": ZEEK_FIELDS, "sip": sip}).items():
            (logs / f"{log}.log").write_text(write(log, record))
            archive.writestr(f"{log}.log", write(log, record))
    for path in (logs, tmp_path / "logs.zip"):
        flows = read_flows(path, ACTIVITY)
        assert (flows.counts.rows, flows.counts.rejected, read_flows(path).names.height) == (1, 0, 0)
        names = flows.names.sort("kind", "quic")
        assert names["kind"].to_list() == ["dns", "http", "lease", "tls", "tls"]
        assert names["quic"].to_list() == [None] * 4 + [True]
        assert names.select(*FLOW_COLUMNS, "name")[[1, 3, 4]].rows() == [(*FLOW, "example.org")] * 3


@pytest.mark.slow
@pytest.mark.parametrize("first", ["conn", *ZEEK_LOGS])
def test_a_mixed_stream_may_begin_with_any_log_and_keeps_its_order(first):
    logs = {first: None} | ZEEK_LOGS | {"conn": ZEEK_FIELDS}
    lines = [as_stream(log, record) for log, record in logs.items()]
    lines.append(as_stream("sip", HTTP))
    kinds = [{"ssl": "tls", "quic": "tls", "dhcp": "lease"}.get(log, log) for log in logs if log != "conn"]
    for chunks in (lines, ["".join(lines)]):
        flows = parsed(*chunks)
        assert (flows.names["kind"].to_list(), flows.counts.rows, flows.counts.rejected) == (kinds, 1, 0)


@pytest.mark.slow
@every_shape
@pytest.mark.parametrize(
    ("log", "change", "shown"),
    [
        ("ssl", {"server_name": None}, True),
        ("ssl", {"server_name": None, "established": False, "ssl_history": "C"}, True),
        ("ssl", {"server_name": None, "ssl_history": None}, True),
        ("ssl", {"server_name": SERVER}, True),
        ("ssl", {"server_name": None, "ssl_history": "sxi"}, False),
        ("ssl", {"server_name": None, "ssl_history": None, "established": False}, False),
        ("ssl", {"server_name": None, "version": "DTLSv12"}, False),
        ("quic", {"server_name": None}, True),
        ("quic", {"server_name": None, "history": "Iish"}, False),
        ("http", {"host": None}, True),
        ("http", {"host": f"{SERVER}:8080"}, True),
        ("http", {"host": None, "method": None, "uri": None}, False),
        ("dns", {"query": None}, False),
        ("ssl", {"server_name": None, "ts": "never"}, False),
        ("http", {"host": None, "id.orig_h": None}, False),
    ],
)
def test_a_row_has_no_name_only_where_the_log_shows_that_the_client_sent_none(write, log, change, shown):
    text = write(log, ZEEK_LOGS[log] | change, ZEEK_LOGS[log])
    assert parsed(text).names["name"].to_list() == [None] * shown + ["example.org"]


@every_shape
@pytest.mark.parametrize(
    ("log", "field"), [("ssl", "server_name"), ("quic", "server_name"), ("http", "host")]
)
def test_a_log_without_the_column_shows_nothing(write, log, field):
    record = {key: value for key, value in ZEEK_LOGS[log].items() if key != field}
    assert parsed(write(log, record)).names.is_empty()


def test_a_stream_shows_missing_names_once_it_has_shown_a_name():
    nameless = as_stream("ssl", SSL | {"server_name": None})
    flows = parsed(as_stream("conn", ZEEK_FIELDS), nameless, as_stream("ssl", SSL), nameless)
    assert flows.names["name"].to_list() == ["example.org", None]


@pytest.mark.slow
@every_shape
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None)),
        (
            {"ja3": "a3", "ja4": "t13", "validation_status": "ok", "sni_matches_cert": True},
            ("t13", False, False),
        ),
        ({"ja3": "a3", "ja4": None, "sni_matches_cert": False}, ("a3", None, True)),
        ({"validation_status": "self signed certificate"}, (None, True, None)),
        ({"validation_status": "self-signed certificate"}, (None, True, None)),
        ({"validation_status": "self signed certificate in certificate chain"}, (None, False, None)),
        (
            {"subject": "CN=a", "issuer": "CN=a", "validation_status": "certificate has expired"},
            (None, True, None),
        ),
        ({"subject": "CN=a", "issuer": "CN=b"}, (None, False, None)),
    ],
)
def test_a_handshake_shows_its_client_and_its_certificate(write, fields, expected):
    assert rows(write("ssl", SSL | fields), "fingerprint", "self_signed", "wrong_certificate") == [expected]


@every_shape
def test_only_acknowledged_leases_count(write):
    others = [
        {"msg_types": ["DISCOVER", "OFFER"]},
        {"msg_types": ["REQUEST", "NAK"]},
        {"assigned_addr": None},
    ]
    text = write(
        "dhcp", *(DHCP | change for change in (*others, {}, {"host_name": None, "mac": "02-00-5E-10-00-0B"}))
    )
    assert rows(text, "kind", "start", "src_ip", "mac", "name") == [
        ("lease", START, CLIENT, MAC, "desk-7"),
        ("lease", START, CLIENT, "02:00:5e:10:00:0b", None),
    ]


def test_an_old_dhcp_log_holds_only_leases():
    text = as_tsv("dhcp", ENDS | {"mac": MAC, "assigned_ip": "192.0.2.77", "lease_time": 60, "trans_id": 1})
    assert rows(text, "src_ip", "mac") == [("192.0.2.77", MAC)]


@every_shape
@pytest.mark.parametrize(
    ("query_type", "answers", "addresses"),
    [
        ("A", ["cdn.example.org", SERVER, "999.1.1.1", "192.0.2.1.example.org"], [SERVER]),
        ("AAAA", ["2001:0DB8:0:0:0:0:0:5", "2001:db8::6"], ["2001:db8::5", "2001:db8::6"]),
        ("TXT", [f"TXT 20 a,{SERVER},b"], []),
        ("A", None, []),
    ],
)
def test_answers_are_only_addresses(write, query_type, answers, addresses):
    assert rows(write("dns", DNS | {"qtype_name": query_type, "answers": answers}), "answers") == [
        (addresses,)
    ]


@every_shape
def test_a_flow_has_a_mac_address_only_where_the_log_has_one(write):
    macs = [MAC.upper(), None, "00:00:00:00:00:00", "no address"]
    text = write("conn", *(ZEEK_FIELDS | {"orig_l2_addr": mac} for mac in macs))
    assert parsed(text).table["src_mac"].to_list() == [MAC, None, None, None]
    assert "src_mac" not in parsed(text, options=None).table
    assert "src_mac" not in parsed(write("conn", ZEEK_FIELDS)).table


def test_a_name_that_is_half_written_is_left_for_the_next_run(tmp_path):
    record = ENDS | {"established": True, "server_name": "example.org"}
    (tmp_path / "ssl.log").write_text(as_tsv("ssl", record, record)[:-5])
    assert read_flows(tmp_path / "ssl.log", ACTIVITY).names["name"].to_list() == ["example.org"]
