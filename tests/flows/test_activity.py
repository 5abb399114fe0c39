"""Names, open connections and sensors, which are read only for detection."""

import json
from datetime import UTC, datetime

import pytest

from fedids.core.errors import FedidsError
from fedids.flows import ACTIVITY_COLUMNS, NAMES, ReadOptions, open_parser, read_flows
from fedids.flows.parser import join
from tests.flows.samples import (
    CIC,
    CLIENT,
    ECS,
    EPOCH,
    FORTIGATE,
    SAMPLES,
    SERVER,
    ZEEK_FIELDS,
    eve_flow,
    goflow2,
    json_lines,
    nfdump_record,
    nfdump_reply,
    pan_os,
    read,
    table,
    zeek,
)

ACTIVITY = ReadOptions(activity=True)
START = datetime(2024, 4, 19, 10, tzinfo=UTC)
ENDS = {"ts": EPOCH, "uid": "C1", "id.orig_h": CLIENT, "id.orig_p": 40000, "id.resp_h": SERVER}
DNS = ENDS | {"id.resp_p": 53, "proto": "udp", "trans_id": 7, "query": "Www.Example.org.", "qtype_name": "A"}
DNS |= {"rcode_name": "NOERROR", "answers": ["cdn.example.org", "203.0.113.5", "2001:db8::5"]}
SSL = ENDS | {"id.resp_p": 443, "server_name": "Example.org", "established": "T"}
SHOWN = dict.fromkeys(NAMES) | {"start": START, "src_ip": CLIENT, "client_port": 40000, "dst_ip": SERVER}
SHOWN |= {"dst_port": 443, "kind": "tls", "name": "example.org", "answers": []}
ASKED = SHOWN | {"dst_port": 53, "kind": "dns", "name": "www.example.org", "query_type": "A"}
ASKED |= {"response": "NOERROR", "answers": ["203.0.113.5", "2001:db8::5"]}


def tsv(path, record):
    record = {name: ",".join(value) if name == "answers" else value for name, value in record.items()}
    return f"#separator \\x09\n#path\t{path}\n#fields\t" + table(record, separator="\t")


def eve(kind, fields, back=False):
    ends = [(CLIENT, 40000), (SERVER, 53 if kind == "dns" else 443)][:: -1 if back else 1]
    event = {"timestamp": "2024-04-19T10:00:00.000000+0000", "flow_id": 5, "event_type": kind, kind: fields}
    return event | dict(zip(("src_ip", "src_port", "dest_ip", "dest_port"), ends[0] + ends[1], strict=True))


@pytest.mark.parametrize("write", [tsv, lambda path, record: json_lines(record)])
def test_a_zeek_folder_gives_flows_names_and_open_connections(tmp_path, write):
    logs = {"conn": ZEEK_FIELDS, "conn_long": ZEEK_FIELDS | {"uid": "long"}, "dns": DNS, "ssl": SSL}
    for path, record in (logs | {"open_ssl": SSL}).items():
        (tmp_path / f"{path}.log").write_text(write(path, record))
    flows, plain = read_flows(tmp_path, ACTIVITY), read_flows(tmp_path)
    assert (flows.names.schema, flows.names.to_dicts()) == (NAMES, [ASKED, SHOWN])
    assert flows.ongoing.select("uid", "src_bytes").rows() == [("long", 900)]
    assert flows.table.drop("syn", "sent_bytes").equals(plain.table)
    assert flows.counts.rows == 1
    assert plain.names.is_empty()
    assert plain.ongoing.is_empty()
    assert read_flows(tmp_path / "dns.log", ACTIVITY).table.is_empty()
    with pytest.raises(FedidsError, match="not a connection log"):
        read_flows(tmp_path / "dns.log")


def test_one_stream_of_all_zeek_logs(tmp_path):
    logs = {"dns": DNS, "conn": ZEEK_FIELDS, "conn_long": ZEEK_FIELDS, "ssl": SSL, "quic": SSL}
    flows = read(
        tmp_path, json_lines(*({"_path": p, "_system_name": "s1"} | r for p, r in logs.items())), ACTIVITY
    )
    assert (flows.table["sensor"].to_list(), flows.ongoing.height) == (["s1"], 1)
    assert flows.names.to_dicts() == [
        row | {"sensor": "s1"} for row in (ASKED, SHOWN, SHOWN | {"quic": True})
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_an_eve_query_and_its_answer_are_one_row_in_any_batching(version):
    def dns(kind, name, **more):
        query = {"rrname": name, "rrtype": "A"}
        fields = {"type": kind, "id": 7, **more} | ({"queries": [query]} if version == 3 else query)
        return eve("dns", fields, back=kind == "response")

    query, answer = ("request", "response") if version == 3 else ("query", "answer")
    answers = [{"rrname": "a.example.org", "ttl": 5, "rdata": rdata} for rdata in DNS["answers"]]
    lines = json_lines(
        dns(query, "www.example.org", rcode="NOERROR"),
        dns(query, "lost.example.org", rcode="NOERROR"),
        dns(answer, "www.example.org", rcode="NOERROR", answers=answers),
        eve("tls", {"sni": "example.org"}),
        eve_flow(),
    ).encode()
    for chunks in ([lines], lines.splitlines(keepends=True)):
        parser = open_parser(chunks[0], ACTIVITY)
        flows = join([*map(parser.parse, chunks), parser.flush()])
        lost = ASKED | {"name": "lost.example.org", "response": None, "answers": []}
        assert flows.names.to_dicts() == [ASKED, SHOWN, lost]
        assert (flows.counts.rows, flows.counts.rejected) == (1, 0)


def test_a_real_eve_log_has_a_row_for_each_request(shared):
    path = shared / "formats/suricata/eve-2026-lab.json"
    events = [
        event for event in map(json.loads, path.read_text().splitlines()) if event["event_type"] == "dns"
    ]
    asked = [
        (e["src_ip"], e["dns"]["queries"][0]["rrname"].lower())
        for e in events
        if e["dns"]["type"] == "request"
    ]
    assert sorted(read_flows(path, ACTIVITY).names.select("src_ip", "name").rows()) == sorted(asked)


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        zeek({"_system_name": "192.0.2.1"}),
        json_lines(eve_flow() | {"host": "192.0.2.1"}),
        json_lines(ECS | {"observer": {"name": "192.0.2.1"}}),
        "devname=192.0.2.1 " + FORTIGATE,
        pan_os(more=",0,0,0,0,,192.0.2.1"),
        json_lines(goflow2(sampler_address="192.0.2.1")),
    ],
)
def test_the_sensor_is_named_only_on_request(tmp_path, content):
    assert read(tmp_path, content, ACTIVITY).table["sensor"].to_list() == ["192.0.2.1"]
    assert "sensor" not in read(tmp_path, content).table


