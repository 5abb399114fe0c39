"""What each maker's log does that could be misread silently."""

from datetime import UTC, datetime

import polars as pl
import pytest

from fedids.flows import ReadOptions, open_parser, read_flows
from fedids.flows.parser import join
from fedids.flows.values.times import parse_times
from tests.flows.samples import (
    AWS,
    CIC,
    CLIENT,
    ECS,
    EPOCH,
    FORTIGATE,
    SAMPLES,
    SERVER,
    ZEEK_FIELDS,
    azure,
    eve_flow,
    json_lines,
    line,
    read,
    table,
    zeek,
)

START = datetime(2024, 4, 19, 10, tzinfo=UTC)
RECORD = ["duration", "src_ip", "src_port", "dst_ip", "dst_port", "protocol"]
COUNTS = ["src_packets", "dst_packets", "src_bytes", "dst_bytes"]
WEB = (2, "192.0.2.10", 50432, "198.51.100.20", 443, 6, 12, 10, 1800, 9200)
DNS = (0, "192.0.2.11", 53001, "198.51.100.53", 53, 17, 1, 1, 72, 136)
PROBE = (0, "203.0.113.7", 41000, "192.0.2.10", 23, 6, 1, 0)


@pytest.mark.parametrize(
    "name",
    [
        "aws-vpc-a.log",
        "azure-a.json",
        "cidds-a.csv",
        "ecs-a.ndjson",
        "eve-netflow-a.json",
        "fortigate-a.log",
        "gcp-a.ndjson",
        "goflow2-v1-a.json",
        "iot23-pandas.csv",
        "nfdump-text-a.txt",
        "nprobe-a.flows",
        "panos-a.log",
        "pmacct-a.json",
        "silk-a.txt",
        "splunk-a.csv",
        "splunk-table.csv",
        "ton-iot-a.csv",
    ],
)
def test_three_connections_as_operators_tools_write_them(shared, name):
    flows = read_flows(shared / "cases" / name)
    web, dns, probe = flows.table.select(*RECORD, *COUNTS).rows()
    assert (web, dns, probe[:6], probe[7], flows.counts.rejected) == (WEB, DNS, PROBE[:6], 0, 0)
    assert flows.table["start"].to_list() == [datetime(2026, 5, 4, 10, 0, s, tzinfo=UTC) for s in (0, 5, 9)]


@pytest.mark.parametrize(
    "written",
    [
        *("20240419100000", "20240419100000000", "202404191000", "20240419T100000Z", "20240419-100000"),
        *("Apr 19, 2024 @ 10:00:00.000", "April 19th 2024, 10:00:00.000", "Fri Apr 19 10:00:00 2024"),
        *("Fri Apr 19 12:00:00 CEST 2024", "[19/Apr/2024:12:00:00 +0200]", "2024-04-19 06:00:00.000 EDT"),
        *(
            "2024-04-19 10:00:00 +0000 UTC",
            "Fri Apr 19 2024 12:00:00 GMT+0200 (Central European Summer Time)",
        ),
        *(
            "April 19, 2024 at 10:00\u202fAM",
            "2024-04-19T12:00:00+02:00[Europe/Prague]",
            "2024-04-19_10.00.00",
        ),
        *(f"{EPOCH}{zeros}" for zeros in ("", "000", "000000", "000000000")),
    ],
)
def test_spellings_of_one_moment(written):
    assert parse_times(pl.Series([written]), None, "UTC").item() == START


def test_digits_that_spell_a_date_are_one_in_a_column_of_numbers(tmp_path):
    assert read(tmp_path, zeek({"ts": 20240419100000})).table["start"].item() == START


@pytest.mark.parametrize(
    ("written", "why"),
    [("9999-12-31T00:00:00Z", "impossible"), (253402300799, "impossible"), ("01/02/2026 10:00", "ambiguous")],
)
def test_a_line_with_a_bad_date_is_counted_and_skipped_even_as_the_first(written, why):
    lines = json_lines(ZEEK_FIELDS | {"ts": written}, ZEEK_FIELDS).encode().splitlines(keepends=True)
    flows = join(list(map(open_parser(lines[0]).parse, lines)))
    assert flows.table.select("row", "start").rows() == [(1, START)]
    assert [reason.split()[0] for reason in flows.counts.reasons] == [why]


