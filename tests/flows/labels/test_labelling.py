import pytest

from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions
from tests.flows.samples import CLIENT, EPOCH, KDD, SERVER, eve_flow, json_lines, read, zeek

LOG = zeek(
    {},
    {"ts": EPOCH + 3600},
    {"id.orig_h": "203.0.113.9"},
    {"id.orig_h": "2001:db8::5", "id.resp_h": "2001:db8::1", "id.resp_p": 22},
    {"ts": "-"},
)


def labels(folder, rules, content=LOG, **options):
    (folder / "labels.csv").write_text(rules)
    return (
        read(folder, content, ReadOptions(label_file=folder / "labels.csv", **options))
        .table["label"]
        .to_list()
    )


def test_ranges_addresses_and_networks(tmp_path):
    rules = (
        "Start;End;Address;Port;Family;Notes\n"
        f"19.04.2024 09:59;19.04.2024 10:30;{CLIENT};;dos;ticket 7\n\n"
        ";2024-04-19;2001:DB8::/32 192.0.3.0/24;22;brute-force;\n"
    )
    assert labels(tmp_path, rules) == ["dos", "benign", "benign", "brute-force", None]


def test_the_narrowest_rule_wins_in_any_order(tmp_path):
    rules = [f"{CLIENT},{SERVER},scan\n", "192.0.0.0/8,,unknown\n", ",,botnet\n"]
    for ordered in (rules, rules[::-1]):
        assert labels(tmp_path, "src_ip,dst_ip,family\n" + "".join(ordered))[1:4] == [
            "scan",
            "botnet",
            "botnet",
        ]


def test_own_labels_stay_where_no_rule_matches(tmp_path):
    log = zeek({"label": "C&C"}, {"label": "C&C", "id.resp_p": 53})
    assert labels(tmp_path, "port,family\n53,benign\n", log) == ["C&C", "benign"]


def test_local_times_need_their_zone_and_an_unused_rule_is_reported(tmp_path, caplog):
    rules = "start,end,family\n2024-04-19 12:00,2024-04-19 12:01,dos\n"
    assert labels(tmp_path, rules, timezone="Europe/Prague")[:2] == ["dos", "benign"]
    assert not caplog.text
    assert labels(tmp_path, rules)[:2] == ["benign", "benign"]
    assert "no flow matches line 2" in caplog.text


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("adress,family\n192.0.2.1,dos\n", "unknown column 'adress'"),
        ("address,family\n192.0.2,dos\n", "line 2: '192.0.2' is not an address"),
        ("start,family\n\nnoon,dos\n", "line 3: 'noon' is not a time"),
        ("start,family\n01/02/2024,dos\n", "day or its month"),
        ("start,end,family\n2024-02-02,2024-02-01,dos\n", "ends before it starts"),
        ("start,end\n2024-02-02,2024-02-03\n", "needs a column 'family'"),
    ],
)
def test_mistakes_in_the_label_file(tmp_path, rules, cause):
    with pytest.raises(FedidsError, match=f"labels.csv: .*{cause}"):
        labels(tmp_path, rules)


def test_an_unknown_time_zone_is_refused(tmp_path):
    with pytest.raises(FedidsError, match="'Prague' is not a time zone"):
        read(tmp_path, LOG, ReadOptions(timezone="Prague"))


def test_rules_need_the_columns_that_they_name(tmp_path):
    with pytest.raises(FedidsError, match="labels by src_ip"):
        labels(tmp_path, "src_ip,family\n192.0.2.1,dos\n", KDD)


def alert(signature, category, severity=2, flow_id=77, at="12:00:00", **changes):
    details = {"signature": signature, "category": category, "severity": severity}
    event = {"event_type": "alert", "alert": details, "timestamp": f"2024-04-19T{at}.000000+0200", "flow": {}}
    return eve_flow(flow_id) | event | changes


def other_flow(number, at="12:00:00", answered=True, **changes):
    flow = eve_flow(number) | {"src_port": 50000 + number} | changes
    times = dict.fromkeys(["start", "end"], f"2024-04-19T{at}.000000+0200")
    return flow | {"flow": flow["flow"] | times | ({} if answered else {"pkts_toclient": 0})}


FLOWS = [
    other_flow(0),
    other_flow(1, "12:05:00"),
    other_flow(2, "20:00:00"),
    other_flow(3, dest_ip="192.0.2.200", answered=False),
    other_flow(4, dest_ip="192.0.2.201"),
    other_flow(5, src_ip="10.9.9.9"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (alert("ET SCAN sweep", "Potentially Bad Traffic"), "AABA?B"),
        (alert("ET MALWARE check-in", "A Network Trojan was detected"), "AAA??B"),
        (alert("ET WEB_SERVER injection", "Web Application Attack"), "AAB??B"),
        (alert("ET POLICY curl", "Attempted Information Leak"), "??BBBB"),
        (alert("ET DROP Spamhaus listed", "Misc Attack"), "??BBBB"),
        (alert("Something odd", "Misc activity"), "??BBBB"),
        (alert("SURICATA STREAM odd ack", "Generic Protocol Command Decode"), "?BBBBB"),
        (
            alert("ET MALWARE reply", "", src_ip=SERVER, src_port=80, dest_ip=CLIENT, dest_port=50000),
            "AAA??B",
        ),
        (alert("ET MALWARE domain", "", dest_port=53), "?????B"),
    ],
)
def test_an_alert_spreads_over_its_host_peer_and_time_and_doubt_stays_unlabelled(raised, expected, tmp_path):
    labels = read(tmp_path, json_lines(*FLOWS, raised), ReadOptions(alert_labels=True)).table["label"]
    assert "".join(label[0].upper() if label else "?" for label in labels) == expected


def test_logs_without_alerts_are_refused(tmp_path):
    with pytest.raises(FedidsError, match="no Suricata alerts"):
        read(tmp_path, json_lines(eve_flow()), ReadOptions(alert_labels=True))
