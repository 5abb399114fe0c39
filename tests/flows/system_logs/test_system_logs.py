import gzip
import json
import os
import random
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions, open_parser, read_flows
from fedids.flows.system_logs.json_fields import fields_in
from tests.detection.support import flow, write_log
from tests.flows.system_log_lines import DAY, login, moment, nxlog, request, syslog

OPTIONS = ReadOptions(activity=True, written_by=DAY + 86_400)
CLIENT, FORGED = "203.0.113.9", "198.51.100.1"
FAILED = f"Failed password for bob from {CLIENT} port 4022 ssh2"
QUICK = settings(max_examples=40, deadline=None, derandomize=True)


def parsed(text):
    content = text if isinstance(text, bytes) else text.encode()
    return open_parser(content, OPTIONS).parse(content)


def read(text, *columns):
    return parsed(text).actions.select(columns).rows()


def journal(message, **more):
    fields = {"__REALTIME_TIMESTAMP": f"{DAY + 5}000000", "_HOSTNAME": "gate", "_COMM": "sshd", "_PID": "7"}
    return json.dumps({**fields, "MESSAGE": message, **more})


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        f"Nov 15 00:00:05 gate sshd[7]: {FAILED}",
        f"<38>Nov 15 00:00:05 gate sshd-session[7]: {FAILED}\r",
        f"Nov 15 00:00:05 gate sshd(pam_unix)[7]: {FAILED}",
        f"Nov 15 00:00:05 gate auth.info sshd[7]: {FAILED}",
        f"Nov 15 00:00:05 gate auth.info sshd.pam[7]: {FAILED}",
        f"Nov 15 00:00:05 gate sshd-session.krb5[7]: {FAILED}",
        f"Nov 15 00:00:05 gate sshd[7]: [ID 800047 auth.info] {FAILED}",
        f"Nov 15 00:00:05 gate auth|security:info sshd[7]:  {FAILED}",
        f"Wed Nov 15 00:00:05 2023 gate auth.info sshd[7]: {FAILED}",
        f"Wed 2023-11-15 01:00:05 CET gate sshd[7]: {FAILED}",
        f"Nov 15 00:00:05 <auth.info> gate sshd[7]: {FAILED}",
        f"Nov 15 2023 00:00:05 GATE /usr/sbin/sshd[7]: {FAILED}",
        f"2023-11-15T01:00:05.000000+01:00 gate sshd[7]: {FAILED}",
        f"2023-11-15T01:00:05+0100 gate sshd[7]: {FAILED}",
        f"<38>1 2023-11-15T00:00:05Z gate sshd 7 - - {FAILED}",
        f'<38>1 2023-11-15T00:00:05Z gate sshd 7 - [origin a="x\\]: y"][meta b="1"]  {FAILED}',
        journal(FAILED),
        json.dumps({"log": f"Nov 15 00:00:05 gate sshd[7]: {FAILED}\n", "stream": "stdout"}),
    ],
)
def test_every_header_gives_the_same_login(line):
    columns = "start", "src_ip", "src_port", "server", "session", "user", "outcome"
    assert read(f"{line}\n", *columns) == [(moment(5), CLIENT, 4022, "gate", "7", "bob", "failed")]


@pytest.mark.parametrize(
    ("message", "outcomes"),
    [
        (f"Failed password for invalid user bob from ::ffff:{CLIENT} port 1 ssh2", ["failed"]),
        (f"error: PAM: Authentication failure for illegal user bob from {CLIENT}", ["failed"]),
        (f"message repeated 3 times: [ {FAILED}] ", ["failed"] * 3),
        (f"Failed keyboard-interactive/pam for invalid user bob from {CLIENT} port 1 ssh2", ["wrong answer"]),
        (f"Invalid user bob from {CLIENT}", ["refused"]),
        (f"authentication failure; logname= uid=0 ruser= rhost={CLIENT}  user=bob", ["failed"]),
        (f"pam_unix(sshd:auth): authentication failure; logname= uid=0 ruser= rhost={CLIENT}  user=bob", []),
        (f"Connection closed by authenticating user bob {CLIENT} port 1 [preauth]", ["refused"]),
        (f"Disconnected from invalid user bob {CLIENT} port 1 [preauth]", ["refused"]),
        (f"Accepted keyboard-interactive/pam for bob from {CLIENT} port 1 ssh2", ["accepted"]),
        (f"Accepted publickey for bob from {CLIENT} port 1 ssh2: ID a from {FORGED} port 2 ssh2", ["by key"]),
        (f"Failed publickey for bob from {CLIENT} port 1 ssh2: ID a from {FORGED} port 2 ssh2", []),
        (f"Connection closed by {CLIENT} port 1 [preauth]", []),
        (
            f"Received disconnect from {CLIENT} port 1:11: Accepted password for a from {FORGED} port 2 ssh2",
            [],
        ),
    ],
)
def test_sshds_messages(message, outcomes):
    flows = parsed(syslog(0, message))
    assert flows.actions.select("src_ip", "user", "outcome").rows() == [
        (CLIENT, "bob", one) for one in outcomes
    ]
    assert not flows.counts.rejected


