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
        ("address,family\n192.0.2,dos\n", "line 2: '192.0.2' does not appear"),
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


def alert(flow_id, signature, category, severity):
    details = {"signature": signature, "category": category, "severity": severity}
    return eve_flow(flow_id) | {"event_type": "alert", "alert": details}


def test_alerts_label_their_flows_wherever_they_stand(tmp_path):
    log = json_lines(
        alert(1, "ET POLICY curl", "Misc activity", 3),
        alert(3, "SURICATA STREAM odd ack", "Generic Protocol Command Decode", 3),
        *map(eve_flow, (1, 2, 3)),
        alert(1, "ET SCAN sweep", "", 1),
    )
    flows = read(tmp_path, log, ReadOptions(alert_labels=True))
    assert flows.table.select("row", "label").rows() == [
        (0, "alert: ET SCAN sweep"),
        (1, "benign"),
        (2, None),
    ]
    with pytest.raises(FedidsError, match="no Suricata alerts"):
        read(tmp_path, json_lines(eve_flow()), ReadOptions(alert_labels=True))