def activity(tmp_path, text):
    (tmp_path / "input").write_text(text)
    return read_flows(tmp_path / "input", ACTIVITY)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_detection_changes_no_value_that_a_model_reads(name, tmp_path):
    plain, flows = read(tmp_path, SAMPLES[name][1]), activity(tmp_path, SAMPLES[name][1])
    assert flows.table.drop(ACTIVITY_COLUMNS, strict=False).equals(plain.table)
    assert flows.counts == plain.counts


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        ({}, 900),
        ({"orig_bytes": 28_000_000, "orig_ip_bytes": 410_000, "orig_pkts": 1000}, 28_040_000),
        ({"orig_bytes": 28_000_000, "resp_pkts": 9000, "missed_bytes": 27_000_000}, 28_000_240),
        ({"orig_bytes": 5000, "orig_ip_bytes": 0}, 5240),
        ({"orig_bytes": 2_000_000_000, "missed_bytes": 2_000_000_000, "history": "ShADdGR"}, 900),
        ({"orig_bytes": 9000, "history": "ShFgfG"}, 900),
        ({"orig_bytes": "-"}, 900),
    ],
    ids=["sound", "offloaded", "dropped", "no length", "stray reset", "no data seen", "unset"],
)
def test_the_payload_counts_where_ip_bytes_were_missed_and_not_where_it_cannot_be(change, sent, tmp_path):
    assert activity(tmp_path, zeek(change, {})).table["sent_bytes"].to_list() == [sent, 900]
    still_open = activity(tmp_path, zeek(change).replace("\tconn\n", "\tconn_long\n")).ongoing
    assert still_open.select("syn", "sent_bytes").rows() == [(True, sent)]


def without_history(**change):
    return json_lines({name: value for name, value in (ZEEK_FIELDS | change).items() if name != "history"})


def eve_flags(sent, received):
    return json_lines(eve_flow() | {"tcp": {"tcp_flags_ts": sent, "tcp_flags_tc": received}})


def argus(arrow, state):
    return SAMPLES["argus"][1].replace("->", arrow).replace("FSPA_FSPA", state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "syn"),
    [
        (zeek({}), True),
        (zeek({"history": "^hADadFf"}), False),
        (zeek({"history": "-", "conn_state": "OTH"}), False),
        (without_history(), True),
        (without_history(conn_state="OTH"), False),
        (without_history(conn_state="S0", proto="udp"), False),
        (eve_flags("1b", "1b"), True),
        (eve_flags("02", "00"), True),
        (eve_flags("12", "04"), False),
        (eve_flags("18", "18"), False),
        (argus("->", "S_"), True),
        (argus("->", "SA_R"), False),
        (argus("->", "CON"), True),
        (argus("<?>", "CON"), False),
        (table(nfdump_reply(ts="2024-04-19 10:00:01"), nfdump_record()), True),
        (table(nfdump_record(flg="......S.")), True),
        (table(nfdump_reply()), False),
        (SAMPLES["netflow-v2"][1], True),
        (json_lines(ECS | {"zeek.connection.state": "SF", "zeek.connection.history": "ShAFf"}), True),
        (json_lines(ECS | {"zeek.connection.state": "SF", "zeek.connection.history": "AFf"}), False),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_a_syn_shows_that_the_source_opened_the_connection(text, syn, tmp_path):
    assert activity(tmp_path, text).table["syn"].to_list() == [syn]


def test_frames_that_cicflowmeter_took_for_ip_are_no_flows_for_detection(tmp_path):
    record = CIC.splitlines(keepends=True)[1]
    text = CIC + "".join(
        record.replace(CLIENT, source).replace(",80,6,", f",0,{protocol},")
        for source, protocol in (("8.6.0.1", 0), ("0.1.2.3", 0), ("8.6.0.1", 17), ("0.0.0.0", 0), (SERVER, 0))
    )
    flows = activity(tmp_path, text)
    assert (flows.table["src_ip"].to_list(), flows.counts.rejected) == (
        [CLIENT, "8.6.0.1", "0.0.0.0", SERVER],
        0,
    )
    assert read(tmp_path, text).counts.rows == 6