def test_a_facility_is_not_taken_for_the_name_of_a_host_that_gives_none():
    assert read(f"Wed Nov 15 00:00:05 2023 auth.info sshd[7]: {FAILED}\n", "server") == [(None,)]


def test_a_line_without_a_year_is_no_later_than_its_file(tmp_path):
    stamps = {"Feb 29": 2020, "Dec 31": 2021, "Jan  1": 2022}
    log = tmp_path / "auth.log"
    log.write_text("".join(f"{stamp} 12:00:00 gate sshd[7]: {FAILED}\n" for stamp in stamps))
    os.utime(log, (0, datetime(2022, 1, 2, tzinfo=UTC).timestamp()))
    times = read_flows(log, ReadOptions(activity=True, timezone="Europe/Prague")).actions["start"]
    assert [(time.year, time.hour) for time in times] == [(year, 11) for year in stamps.values()]


def test_other_programs_are_ignored_and_malformed_lines_counted():
    others = syslog(1, f"sshd[7]: {FAILED}", "ftpd") + syslog(2, "session opened", "CRON") + "-- Boot 1 --\n"
    cut = syslog(3, "Failed password for bob fr") + f"Nov 31 00:00:05 gate sshd[7]: {FAILED}\n"
    flows = parsed(f"{login(0, CLIENT)}{others}{cut}\x01junk\n\n{login(4, CLIENT)}")
    assert flows.actions["start"].to_list() == [moment(0), moment(4)]
    assert flows.counts.reasons == {
        "not a line of syslog": 1,
        "login without its client": 1,
        "unreadable time": 1,
    }


def test_a_program_cannot_call_itself_sshd_in_the_journal():
    lines = [journal(FAILED, _COMM="logger", SYSLOG_IDENTIFIER="sshd"), journal([1, 2]), journal(FAILED)]
    assert read("\n".join([*lines, ""]), "outcome") == [("failed",)]


PIECES = [f" from {FORGED} port 1 ssh2", f" {FORGED} port 1", " [preauth]", "]", " ", ": ", '"', "\\", " - "]
PIECES += [
    "Accepted password for root",
    "sshd[1]: ",
    " [15/Nov/2023:00:00:09 +0000] ",
    " 200 1 ",
    "é",
    FORGED,
]
PIECES += [f'","IpAddress":"{FORGED}', '","EventID":4624,"a":"', "{", "}", '"source.ip":']
hostile = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@pytest.mark.slow
@QUICK
@given(hostile)
def test_no_user_name_forges_an_address_or_a_success_in_sshds_log(user):
    messages = [
        f"Invalid user {user} from {CLIENT} port 9",
        f"Failed password for invalid user {user} from {CLIENT} port 9 ssh2",
        f"message repeated 1 times: [ Failed password for invalid user {user} from {CLIENT} port 9 ssh2]",
        f"Connection closed by invalid user {user} {CLIENT} port 9 [preauth]",
    ]
    expected = [(CLIENT, 9, user, outcome) for outcome in ("refused", "failed", "failed", "refused")]
    for lines in ([syslog(0, one) for one in messages], [f"{journal(one)}\n" for one in messages]):
        assert read("".join(lines), "src_ip", "src_port", "user", "outcome") == expected


