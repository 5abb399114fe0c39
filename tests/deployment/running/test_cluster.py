"""Five sites, three keepers and a coordinator as real processes on FLARE, after what story.py tells."""

import base64
import json
import re
import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest

from fedids.core.records import digest
from fedids.deployment.joining import membership
from fedids.deployment.joining.enrolment import genesis_of
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.parties import DeployedParty
from fedids.federation.history import read_rounds
from fedids.federation.messages import Announce, Declined, Message
from fedids.flows import read_flows
from fedids.intelligence.exchange.messages import Sightings
from fedids.models.file import load_model
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed
from fedids.simulation.synthetic.traffic import SCANNER
from harness.cluster import KEEPERS
from tests.deployment.checks import (
    assert_budget_is_recorded,
    assert_model_is_simulates,
    assert_rounds_count_once,
    edit,
)
from tests.deployment.story import DEADLINE, MARKED_ADDRESS, MARKER, SEED, TRAINING, tell
from tests.intelligence.support import files_in, leaked

pytestmark = pytest.mark.slow

LATER_SITES = ("north", "east", "south", "west", "coast")


@pytest.fixture(scope="module")
def story(tmp_path_factory, fedids):
    return tell(tmp_path_factory.mktemp("cluster"), fedids)


def second_training(story):
    return [record for record in read_rounds(story.folder / "core/ledger.sqlite") if record.training == 2]


def sent(story, party, pattern):
    return [path.read_bytes() for path in sorted((story.folder / "wire" / party).glob(pattern))]


def refusal(party, request):
    return Message.from_bytes(party.handle(request)).signed.read(Declined).reason


@pytest.fixture
def forgetful_site(story, tmp_path):
    """A copy of north that has seen no ledger and no model, and so is the easiest to deceive."""
    gone = shutil.ignore_patterns("site.state", "privacy.spent", "models", "active.safetensors")
    return shutil.copytree(story.folder / "north", tmp_path / "north", ignore=gone)


def test_the_model_is_the_one_that_simulate_gives_although_three_parties_were_killed(story, tmp_path):
    assert story.killed[:3] == ["south", "edge", "coordinator"]
    assert_model_is_simulates(
        story.folder, story.folder / "first.safetensors", story.logs, SEED, TRAINING, tmp_path
    )


def test_every_copy_of_the_ledger_verifies_and_no_round_counts_twice(story):
    assert_rounds_count_once(story.folder, {1: 3, 2: 4})


def test_no_privacy_is_spent_without_being_recorded(story):
    assert story.killed[3:] == ["east"]
    assert_budget_is_recorded(story.folder, LATER_SITES, training=2)


def test_a_frozen_site_misses_the_deadline_and_rejoins(story):
    rounds = second_training(story)
    assert ["west" in (*record.accepted, *record.excluded) for record in rounds] == [False, True, True, True]
    assert rounds[0].clock == DEADLINE
    assert rounds[0].void is None


def test_a_revoked_site_is_out_and_an_enrolled_one_is_in(story):
    assert "it has been revoked" in (story.folder / "output/central.log").read_text()
    assert story.status["connected"] == sorted([*KEEPERS, *LATER_SITES])
    took_part = {site for record in second_training(story) for site in (*record.accepted, *record.excluded)}
    assert took_part == set(LATER_SITES)
    assert membership.members_of(story.folder / "core").revoked == {"central"}


def test_doctor_tells_a_revoked_site_so_and_up_does_not_start_it_again(story):
    doctor, up = story.revoked
    assert re.search("PROBLEM +network +.*it has been revoked", doctor)
    assert "site central has been revoked, and is not started again" in up


def test_a_scanner_at_three_sites_is_one_campaign(story):
    (campaign,) = (one for one in story.campaigns if one.token)
    # A briefly trained model may take the guesses for a scan as well.
    assert "brute force" in campaign.title.lower()
    assert campaign.title.endswith("from one outside address at 3 sites")
    assert list(campaign.sites) == ["east", "north", "south"]


def test_the_fourth_site_flags_the_scanners_first_flow_although_the_coordinator_is_down(story):
    first_probe = read_flows(story.live["west"].later).table.filter(src_ip=SCANNER)["uid"][0]
    assert any(
        first_probe in alert and "east, north and south reported it" in alert for alert in story.alerts
    )


def test_only_the_sites_that_opted_in_report_sightings(story):
    answers = (Message.from_bytes(path.read_bytes()).signed for path in story.folder.glob("wire/*/*.out"))
    reports = [(signed.sender, signed.read(Sightings)) for signed in answers if signed.kind == "Sightings"]
    assert {site for site, _ in reports} >= {"north", "east", "south", "west", "central"}
    assert {site for site, report in reports if report.sightings} == {"north", "east", "south"}


def test_no_address_is_in_anything_that_the_coordinator_receives_or_stores(story):
    table = read_flows([logs.attacked for logs in story.live.values()]).table
    addresses = {*table["src_ip"], *table["dst_ip"]}
    received = [path.read_bytes() for path in story.folder.glob("wire/*/*.out")]
    stored = [*files_in(story.folder / "coordinator"), (story.folder / "output/coordinator.log").read_bytes()]
    dotted = re.findall(rb"\b\d{1,3}(?:\.\d{1,3}){3}", b"\n".join(received + stored))
    assert not {address.encode() for address in addresses} & set(dotted)
    assert leaked([SCANNER, table.filter(src_ip=SCANNER)["dst_ip"][0]], received + stored) == []
    assert leaked([SCANNER], files_in(story.folder / "north/state")) == [SCANNER]


