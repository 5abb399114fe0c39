"""Made-up records of names, and the rows that they give."""

from datetime import UTC, datetime

from fedids.flows import NAMES, ReadOptions, open_parser
from fedids.flows.parser import join
from tests.flows.samples import CLIENT, EPOCH, SERVER, json_lines, line

ACTIVITY = ReadOptions(activity=True)
START = datetime(2024, 4, 19, 10, tzinfo=UTC)
MAC = "02:00:5e:10:00:0a"
ENDS = {
    "ts": EPOCH,
    "uid": "C1",
    "id.orig_h": CLIENT,
    "id.orig_p": 50000,
    "id.resp_h": SERVER,
    "id.resp_p": 80,
}
DNS = ENDS | {"id.resp_p": 53, "proto": "udp", "trans_id": 7, "query": "example.org", "qtype_name": "A"}
DNS |= {"rcode_name": "NOERROR", "answers": [SERVER]}
SSL = ENDS | {"version": "TLSv12", "server_name": "example.org", "established": True, "ssl_history": "CsxIi"}
QUIC = ENDS | {"version": "1", "client_initial_dcid": "95", "server_name": "example.org", "history": "ISis"}
HTTP = ENDS | {"trans_depth": 1, "method": "GET", "host": "example.org", "uri": "/", "request_body_len": 0}
HTTP |= {"response_body_len": 90, "status_code": 200, "orig_mime_types": None, "resp_mime_types": None}
DHCP = {"ts": EPOCH, "uids": ["C1"], "server_addr": SERVER, "mac": MAC.upper(), "host_name": "Desk-7"}
DHCP |= {"assigned_addr": CLIENT, "msg_types": ["REQUEST", "ACK"], "duration": 0.1}
ZEEK_LOGS = {"dns": DNS, "ssl": SSL, "quic": QUIC, "http": HTTP, "dhcp": DHCP}
FLOW = (START, CLIENT, 50000, SERVER, 80)
FLOW_COLUMNS = ("start", "src_ip", "client_port", "dst_ip", "dst_port")


def as_tsv(log, *records):
    def cell(value):
        if isinstance(value, bool):
            return "FT"[value]
        return ",".join(value) if isinstance(value, list) else "-" if value is None else value

    rows = (line(map(cell, record.values()), "\t") for record in records)
    return f"#separator \\x09\n#path\t{log}\n#fields\t" + line(records[0], "\t") + "".join(rows)


def as_json(log, *records):
    return json_lines(*({key: value for key, value in one.items() if value is not None} for one in records))


def as_stream(log, *records):
    return as_json(log, *({"_path": log} | record for record in records))


def eve(kind, fields, back=False, **more):
    ends = [(CLIENT, 50000), (SERVER, 80)][:: -1 if back else 1]
    event = {"timestamp": "2024-04-19T10:00:00.000000+0000", "flow_id": 5, "event_type": kind, kind: fields}
    return (
        event
        | dict(zip(("src_ip", "src_port", "dest_ip", "dest_port"), ends[0] + ends[1], strict=True))
        | more
    )


def parsed(*chunks, options=ACTIVITY):
    parser = open_parser(chunks[0].encode(), options)
    flows = join([*(parser.parse(chunk.encode()) for chunk in chunks), parser.flush()])
    assert flows.names.schema == NAMES
    return flows


def rows(text, *columns):
    return parsed(text).names.select(columns).rows()