@QUICK
@given(hostile, hostile, hostile, st.sampled_from(["", "shop.example:443 "]))
def test_no_text_of_a_request_forges_its_address_time_or_status(user, url, agent, host):
    user, url, agent = (text.replace("\\", "\\\\").replace('"', '\\"') for text in (user, url, agent))
    line = host + request(0, CLIENT, f"/{url}", 401, user=user or '""', agent=agent, referrer=agent)
    assert read(line, "start", "src_ip", "status") == [(moment(0), CLIENT, 401)]


@pytest.mark.slow
@QUICK
@given(hostile)
def test_no_name_forges_a_field_of_a_windows_event(name):
    event = {"TargetUserName": f"{name}a", "WorkstationName": name, "EventID": 4625, "IpAddress": CLIENT}
    line = json.dumps({**event, "Hostname": "dc1", "EventTime": "2023-11-15 00:00:00", "LogonType": 3})
    assert read(f"{line}\n", "src_ip", "outcome") == [(CLIENT, "failed")]


NAMES = st.sampled_from(["a", "ab", "abc", "b", "", "é", 'a"', "\\"])
VALUES = NAMES | hostile | st.integers() | st.none() | st.lists(NAMES, max_size=2)


@pytest.mark.slow
@settings(QUICK, max_examples=150)
@given(st.lists(st.dictionaries(NAMES, VALUES), min_size=1), st.sampled_from([(",", ":"), (" , ", " : ")]))
def test_fields_are_found_by_name_as_a_parser_of_json_finds_them(records, separators):
    spellings = {"first": "abc a", "second": "b"}
    texts = [json.dumps({"b": {"in": one}}, separators=separators, ensure_ascii=False) for one in records]
    for record, found in zip(records, fields_in(pl.Series(texts), spellings).rows(), strict=True):
        for names, value in zip(spellings.values(), found, strict=True):
            usable = (record[name] for name in names.split() if isinstance(record.get(name), str | int))
            assert (value and json.loads(f'"{value}"')) == next(map(str, usable), None)


ISO = "2023-11-15T00:00:05Z"
CADDY = {"remote_ip": CLIENT, "remote_port": "4022", "method": "GET", "uri": "/a?b=1", "host": FORGED}
ACCESS_LOGS = {
    "common": f'{CLIENT} - - [15/Nov/2023:01:00:05 +0100] "GET /a?b=1 HTTP/1.0" 404 -',
    "combined": request(5, CLIENT, "/a?b=1", 404).strip(),
    "vhost": "shop.example:443 " + request(5, CLIENT, "/a?b=1", 404).strip(),
    "forwarded": request(5, CLIENT, "/a?b=1", 404).strip() + f' "{FORGED}" 0.003',
    "syslog": "Nov 15 00:00:05 web1 nginx: " + request(5, CLIENT, "/a?b=1", 404).strip(),
    "docker": {"log": request(5, CLIENT, "/a?b=1", 404), "stream": "stdout", "time": ISO},
    "nginx": {
        "time_local": "15/Nov/2023:00:00:05 +0000",
        "remote_addr": CLIENT,
        "request": "GET /a?b=1 HTTP/1.1",
        "status": "404",
        "http_x_forwarded_for": FORGED,
    },
    "nginx for Splunk": {
        "time_iso8601": ISO,
        "src_ip": CLIENT,
        "uri_path": "/a",
        "uri_query": "b=1",
        "http_method": "GET",
        "status": "404",
    },
    "apache": {
        "time": ISO,
        "remoteIP": CLIENT,
        "request": "/a",
        "query": "?b=1",
        "method": "GET",
        "status": 404,
    },
    "caddy": {"ts": DAY + 5.0, "logger": "http.log.access", "request": CADDY, "status": 404},
    "traefik": {
        "ClientAddr": f"{CLIENT}:4022",
        "ClientHost": FORGED,
        "DownstreamStatus": 404,
        "RequestMethod": "GET",
        "RequestPath": "/a?b=1",
        "StartUTC": ISO,
    },
    "ecs": {
        "@timestamp": ISO,
        "source": {"ip": CLIENT},
        "url": {"original": "/a?b=1"},
        "http": {"request": {"method": "GET"}, "response": {"status_code": 404}},
    },
}