def test_an_analysts_verdict_is_in_the_sites_next_training(story):
    assert SCANNER not in read_flows(story.logs["east"]).table["src_ip"]
    trained_on = pl.read_parquet(story.folder / "east/training.parquet").filter(src_ip=SCANNER)
    assert set(trained_on["label"]) == {"scan"}


def test_every_process_stops_cleanly(story):
    assert list(story.exits.values()) == [0] * 9
    assert not any("Traceback" in path.read_text() for path in story.folder.glob("output/*.log"))


def test_a_marker_in_a_sites_rows_is_in_no_message_and_no_file_of_another_party(story):
    rows = pl.read_parquet(story.folder / "north/training.parquet")
    assert {MARKER, MARKED_ADDRESS} <= {*rows["uid"], *rows["src_ip"]}
    plain = [MARKER.encode(), MARKER.lower().encode(), MARKED_ADDRESS.encode()]
    encoded = [base64.urlsafe_b64encode(bytes(shift) + text)[4:-4] for text in plain for shift in range(3)]
    files = [path for name in ("wire", "coordinator", *KEEPERS) for path in (story.folder / name).rglob("*")]
    content = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"Upload" in content
    assert [text for text in plain + encoded if text in content] == []


def test_the_audit_log_lists_every_message_that_left(story):
    lines = [json.loads(line) for line in (story.folder / "south/audit.jsonl").read_text().splitlines()]
    left = [(Message.from_bytes(m).signed.kind, len(m), digest(m)) for m in sent(story, "south", "*.out")]
    listed = Counter((line["kind"], line["bytes"], line["sha256"]) for line in lines)
    assert listed >= Counter(left)
    assert len(lines) <= len(left) + 1  # the site may have been stopped between a line and its message


def test_a_new_model_is_a_candidate_beside_the_active_one_unless_the_site_chose_otherwise(story):
    store = ModelStore(story.folder / "north")
    first, second = store.entries()
    assert (first.standing, second.standing) == ("active", "candidate")
    assert second.comparison.active == first.comparison.candidate
    assert first.comparison.candidate.f1 > 0.5
    assert first.comparison.candidate.incidents_per_day > 0
    shared = load_model(story.folder / "first.safetensors")
    own = load_model(store.path(1))
    assert np.array_equal(own.weights, shared.weights)
    assert own.trees is not None
    assert "calibration" in load_model(story.folder / "coast/active.safetensors").notes


def test_an_older_model_passed_off_as_the_newest_is_refused(story, forgetful_site, tmp_path):
    announce, finish = sent(story, "north", "*Announce.in")[0], sent(story, "north", "*Finish.in")[0]
    current = DeployedParty(shutil.copytree(story.folder / "north", tmp_path / "current", symlinks=True))
    assert "older than the ledger seen before" in refusal(current, finish)
    site = DeployedParty(forgetful_site)
    assert Message.from_bytes(site.handle(announce)).signed.kind == "Challenge"
    assert "proof" in refusal(site, finish)
    assert ModelStore(forgetful_site).entries() == []


def test_a_model_without_a_quorum_of_keepers_is_refused(story, forgetful_site):
    proof = Message.from_bytes(sent(story, "north", "*Announce.in")[-1]).signed.read(Announce).proof
    short = proof.model_copy(update={"note": "".join(proof.note.splitlines(keepends=True)[:-1])})
    coordinator, charter = Identity.load(story.folder / "coordinator"), genesis_of(forgetful_site).charter
    request = Message(Signed.make(coordinator, charter.id, "north", 0, Announce(proof=short))).to_bytes()
    assert "2 keepers cosigned the checkpoint, and a quorum is 3" in refusal(
        DeployedParty(forgetful_site), request
    )


def test_a_site_refuses_less_privacy_than_its_own_file_asks_for(story, forgetful_site):
    edit(forgetful_site / "site.toml", ('epsilon = "off"', "epsilon = 3"))
    site = DeployedParty(forgetful_site)
    for step in ("Invite", "Train"):
        assert "requires an epsilon of at most 3" in refusal(site, sent(story, "north", f"*{step}.in")[0])


def test_the_cause_of_a_failure_stays_at_the_site(story, forgetful_site):
    (forgetful_site / "bad.log").write_text(f"{MARKER}\n")
    edit(forgetful_site / "site.toml", (str(story.logs["north"]), "bad.log"))
    site = DeployedParty(forgetful_site)
    assert refusal(site, sent(story, "north", "*Invite.in")[0]).startswith("it has a problem of its own")
    assert "bad.log" in site.status_writer.status.last_error


def test_on_a_full_disk_nothing_leaves_a_site_until_there_is_room(story, forgetful_site):
    invite, site = sent(story, "north", "*Invite.in")[0], DeployedParty(forgetful_site)
    (forgetful_site / "audit.jsonl").unlink()
    (forgetful_site / "audit.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        site.handle(invite)
    assert "Free some space" in site.status_writer.status.last_error
    (forgetful_site / "audit.jsonl").unlink()
    assert Message.from_bytes(site.handle(invite)).signed.kind == "Offered"