def test_counts_with_thousands_points_and_times_at_the_start_of_tabbed_lines(tmp_path):
    common = SAMPLES["common"][1]
    assert read(tmp_path, common.replace("4200", "4.200")).table.select(COUNTS).row(0) == (6, 5, 900, 4200)
    tabbed = table(*[ZEEK_FIELDS | {"ts": "2024-04-19T10:00:00Z"}] * 3, separator="\t")
    assert read(tmp_path, tabbed).table["start"].to_list() == [START] * 3


def test_nfdumps_milliseconds_without_leading_zeros(shared):
    flows = read_flows(shared / "cases/nfdump-16-millis.json").table
    found = flows.select(pl.col("start").dt.millisecond(), "duration", "dst_port").rows()
    assert found == [(95, 0.215, 443), (7, 0.083, 443)]


def test_nfdumps_text_with_ipv6_icmp_and_large_counts(tmp_path):
    rows = [
        "ICMP6  2001:db8::1.0 -> 2001:db8::2.128.0  1  64",
        "TCP  2001:db8::1.50000 -> 2001:db8::2.443  900  1.2 M",
        "UDP  2001:db..c:2e3e.5353 -> ff02::fb.5353  1  64",
    ]
    flows = read(tmp_path, "".join(f"2024-04-19 10:00:00.000  0.000 {row}  1\n" for row in rows))
    assert flows.table.select("dst_ip", "src_port", "dst_port", "src_bytes").rows() == [
        ("2001:db8::2", 128, 0, 64),
        ("2001:db8::2", 50000, 443, 1_200_000),
    ]
    assert flows.counts.reasons == {"shortened IPv6 address (run nfdump with -6)": 1}


@pytest.mark.parametrize(
    ("times", "hours"),
    [
        (["8:55", "12:10", "1:00", "03:30:05"], [8, 12, 13, 15]),
        (["3:30", "15:30"], [3, 15]),
        (["3:30 AM"], [3]),
    ],
)
def test_cicflowmeters_clock_without_am_or_pm(tmp_path, times, hours):
    header, record = CIC.splitlines(keepends=True)
    flows = read(tmp_path, header + "".join(record.replace("10:00:00 AM", time) for time in times))
    assert flows.table["start"].dt.hour().to_list() == hours


def test_cicflowmeters_durations_with_fractions_are_seconds(tmp_path):
    flows = read(tmp_path, CIC.replace("1500000", "1.5")).table
    assert flows.select("duration", "cicflowmeter.flow_duration").row(0) == (1.5, 1_500_000)


def test_binetflow_gives_bytes_each_way_from_its_totals(tmp_path):
    header = "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes\n"
    totals = [(3, 174, 174), (2, 236, 86), (11, 5254, 984), (100, 136_800, 540)]
    rows = (line([EPOCH, 1, "tcp", CLIENT, 1, "->", SERVER, 80, "CON", *counts]) for counts in totals)
    assert read(tmp_path, header + "".join(rows)).table.select(COUNTS).rows() == [
        (3, 0, 132, 0),
        (1, 1, 72, 136),
        (6, 5, 900, 4200),
        (10, 90, 400, 135_000),
    ]


def test_aws_counts_a_flow_between_two_interfaces_once_and_adds_up_its_intervals(tmp_path):
    later = AWS.replace(str(EPOCH), str(EPOCH + 70)).replace(f"{EPOCH + 1}500", str(EPOCH + 75))
    idle = f"2 111122223333 eni-3 - - - - - - - {EPOCH} {EPOCH} - SKIPDATA\n"
    text = idle + AWS + AWS.replace("eni-1", "eni-2") + later.replace("eni-1", "eni-2") + later
    flows = read(tmp_path, text)
    assert (flows.table.select(COUNTS).rows(), flows.counts.rejected) == ([(12, 10, 1800, 8400)], 1)
    parser = open_parser(text.encode())
    assert join([*map(parser.parse, text.encode().splitlines()), parser.flush()]).table.equals(flows.table)


