"""An incident or a case for a ticket. Its filters are tried with the real awk and nfdump."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from fedids.core.errors import FedidsError
from fedids.core.times import utc
from fedids.deployment.response import open_responder
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store
from fedids.reports.log_filters import log_filters
from tests.command import command
from tests.detection.incidents.judged import Site, backup, poller, sweep
from tests.detection.office import HOST, SERVER, browsing, calls, inside
from tests.detection.support import DAY
from tests.intelligence.support import record
from tests.outputs.made_up import HOSTILE_NAMES, by_name

ATTACK = [*poller(), *backup(12, "192.0.2.66"), *sweep(inside, 99)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("ticket"))
    site.day(*ATTACK, *browsing(3), *calls([60], src="10.0.0.8", port=4444), *calls([70], port=80))
    site.beacon = next(one for one in site.incidents if one.evidence[0].detector == "beacon")
    with Store(site.state) as store:
        Triage(store, "ana").comment(site.beacon.id, "no such agent is installed")
    command("incidents", "mark", site.state, site.beacon.id, "true")
    with open_responder(site.state) as responder:
        responder.refresh()
        responder.approve(responder.actions(address=HOST)[0].id, "ben", "pulled its cable")
    return site


def exported(site, id):
    return json.loads(command("incidents", "export", site.state, id, "--format", "json"))


def test_each_form_has_the_evidence_the_decisions_and_the_filter(site, tmp_path):
    command("incidents", "export", site.state, site.beacon.case, "--out", tmp_path / "case.html")
    command("incidents", "export", site.state, site.beacon.case, "--out", tmp_path / "case.json")
    page, content = (tmp_path / "case.html").read_text(), (tmp_path / "case.json").read_text()
    for text in (page, content, command("incidents", "show", site.state, site.beacon.case[:8])):
        for fact in (
            f"calls to {SERVER}:4444",
            "no such agent is installed",
            "pulled its cable",
            "dst port 4444",
        ):
            assert fact in text
    assert [word for word in ("src=", "href=", "<script", "url(") if word in page] == []
    assert "sizes of the flows" in page
    assert {one["id"] for one in json.loads(content)["incidents"]} == {one.id for one in site.incidents}


def test_a_beacons_sizes_are_those_of_its_flows(site):
    (evidence,) = exported(site, site.beacon.id)["incidents"][0]["evidence"]
    assert (set(evidence["sizes"]), len(evidence["sizes"])) == ({900}, len(evidence["times"]))


@pytest.mark.parametrize("whole", [False, True])
def test_the_zeek_filter_finds_just_the_flows(site, whole):
    text = exported(site, site.beacon.case if whole else site.beacon.id)["filters"]["Zeek"]
    found = subprocess.run(
        ["sh", "-c", text], cwd=site.folder / "2024-01-01", capture_output=True, check=True
    )
    assert len(found.stdout.splitlines()) == len(ATTACK if whole else poller())


@pytest.mark.skipif(not shutil.which("jq"), reason="needs Debian's jq, which .ci/run installs")
@pytest.mark.parametrize("spell", [float, lambda time: utc(time).isoformat().replace("+00:00", "Z")])
def test_the_filter_for_zeeks_json_finds_just_the_flows(site, tmp_path, spell):
    conns = [*ATTACK, *calls([70], port=80), *calls([-60, 1e6], port=4444)]
    rows = (
        {"ts": spell(DAY + c.at), "id.orig_h": c.src, "id.resp_h": c.dst, "id.resp_p": c.port} for c in conns
    )
    (tmp_path / "conn.log").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    text = exported(site, site.beacon.case)["filters"]["Zeek, in JSON"]
    found = subprocess.run(["sh", "-c", text], cwd=tmp_path, capture_output=True, check=True)
    assert len(found.stdout.splitlines()) == len(ATTACK)


@pytest.mark.skipif(not shutil.which("nfdump"), reason="needs Debian's nfdump, which .ci/run installs")
def test_nfdump_takes_its_filter(site):
    text = exported(site, site.beacon.case)["filters"]["nfdump"].split("'")[1]
    checked = [
        subprocess.run(["nfdump", "-Z", one], capture_output=True, check=False) for one in (text, text[1:])
    ]
    assert [one.returncode == 0 for one in checked] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("text", HOSTILE_NAMES.values(), ids=HOSTILE_NAMES)
def test_text_from_logs_stays_text(tmp_path, text):
    made = replace(by_name(HOST, text), host_name=text)
    record(
        tmp_path, made := replace(made, peers={}, evidence=(replace(made.evidence[0], peer=None, text=text),))
    )
    assert "<img" not in command("incidents", "export", tmp_path, made.id)
    assert command("incidents", "show", tmp_path, made.id).replace("\n", "").isprintable()
    assert log_filters([made]) == log_filters(
        [replace(made, evidence=(replace(made.evidence[0], name="a.example"),))]
    )


def test_an_unknown_id_is_named(site):
    with pytest.raises(FedidsError, match="has no incident 000000, and no case"):
        command("incidents", "show", site.state, "000000")