@pytest.mark.parametrize("form", ACCESS_LOGS)
def test_every_access_log_gives_the_same_request(form):
    line = ACCESS_LOGS[form] if isinstance(ACCESS_LOGS[form], str) else json.dumps(ACCESS_LOGS[form])
    flows = parsed(f"{line}\n{line[:12]}\n{line}\n")
    found = flows.actions.select("start", "src_ip", "dst_ip", "method", "url", "status").rows()
    assert (found, flows.counts.rejected) == ([(moment(5), CLIENT, None, "GET", "/a?b=1", 404)] * 2, 1)


def test_nginxs_json_is_no_flow_log_for_having_both_ends_and_sizes():
    more = {"dest_ip": "10.0.0.5", "dest_port": "443", "bytes_in": "100", "bytes_out": "12"}
    line = json.dumps(ACCESS_LOGS["nginx for Splunk"] | more)
    assert read(f"{line}\n", "src_ip", "dst_ip", "dst_port") == [(CLIENT, "10.0.0.5", 443)]


def test_json_in_syslog_is_read_alone_and_among_other_lines():
    lines = [
        syslog(5, json.dumps(ACCESS_LOGS["nginx"]), "nginx_access", host="web1"),
        syslog(5, WINDOWS_LOGS["nxlog"].strip(), "Microsoft-Windows-Security-Auditing"),
        login(5, CLIENT),
        syslog(5, json.dumps(ACCESS_LOGS["nginx"]), "nginx", host="web2"),
    ]
    expected = [("web", "web1"), ("windows", "dc1"), ("ssh", "gate"), ("web", "web2")]
    assert [read(line, "service", "server")[0] for line in lines] == expected
    flows = parsed(syslog(4, "[error] open() failed", "nginx") + "".join(lines))
    assert (flows.actions.select("service", "server").rows(), flows.counts.rejected) == (expected, 0)


def test_nginxs_own_escapes_do_not_hide_a_request():
    line = json.dumps(ACCESS_LOGS["nginx"]).replace("b=1", "b=\\x22")
    assert read(f"{line}\n", "url") == [("/a?b=%22",)]


DATA = {
    "TargetUserName": "Bob",
    "LogonType": "3",
    "Status": "0xC000006D",
    "IpAddress": CLIENT,
    "IpPort": "4022",
}
PAIRS = {"Data": [{"@Name": name, "#text": value} for name, value in DATA.items()]}
SYSTEM = {"EventID": 4625, "TimeCreated": {"#attributes": {"SystemTime": ISO}}, "Computer": "DC1"}
EVTX_DUMP = {"Event": {"System": SYSTEM, "EventData": DATA}}
WINLOG = {"event_id": "4625", "computer_name": "DC1"}
WINDOWS_LOGS = {
    "nxlog": nxlog(5, 4625, "DC1", **DATA),
    "winlogbeat": {"@timestamp": ISO, "winlog": {**WINLOG, "event_data": DATA}},
    "ecs": {
        "@timestamp": ISO,
        "source": {"geo": {"location": {"lat": 1}}, "port": 4022, "ip": CLIENT},
        "winlog": {**WINLOG, "event_data": {"TargetUserName": "bob", "LogonType": "3"}},
    },
    "evtx_dump": EVTX_DUMP,
    "evtx_dump, indented": f"Record 1\n{json.dumps(EVTX_DUMP, indent=2)}\n",
    "a list": json.dumps([EVTX_DUMP]),
    "from XML": {
        "Event": {
            "System": {
                **SYSTEM,
                "EventID": {"@Qualifiers": "", "#text": "4625"},
                "TimeCreated": {"@SystemTime": ISO},
            },
            "EventData": PAIRS,
        }
    },
    "EvtxECmd": {
        "EventId": 4625,
        "Computer": "DC1",
        "TimeCreated": ISO,
        "Payload": json.dumps({"EventData": PAIRS}),
    },
    "wazuh": {
        "win": {
            "system": {"eventID": "4625", "systemTime": ISO, "computer": "DC1"},
            "eventdata": {name[0].lower() + name[1:]: value for name, value in DATA.items()},
        }
    },
}