def test_a_lone_syn_shows_the_client_whatever_the_ports(tmp_path):
    text = "srcaddr dstaddr srcport dstport protocol packets bytes start end tcp-flags\n"
    text += f"{SERVER} {CLIENT} 9000 1025 6 5 4200 {EPOCH} {EPOCH} 19\n"
    text += f"{CLIENT} {SERVER} 1025 9000 6 6 900 {EPOCH + 1} {EPOCH + 1} 3\n"
    assert read(tmp_path, text).table.select("src_ip", "state").rows() == [(CLIENT, "closed")]


def test_azures_tuples_of_every_kind(tmp_path):
    parts = ["1,80,T,I,A", "2,80,T,I,D", "3,53,U,O,D,B,,,,", "4,80,T,O,A,B,,,,", "5,80,T,O,A,C,2,99,1,60"]
    parts += ["6,80,T,O,A,E,2,99,1,60", "6,80,T,I,A,E,2,99,1,60", "6,80,T,O,A,B,,,,"]
    flows = read(tmp_path, azure(*(f"{EPOCH},{CLIENT},{SERVER},{part}" for part in parts)))
    assert flows.table.select("src_port", "src_packets", "state").rows() == [
        *((1, None, None), (2, None, "unanswered"), (3, None, "unanswered"), (4, None, None)),
        *((5, 2, "open"), (6, 2, "closed"), (6, None, None)),
    ]


def test_fortigate_logs_a_session_several_times_and_it_counts_once(tmp_path):
    so_far = FORTIGATE.replace("0000000013", "0000000020").replace("close", "accept")
    denied = FORTIGATE.partition("action")[0] + 'action="deny" duration=0 sentbyte=0 rcvdbyte=0 sentpkt=0\n'
    others = [FORTIGATE.replace("close", "start"), FORTIGATE.replace('"traffic"', '"utm"'), so_far]
    flows = read(tmp_path, "".join([*others, FORTIGATE, denied]), ReadOptions(activity=True))
    assert flows.table.select("src_packets", "state").rows() == [(6, "closed"), (None, "unanswered")]
    assert (flows.ongoing.height, flows.counts.rejected) == (1, 0)


def test_fortigate_without_eventtime_has_its_local_time_and_zone(tmp_path):
    text = FORTIGATE.replace(f"eventtime={EPOCH + 1}500000000 ", "").replace("=1.5", "=1")
    assert read(tmp_path, text).table["start"].item() == START


def test_an_elastic_index_has_other_events_beside_flows(tmp_path):
    def event(**fields):
        return ECS | {"event": ECS["event"] | fields}

    alert = event(dataset="suricata.eve", kind="alert")
    in_frames = event(dataset="suricata.eve") | {"suricata": {"eve": {"event_type": "flow"}}}
    flows = read(tmp_path, json_lines(event(dataset="zeek.dns"), alert, ECS, in_frames))
    assert (flows.table["src_bytes"].to_list(), flows.counts.rejected) == ([900, 900 - 6 * 14], 0)


def test_an_export_of_a_few_columns_from_security_onion_has_seconds(tmp_path):
    text = "@timestamp,source.ip,destination.ip,event.dataset,event.duration\n"
    text += "".join(line([EPOCH, CLIENT, SERVER, dataset, 1.5]) for dataset in ("zeek.conn", "zeek.dns"))
    assert read(tmp_path, text).table["duration"].to_list() == [1.5]


def test_eve_counts_netflow_events_only_where_there_are_no_flow_events(tmp_path):
    netflow = SAMPLES["eve-netflow"][1]
    assert read(tmp_path, netflow + json_lines(eve_flow())).counts.rows == 1
    first = json_lines({"timestamp": "2024-04-19T10:00:00Z", "event_type": "stats"}).encode()
    parser = open_parser(first)
    flows = join([parser.parse(first), parser.parse(netflow.encode()), parser.flush()])
    assert flows.table.select(COUNTS).rows() == [(6, 5, 900, 4200)]


@pytest.mark.parametrize(
    "name", ["stime", "eTime", "FIRST_SWITCHED", "TimeFlowStart", "Src Pt", "sp", "sourceTransportPort", "x"]
)
def test_times_and_source_ports_are_no_inputs(tmp_path, name):
    flows = read(tmp_path, f"{name},idle_time\n{EPOCH if name == 'x' else 5},1\n").table
    assert flows.columns == ["row", "table.idle_time"]
