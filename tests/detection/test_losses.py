"""Whatever goes wrong on the way in or out, the rest is delivered and somebody is told."""

import gzip
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.response import open_responder
from fedids.detection.run import detect, follow
from fedids.detection.store.database import Store
from fedids.flows import read_flows
from tests.detection.ingest.test_following import append
from tests.detection.support import DAY, HEADER, alerts_in, chat, flow, ordinary, until
from tests.flows.test_activity import SSL, tsv
from tests.outputs.receivers import http_receiver

DNS = "#separator \\x09\n#path\tdns\n#fields\t" + "\t".join(
    [
        "ts",
        "uid",
        "id.orig_h",
        "id.orig_p",
        "id.resp_h",
        "id.resp_p",
        "proto",
        "trans_id",
        "query",
        "qtype_name",
        "rcode_name",
        "answers",
    ]
)
BOT = "".join(chat(60 * minute) for minute in range(12))


def lookup(at, name="c2.rare.example", answer="198.51.100.7"):
    return f"\n{DAY + at}\tD{at}\t10.0.7.7\t5353\t10.0.0.53\t53\tudp\t1\t{name}\tA\tNOERROR\t{answer}"


@pytest.fixture
def following(model_file, tmp_path):
    """Follows in a thread, and gives a function for the texts of the alerts so far."""

    @contextmanager
    def run(*paths, to=tmp_path / "alerts", **options):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(
                follow, model_file, paths, stop, state=tmp_path / "state", to=to, **options
            )

            def told(text):
                assert not running.done(), running.result()
                return any(text in json.dumps(alert) for alert in alerts_in(to))

            try:
                yield told
            finally:
                stop.set()
            running.result()

    return run


@pytest.mark.parametrize("as_folder", [True, False])
def test_damaged_files_are_named_after_the_alerts_are_sent(as_folder, model, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "a.log.gz").write_bytes(gzip.compress((HEADER + flow(0)).encode())[:40])
    (logs / "b.log").write_text(HEADER + BOT)
    with pytest.raises(FedidsError, match=r"a\.log\.gz"):
        detect(model, logs if as_folder else sorted(logs.iterdir()), to=tmp_path / "alerts")
    assert [alert["fedids"]["host"] for alert in alerts_in(tmp_path / "alerts")] == ["10.0.7.7"]


@pytest.mark.slow
def test_the_command_names_both_a_damaged_file_and_a_failing_receiver(fedids, model_file, tmp_path):
    (tmp_path / "conn.1.log").touch()
    (tmp_path / "conn.2.log").write_text(HEADER + BOT)
    with http_receiver() as server:
        server.answer = lambda _: (200, {"errors": True})
        done = fedids("detect", model_file, tmp_path, "--to", server.url, status=2)
        assert "conn.1.log" in done.stderr
        assert "not sent" in done.stderr
        done = fedids("detect", model_file, "-", "--follow", "--to", server.url, input=HEADER + BOT, status=2)
        assert "reports an error" in done.stderr


@pytest.mark.slow
def test_logs_of_names_without_a_connection_log_are_not_taken_for_a_quiet_network(fedids, tmp_path):
    (tmp_path / "ssl.log").write_text(tsv("ssl", SSL))
    assert "only TLS server names" in fedids("detect", tmp_path, status=2).stderr
    (tmp_path / "dns.log").write_text(DNS + lookup(1) + lookup(2) + "\n")
    told = fedids("detect", tmp_path).stderr
    assert "0 incidents in 0 flows and 2 DNS lookups." in told
    assert "No connection log was found" in told


def test_a_log_rotated_out_of_reach_during_downtime_gives_an_alert(following, tmp_path):
    log = tmp_path / "conn.log"
    log.write_text(HEADER + BOT)
    with following(log) as told:
        until(lambda: told("10.0.7.7"))
    append(log, flow(900))
    (tmp_path / "old").mkdir()
    log.rename(tmp_path / "old/conn.log.1")
    log.write_text(HEADER + flow(1000))
    with following(log) as told:
        until(lambda: told("olddir"))


def test_many_rejected_lines_give_an_alert_with_the_cause_and_a_few_do_not(following, model, tmp_path):
    log, sound = tmp_path / "conn.log", ordinary(1)
    log.write_text(HEADER + "".join(sound) + "cut\tshort\n" * 6)
    assert detect(model, log).status.problems == {}
    with following(log) as told:
        append(log, "cut\tshort\n" * 500)
        [cause] = read_flows(log).counts.reasons
        until(lambda: told("were rejected") and told(cause))
    assert "72% of" in detect(model, log).status.problems["rejected"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "date", ["9999-12-31T23:59:59Z", "253402300799", "01/02/2026 10:00", "2999-01-01T00:00:00Z"]
)
@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
def test_one_bad_date_stops_nothing(date, first, following, tmp_path):
    log, bad = tmp_path / "conn.log", date + flow(0).removeprefix(f"{DAY:.6f}")
    sweep = "".join(flow(n, "10.0.9.9", f"10.8.0.{n}", 22, size=60, packets=(1, 0)) for n in range(3, 200))
    log.write_text(HEADER + (bad + chat(0) if first else chat(0)))
    with following(log) as told:
        until(lambda: told("10.0.7.7"))
        append(log, flow(1) + bad + flow(2))
    append(log, sweep)
    with following(log) as told:
        until(lambda: told("10.0.9.9"))
    with Store(tmp_path / "state") as store:
        assert store.status().rows_rejected == 1 + first


def test_zeeks_folder_gives_names_too_and_its_optional_logs_stop_nothing(following, tmp_path):
    (current := tmp_path / "current").mkdir()
    (current / "ssl.log").write_bytes(b"\x01\x02\0 no log 1.5\n")
    (current / "dns.log").write_text(DNS + lookup(-1) + "\n")
    with following(tmp_path) as told:
        until(lambda: told("ssl.log"))
        (current / "conn.log").write_text(HEADER + BOT)
        until(lambda: told('"domain": "c2.rare.example"'))


@pytest.mark.slow
def test_a_followed_folder_may_hold_the_state_and_the_alerts_and_the_policy_runs_beside_it(
    following, tmp_path
):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/response.toml").write_text('[[approve]]\nfamilies = ["botnet"]')
    recent = "".join(chat(time.time() - DAY - 140 * turn) for turn in range(120, 0, -1))
    with following(tmp_path, responder=open_responder) as told:
        (tmp_path / "part-1.log.gz").write_bytes(gzip.compress((HEADER + recent).encode()))
        until(lambda: told("10.0.7.7"))
        with open_responder(tmp_path / "state") as responder:
            [block] = until(lambda: responder.actions("active"))
            assert (block.address, block.history[-1].author) == ("198.51.100.7", "policy")
            responder.incidents.set_verdict(block.incident, "false")
            until(lambda: not responder.actions("active"))
            assert responder.incidents.status().rows_read == 120