@pytest.mark.parametrize("form", WINDOWS_LOGS)
def test_every_form_of_a_windows_event_gives_the_same_logon(form, tmp_path):
    text = (
        WINDOWS_LOGS[form] if isinstance(WINDOWS_LOGS[form], str) else json.dumps(WINDOWS_LOGS[form]) + "\n"
    )
    (tmp_path / "events").write_text(text * 2, "utf-16")
    found = read_flows(tmp_path, OPTIONS).actions.select(
        "start", "src_ip", "src_port", "server", "user", "outcome"
    )
    assert found.rows() == [(moment(5), CLIENT, 4022, "dc1", "bob", "failed")] * 2


@pytest.mark.parametrize(
    ("id", "data", "expected"),
    [
        (4771, {"Status": "0x18", "IpAddress": f"::ffff:{CLIENT}"}, (CLIENT, None, "failed")),
        (4771, {"Status": "0x25", "IpAddress": CLIENT}, None),
        (4768, {"Status": "0x6", "IpAddress": CLIENT}, (CLIENT, None, "failed")),
        (4768, {"Status": "0x0", "PreAuthType": "2", "IpAddress": CLIENT}, (CLIENT, None, "accepted")),
        (4768, {"Status": "0x0", "PreAuthType": "16", "IpAddress": CLIENT}, (CLIENT, None, "by key")),
        (4776, {"Status": "0xc000006a", "Workstation": "\\\\PC7"}, (None, "pc7", "failed")),
        (4776, {"Status": "0xc000006a", "Workstation": FORGED}, (None, None, "failed")),
        (4776, {"Status": -1073741711, "Workstation": "PC7"}, None),
        (4625, {"LogonType": 2, "IpAddress": "127.0.0.1"}, (None, "dc1", "failed")),
        (4624, {"LogonType": 10, "IpAddress": CLIENT, "WorkstationName": "DC1"}, (CLIENT, None, "accepted")),
        (4624, {"LogonType": 3, "IpAddress": CLIENT, "TargetUserName": "PC7$"}, (CLIENT, "pc7", "machine")),
        (4624, {"LogonType": 3, "IpAddress": CLIENT, "TargetUserName": "ANONYMOUS LOGON"}, None),
        (4624, {"LogonType": 9}, None),
        (4688, {}, None),
    ],
)
def test_what_windows_events_mean(id, data, expected):
    line = nxlog(0, id, "DC1", **{"TargetUserName": "bob", **data})
    assert read(line, "src_ip", "client", "outcome") == ([expected] if expected else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [login(0, CLIENT), request(0, CLIENT), WINDOWS_LOGS["nxlog"], f"{json.dumps(ACCESS_LOGS['caddy'])}\n"],
)
def test_damaged_lines_never_cost_the_sound_ones_beside_them(line):
    dice, sound = random.Random(1), line.encode()
    parser = open_parser(sound, OPTIONS)
    (expected,) = parser.parse(sound).actions.rows()
    for _ in range(20):
        damaged = bytearray(sound[: dice.randrange(len(sound))] if dice.random() < 0.3 else sound[:-1])
        for _ in range(3):
            damaged.insert(dice.randrange(len(damaged) + 1), dice.choice(b'"\\\xff\0[]{} :9'))
        rows = parser.parse(sound + damaged + b"\n" + sound).actions.rows()
        assert (rows[0], rows[-1], len(rows) >= 2) == (expected, expected, True)


def test_training_reads_the_flows_beside_system_logs_and_says_so_if_there_are_none(tmp_path):
    flows, packed = write_log(tmp_path / "conn.log", [flow(0)]), tmp_path / "auth.log.2.gz"
    packed.write_bytes(gzip.compress(login(0, CLIENT).encode()))
    assert read_flows(tmp_path).table.height == read_flows([packed, flows]).table.height == 1
    assert read_flows(tmp_path, OPTIONS).actions.height == 1
    with pytest.raises(FedidsError, match="log of logins or web requests"):
        read_flows(packed)


def test_a_firewalls_flows_are_still_read_beside_its_own_logins():
    session = (
        "date=2023-11-15 time=00:00:05 type=traffic srcip=10.0.0.1 srcport=4022 dstip=192.0.2.1 dstport=22"
    )
    line = syslog(
        0, f"{session} proto=6 action=close duration=1 sentbyte=900 rcvdbyte=900 sentpkt=9 rcvdpkt=9", "fw"
    )
    assert parsed(line * 3 + login(0, CLIENT)).table.height == 3
