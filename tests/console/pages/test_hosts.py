"""Hosts, their evidence, search and response, at a site that has no model."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from fedids.deployment.response import open_responder
from fedids.detection.incidents.search import Filter
from fedids.detection.store.database import Store
from fedids.reports.pictures import picture_of
from tests.console.support import Visitor
from tests.detection.office import HOST, Conn, line
from tests.detection.support import until, write_log
from tests.intelligence.support import record
from tests.outputs.made_up import incident

GUESSER, SERVER = "198.51.100.9", "203.0.113.13"
AT = "sites/north"


@pytest.mark.slow
def test_the_console_opens_with_ranked_hosts_and_every_page_works_without_a_model(office):
    visitor = Visitor(office)
    assert re.search(
        f"1 {GUESSER} Case high outside .* 2 {HOST} Case medium .* Beacon \\S+ : \\d+ calls",
        visitor.first.text,
    )
    pages = visitor.tour()
    assert {page.status for page in pages.values()} == {200}
    assert "with no model" in pages[f"/{AT}/health"].text
    assert not any(
        "calibrate" in page.text or "MODEL" in page.text for page in pages.values() if "h1" in page.tags
    )


def test_an_incident_shows_its_evidence_and_draws_each_call(office):
    with Store(office) as store:
        (beacon,) = store.incidents(Filter(host=HOST, role="source"))
    page = Visitor(office).get(f"{AT}/incidents/{beacon.id}")
    for fact in (*beacon.reasons, f"Seen by {beacon.sensors[0]}", "cdn.updates.example"):
        assert fact in page.text
    gaps, sizes = len(beacon.evidence[0].times) - 1, len(beacon.evidence[0].sizes)
    assert page.tags.count("circle") == gaps + sizes == 2 * gaps + 1 > 200


def test_a_hosts_page_has_its_incidents_in_both_roles(office):
    text = Visitor(office).get(f"{AT}/search", text=f" {HOST} ").text
    assert re.search(f"As the source .* Beacon from {HOST} .* As the target.* from {GUESSER}", text)


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        (HOST, {HOST, GUESSER}),
        (f"::ffff:{SERVER}", {HOST}),
        ("203.0.113.0/24", {HOST}),
        ("198.51.0.0/16", {GUESSER}),
        ("10.0.0.0/8", {HOST, GUESSER}),
        ("Updates.Example.", {HOST}),
        ("dates.example", {HOST}),
        ("*.dates.example", set()),
    ],
)
def test_the_filter_finds_an_address_a_network_or_a_domain_at_either_end(office, text, sources):
    page = Visitor(office).get(f"{AT}/incidents", host=text)
    assert {host for host in (HOST, GUESSER) if f" from {host} " in page.text} == sources
    assert ("so it was looked for in names" in page.text) == (not sources)


def test_a_steady_rhythm_is_drawn_level_and_a_flood_is_counted():
    steady = picture_of([60.0 * n for n in range(5)])
    assert [at for at, _ in steady.dots] == [25, 50, 75, 100]
    assert {height for _, height in steady.dots} == {steady.lines["1 min"]}
    assert picture_of([0.0] * 8 + [4.0] * 2).bars == [(0, 100), (97.5, 25)]
    assert picture_of([5.0] * 9) is picture_of([]) is None


def test_a_reopened_incident_says_why(state):
    record(state, made := replace(incident(HOST), reopened="it was marked false, but it has grown"))
    assert (
        "Reopened. It was marked false, but it has grown."
        in Visitor(state).get(f"{AT}/incidents/{made.id}").text
    )


@pytest.mark.slow
def test_an_action_is_decided_once_by_name_and_a_false_verdict_withdraws_it(state):
    record(state, made := incident(HOST, SERVER))
    console = Visitor(state)
    ana, ben = console.colleague("ana"), console.colleague("ben")
    assert f"Block {SERVER} proposed" in ana.get(f"{AT}/response").text
    with open_responder(state) as responder:
        (block,) = responder.actions(address=SERVER)
        for _ in range(2):
            page = ana.post(
                f"{AT}/response/{block.id}", do="approved", hours=1, reason="sure", incident=made.id
            )
            assert f"Block {SERVER}: approved" in page.text
        assert "No enforcer is running" in page.text
        assert "was approved by ana" in ben.post(f"{AT}/response/{block.id}", do="declined").text
        assert f"Block {SERVER} is active" in ben.get(f"{AT}/host", address=SERVER).text

        ben.post(f"{AT}/incidents/{made.id}/verdict", mark="false", seen="open")
        history = [(one.event, one.author) for one in responder.action(block.id).history]
    assert history == [("proposed", "fedids"), ("approved", "ana"), ("withdrawn", "fedids")]


@pytest.mark.slow
def test_bad_lines_and_a_killed_detector_show_on_every_page_that_an_analyst_watches(office, tmp_path):
    state, log = shutil.copytree(office, tmp_path / "north"), write_log(tmp_path / "conn.log")
    visitor = Visitor(state)

    def showing(words):
        return [words in visitor.get(f"{AT}/{path}").text for path in ("hosts", "incidents", "health")]

    command = [sys.executable, "-m", "fedids", "detect", log, "--follow", "--state", state]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as detector:
        try:
            with log.open("a") as sensor:
                sensor.writelines([line(Conn(9000, HOST, SERVER))] + ["nonsense\n"] * 20_000)
            until(lambda: all(showing("were rejected")))
            assert not any(showing("No detector is running"))
        finally:
            detector.kill()
    assert all(showing("No detector is running"))
