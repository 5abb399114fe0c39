"""Routers', clouds' and firewalls' records give the incidents that a packet sensor's log would."""

import pytest

from fedids.detection.run import detect
from fedids.flows import read_flows
from fedids.flows.field_map import LOST


@pytest.fixture
def situation(shared):
    def found(name):
        return detect(None, shared / "situations" / name, home=["10.0.0.0/8"])

    return found


def essence(summary):
    return sorted(
        (one.host, one.severity, [item.detector for item in one.evidence]) for one in summary.incidents
    )


@pytest.mark.parametrize(
    ("name", "hours", "sent", "like"),
    [
        ("long_aws.log.gz", 4, 48_000, "long_zeek.log.gz"),
        ("long_netflow.json.gz", 4, 48_000, "long_zeek.log.gz"),
        ("long_aws_443.log.gz", 4, 48_000, "long_zeek_443.log.gz"),
        ("long_ecs_fortigate.json.gz", 4, 60_000_000, "long_zeek_443.log.gz"),
        ("long_azure", 26, 312_000, None),
    ],
)
def test_a_long_flows_records_are_one_connection(name, hours, sent, like, situation, shared):
    ((seconds, size),) = read_flows(shared / "situations/makers" / name).table["duration", "src_bytes"].rows()
    summary = situation(f"makers/{name}")
    assert (round(seconds / 3600), size, summary.status.rows_scored) == (hours, sent, 1)
    if like:
        assert essence(summary) == essence(situation(f"makers/{like}"))
    else:
        assert [behaviours for *_, behaviours in essence(summary)] == [["long-connection"]]


@pytest.mark.parametrize("name", ["aws.log", "ecs_suricata.json", "nprobe.json", "panos.log", "zeek.log"])
def test_syns_with_one_bare_answer_are_a_port_scan(name, situation, shared):
    assert (
        read_flows(shared / f"situations/makers/scan_{name}.gz").table["state"].to_list()
        == ["rejected"] * 200
    )
    assert essence(situation(f"makers/scan_{name}.gz")) == [("10.0.0.66", "medium", ["port-scan"])]


@pytest.mark.parametrize("name", ["aws_high_port", "zeek_high_port"])
def test_the_port_that_repeats_is_the_servers(name, situation):
    summary = situation(f"makers/{name}.log.gz")
    assert (essence(summary), summary.incidents[0].count) == ([("10.0.0.5", "high", ["beacon"])], 200)


@pytest.mark.parametrize(
    ("name", "packets", "lost"),
    [
        ("aws_split", [(9, 8)] * 60, 0),
        ("aws_twice", [(9, 8)], 0),
        ("aws_reject_reply.log.gz", [(4, 0)] * 3, 1),
    ],
)
def test_awss_files_interfaces_rejections_and_losses(name, packets, lost, situation, shared):
    flows, summary = read_flows(shared / "situations/makers" / name), situation(f"makers/{name}")
    assert flows.table["src_packets", "dst_packets"].rows() == packets
    assert (summary.status.rows_scored, summary.counts.reasons.get(LOST, 0)) == (len(packets), lost)
    assert summary.incidents == []


@pytest.mark.parametrize(
    ("name", "found"), [("upload", [("10.0.0.5", "medium", ["upload"])]), ("download", [])]
)
def test_splunk_streams_bytes_in_run_from_the_client(name, found, situation):
    assert essence(situation(f"makers/splunk_stream_{name}.csv.gz")) == found


@pytest.mark.parametrize("name", ["fortigate", "panos"])
def test_the_victim_behind_destination_nat_is_the_inside_host(name, situation):
    (incident,) = situation(f"makers/dnat_{name}.log.gz").incidents
    assert (incident.host, [item.peer for item in incident.evidence]) == ("203.0.113.66", ["10.0.1.20"])


def test_a_session_that_is_exported_every_minute_is_at_most_a_low_long_connection(situation):
    summary, control = situation("active-timeout"), situation("active-timeout-control")
    assert essence(summary) == essence(control) == [("10.20.1.24", "low", ["long-connection"])]
    assert summary.status.rows_scored == control.status.rows_scored


def test_a_nat_routers_records_show_the_beacon_and_the_sweep(situation):
    summary = situation("post-nat")
    assert essence(summary) == [("10.20.1.21", "medium", ["sweep"]), ("10.20.1.24", "medium", ["beacon"])]
    assert (essence(situation("post-nat-control")), summary.status.problems) == (essence(summary), {})


def test_akvorados_addresses_are_plain_in_alerts(shared, tmp_path):
    summary = detect(None, shared / "situations/akvorado-export", home=["10.0.0.0/8"], to=tmp_path / "alerts")
    alerts = (tmp_path / "alerts").read_text()
    assert essence(summary) == [("10.20.1.24", "medium", ["beacon"])]
    assert ('"10.20.1.24"' in alerts, "ffff:" in alerts) == (True, False)
