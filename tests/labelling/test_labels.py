"""Labels from the behaviours, on synthetic traffic."""

import json
from collections import Counter
from datetime import UTC, datetime

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.running.site_rows import read_rows
from fedids.deployment.settings import DataSettings
from fedids.detection.run import detect
from fedids.features.families import family_of
from fedids.flows import ReadOptions
from fedids.intelligence.verdicts import give_verdict
from fedids.labelling.labels import balanced
from fedids.labelling.reading import labelled_flows
from fedids.labelling.sample import RowSample
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario
from tests.detection.office import (
    HOST,
    Conn,
    at_random,
    browsing,
    calls,
    clock,
    inside,
    outside,
    vendor_address,
    write_conns,
    write_lookups,
)
from tests.detection.support import DAY, HOUR, chat, rule_model

SERVER, QUIET = "203.0.113.13", "10.0.0.8"
BEACON = [Conn(at, HOST, SERVER) for at in clock(60, 12, 0.3)]
MISSED = [Conn(at, QUIET, "203.0.113.99", sent=round(at)) for at in at_random(900, 12)]
SCAN = [Conn(HOUR + n / 10, "10.0.0.66", f"10.0.9.{n % 250}", 20 + n // 250, state="S0") for n in range(1000)]


def rows_at(folder, conns, private=False, **data):
    write_conns(folder / "logs/conn.log", [*browsing(12), *conns])
    return read_rows(folder, DataSettings(paths=["logs"], **data), unlabelled=True, private=private)


def labels(table, **match):
    return Counter(label and family_of(label) for label in table.filter(**match)["label"])


def test_strong_findings_are_attacks_and_only_ordinary_flows_of_clean_hosts_benign(tmp_path):
    table = rows_at(tmp_path, [*BEACON, *MISSED], self_labels=True)
    assert labels(table, dst_ip=SERVER) == {"botnet": 400, None: len(BEACON) - 400}
    assert set(labels(table.remove(dst_ip=SERVER), src_ip=HOST)) == {None}
    assert set(labels(table, dst_ip="203.0.113.99")) == {None}
    assert set(labels(table, src_ip=QUIET, dst_ip="198.18.1.1")) == {"benign"}


@pytest.mark.parametrize(
    ("period", "jitter", "port", "label"), [(173, 0.1, 4444, "botnet"), (900, 0, 443, None)]
)
def test_an_outbreak_is_never_taught_as_benign(period, jitter, port, label, tmp_path):
    bots = [c for n in range(25) for c in calls(clock(period, 12, jitter, n, n), src=inside(n), port=port)]
    found = labels(rows_at(tmp_path, bots, self_labels=True), dst_ip=SERVER)
    assert set(found) | {None} == {label, None}
    assert found.total() == len(bots)


@pytest.mark.parametrize(
    ("period", "name", "label"), [(300, "c2.rare.example", "botnet"), (173, "www.wikipedia.org", "benign")]
)
def test_the_peers_name_decides_where_timing_would_mislead(period, name, label, tmp_path):
    (tmp_path / "logs").mkdir()
    write_lookups(tmp_path / "logs/dns.log", [(0, inside(n), name, "NOERROR", SERVER) for n in range(4)])
    fleet = [c for n in range(4) for c in calls(clock(period, 12, start=1 + n), src=inside(n))]
    assert set(labels(rows_at(tmp_path, fleet, self_labels=True), dst_ip=SERVER)) - {None} == {label}


def test_a_fleets_calls_to_a_vendor_are_benign(tmp_path):
    fleet = [c for n in range(25) for c in calls(clock(173, 12, 0.1, n, n), vendor_address(), inside(n))]
    assert set(labels(rows_at(tmp_path, fleet, self_labels=True), dst_ip=vendor_address())) - {None} == {
        "benign"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "conns"),
    [
        ("scan", SCAN),
        ("scan", [Conn(n / 10, "10.0.0.66", inside(n), 445, state="S0") for n in range(400)]),
        ("dos", [Conn(n / 100, outside(n), "10.0.1.80", 80, state="S0") for n in range(5000)]),
        ("brute-force", [Conn(3 * n, "198.51.100.9", "10.0.0.22", 22, 1500, 2500) for n in range(400)]),
    ],
)
def test_flows_that_only_their_number_gives_away_teach_nothing(family, conns, tmp_path):
    table = rows_at(tmp_path, conns, self_labels=True)
    assert family in {one.family for one in detect(None, tmp_path / "logs").incidents}
    assert set(labels(table.filter(pl.col("src_ip").is_in([one.src for one in conns])))) == {None}


def test_many_sources_against_one_target_count_as_one_host():
    sources = pl.DataFrame({"src_ip": map(outside, range(5000))})
    table = sources.with_columns(dst_ip=pl.lit(HOST), label=pl.lit("web-attack"), model_labelled=True)
    assert labels(balanced(table), dst_ip=HOST)["web-attack"] == 400


def test_a_deployed_site_labels_itself_only_when_told_and_never_under_privacy(tmp_path):
    assert rows_at(tmp_path, BEACON)["label"].count() == 0
    for setting in ("self_labels", "alert_labels"):
        with pytest.raises(FedidsError, match=f"{setting} cannot be used with differential privacy"):
            rows_at(tmp_path, BEACON, private=True, **{setting: True})


def test_a_sample_is_bounded_whatever_the_batches_and_keeps_rare_labels():
    labels = pl.Series(["benign", "dos"] * 10_000).scatter(range(7, 20_000, 1000), "exploit")
    table, samples = pl.DataFrame({"label": labels}).with_row_index(), []
    for size in (20_000, 333):
        samples.append(RowSample(1000, [1]))
        for part in table.iter_slices(size):
            samples[-1].add(part)
    whole, batched = (sample.table for sample in samples)
    assert whole.equals(batched)
    assert (whole.height, whole["index"].is_sorted(), Counter(whole["label"])["exploit"]) == (1000, True, 20)
    assert 450 < whole.filter(pl.col("index") < 10_000).height < 550


def test_sampled_rows_have_the_context_of_the_whole_log_and_are_refused_under_privacy(tmp_path):
    def beacons(table):
        return table.filter(src_ip=HOST, label="botnet").select("start", "host.src_flows")

    deployed = rows_at(tmp_path, BEACON, self_labels=True, most_rows=100)
    settings = {"data.site": {"a": [tmp_path / "logs"]}, "most_rows": 100}
    simulated = load_scenario(make_config(None, settings)).sites["a"].table
    whole = beacons(rows_at(tmp_path, BEACON, self_labels=True))
    for sample in deployed, simulated:
        assert sample.height == 100
        assert beacons(sample).height >= 5
        assert beacons(sample).join(whole, whole.columns, "anti").is_empty()
    with pytest.raises(FedidsError, match="most_rows cannot be used with differential privacy"):
        rows_at(tmp_path, SCAN, private=True, most_rows=100)
    with pytest.raises(FedidsError, match="most_rows cannot be used with differential privacy"):
        load_scenario(make_config(None, settings | {"epsilon": 3}))


def test_verdicts_and_tickets_outrank_the_behaviours(tmp_path):
    (tmp_path / "tickets.csv").write_text("address,family\n203.0.113.99,exploit\n")
    table = rows_at(tmp_path, [*BEACON, *MISSED], self_labels=True, label_file="tickets.csv")
    assert (labels(table, dst_ip="203.0.113.99"), labels(table, dst_ip=SERVER)["botnet"]) == (
        {"exploit": 48},
        400,
    )
    (found,) = detect(None, tmp_path / "logs", state=tmp_path / "state").incidents
    give_verdict(tmp_path / "state", found.id, "false")
    assert set(labels(rows_at(tmp_path, BEACON, self_labels=True), dst_ip=SERVER)) == {"benign", None}


def test_a_models_own_findings_are_no_labels(tmp_path):
    log = write_conns(tmp_path / "logs/conn.log", browsing(12))
    log.write_text(log.read_text() + "".join(chat(61 * n) for n in range(9)))
    assert detect(rule_model(), log, state=tmp_path / "state").incidents[0].severity != "low"
    table = read_rows(tmp_path, DataSettings(paths=["logs"], self_labels=True), unlabelled=True)
    assert set(labels(table, dst_port=6667)) == {None}


def test_what_no_ticket_matches_is_benign_unless_it_is_part_of_a_strong_finding(fedids, tmp_path):
    log = write_conns(tmp_path / "conn.log", [*browsing(12), *BEACON, *MISSED, *SCAN])
    (tmp_path / "a.csv").write_text("address,family\n203.0.113.99,botnet\n")
    (tmp_path / "b.csv").write_text("address,family\n10.0.0.66,scan\n192.0.2.1,dos\n")
    files = ("--label-file", tmp_path / "a.csv", "--label-file", tmp_path / "b.csv")
    for source in (log, "-"):
        done = fedids("convert", source, *files, "--out", tmp_path / "out.parquet", input=log.read_text())
        found = Counter(pl.read_parquet(tmp_path / "out.parquet")["label"])
        assert found == {"benign": 720, "botnet": 48, "scan": 1000, None: len(BEACON)}
        assert done.stderr.count("b.csv: no flow matches line 3") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eve", "notice", "notice as JSON"])
def test_a_few_alerts_of_another_sensor_label_all_of_a_scanners_flows(kind, tmp_path):
    log, notice = write_conns(tmp_path / "conn.log", [*browsing(2), *SCAN]), tmp_path / "alerts.log"
    event = {"event_type": "alert", "timestamp": datetime.fromtimestamp(DAY + HOUR + 9, UTC).isoformat()}
    event |= {"src_ip": "10.0.0.66", "src_port": 4, "dest_ip": "10.0.9.1", "dest_port": 22}
    texts = {
        "eve": json.dumps(event | {"alert": {"signature": "ET SCAN Potential SSH Scan", "severity": 2}}),
        "notice": f"#fields\tts\tuid\tnote\tsrc\tp\n{DAY + HOUR}\t-\tScan::Address_Scan\t10.0.0.66\t22",
        "notice as JSON": json.dumps({"ts": DAY + HOUR, "note": "Scan::Port_Scan", "src": "10.0.0.66"}),
    }
    notice.write_text(texts[kind] + "\n")
    for paths in ([log, notice], [tmp_path]):
        table = pl.concat(flows.table for flows in labelled_flows(paths, ReadOptions(alert_labels=True)))
        assert labels(table) == {"scan": 1000, "benign": 120}


def test_in_a_simulation_a_site_without_labels_labels_itself_and_has_no_test_rows(tmp_path):
    sites = {
        name: [write_conns(tmp_path / f"{name}.log", [*browsing(12, seed), *conns])]
        for seed, (name, conns) in enumerate({"a": BEACON, "b": SCAN, "c": []}.items())
    }
    scenario = load_scenario(make_config(None, {"data.site": sites}))
    assert [list(entry["families"]) for entry in scenario.inputs] == [
        ["benign", "botnet"],
        ["benign"],
        ["benign"],
    ]
    assert scenario.tests == {}
    with pytest.raises(FedidsError, match="cannot label themselves under differential privacy"):
        load_scenario(make_config(None, {"data.site": sites, "epsilon": 3}))
    with pytest.raises(FedidsError, match="found no attack"):
        load_scenario(make_config(None, {"data.site": {"c": sites["c"]}}))


def test_the_internets_scanning_is_never_benign_but_a_host_with_a_plain_poller_is(tmp_path):
    probes = [Conn(n * 20, f"100.200.{n % 90}.9", "10.0.1.22", 443, state="REJ") for n in range(900)]
    poller = [Conn(at, HOST, SERVER) for at in clock(900, 12)]
    logs = write_conns(
        tmp_path / "logs/conn.log",
        [*probes, *poller, *(Conn(n * n, HOST, "198.18.1.1", sent=n) for n in range(99))],
    )
    table = read_rows(logs.parents[1], DataSettings(paths=["logs"], self_labels=True), unlabelled=True)
    assert set(labels(table, dst_ip="10.0.1.22")) == set(labels(table, dst_ip=SERVER)) == {None}
    assert set(labels(table, dst_ip="198.18.1.1")) == {"benign"}
