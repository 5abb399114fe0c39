"""What each party's console shows, and what it does not."""

import re
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.running.participation import STANDING_FILE, Standing
from fedids.deployment.running.status import StatusWriter
from fedids.federation.history import read_rounds
from tests.command import command
from tests.console.support import HOSTILE, Page, Visitor, incidents_in
from tests.detection.support import rule_model
from tests.intelligence.support import SCANNER, incident, record
from tests.paths import STORED


@pytest.fixture
def coordinator(made, tmp_path):
    return shutil.copytree(made.coordinator, tmp_path / "coordinator")


def tour(folder):
    pages = Visitor(folder).tour()
    assert {path: page.status for path, page in pages.items() if page.status != 200} == {}
    return pages


@pytest.mark.slow
def test_a_coordinator_sees_standing_privacy_and_campaigns_and_no_address(made):
    pages, last = tour(made.coordinator), read_rounds(made.coordinator / "ledger.sqlite")[-1]
    overview = pages["/federation"].text
    for fact in (
        "This coordinator is not running",
        "3 of 3 rounds finished",
        f"Round 3: {last.excluded['south']}",
        f"south barred {last.trust['south']:.2f}",
        "Privacy spent ε 0.30 of 1",
        "Campaign: Scan from one outside address at 2 sites",
    ):
        assert fact in overview
    (campaign,) = (page.text for path, page in pages.items() if path.startswith("/campaigns/"))
    assert re.search("What to do next .* east .* 270 north .* 270", campaign)
    assert "The ledger passes" in pages["/ledger/verification"].text
    assert "keeper-edge" in pages["/ledger/0"].text
    assert not any(path.startswith("/sites") or SCANNER in page.text for path, page in pages.items())
    assert Visitor(made.coordinator).get("sites/north/incidents").status == 404


def test_a_runs_campaign_has_each_sites_times_and_incidents_and_a_site_that_met_it_later(made, tmp_path):
    run = shutil.copytree(made.folder / "run", tmp_path / "run")
    shutil.copy(made.coordinator / "campaigns.json", run)
    for name in ("north", "east"):
        shutil.copytree(made.folder / name / "state", run / "sites" / name / "state", dirs_exist_ok=True)
    record(run / "sites/west/state", later := incident(last=time.time()))
    visitor, early = Visitor(run), incidents_in(made.north)[SCANNER]
    page = Page(visitor.client.get(next(link for link in visitor.first.links if "/campaigns/" in link)))
    assert re.search(
        f"north {early.first:%F %R} .* west {later.first:%F %R} .* it met the address", page.text
    )
    for name, one in (("north", early), ("west", later)):
        assert any(link.endswith(f"/sites/{name}/incidents/{one.id}") for link in page.links)


def test_a_keeper_sees_the_ledger_and_no_campaign(made):
    keeper = Visitor(made.folder / "core")
    assert "Campaign" not in keeper.first.text
    assert "closed at the round limit" in keeper.get("ledger").text
    assert keeper.get("campaigns").status == 404


@pytest.mark.slow
def test_a_site_sees_only_itself(made):
    pages, visitor = tour(made.north), Visitor(made.north)
    assert all(path.startswith(("/sites/north/", "/console.", "/users")) for path in pages)
    for path in ("sites/east/incidents", "sites/..%2Feast/incidents", "federation", "ledger", "campaigns"):
        assert visitor.get(path).status == 404
    assert f"{SCANNER} timeout" in pages["/sites/north/indicators/nftables"].text
    assert f"[ipv4-addr:value = '{SCANNER}']" in pages["/sites/north/indicators/stix"].text
    assert "no false alarm 0.912 0.987" in pages["/sites/north/models"].text
    for said in ("Only the shared model names 10.0.7.7", "it names 1 new host", "It calls", "may be worse"):
        assert said in pages["/sites/north/models"].text
    assert "Flows examined 502" in pages["/sites/north/health"].text

    found = incidents_in(made.north)[SCANNER]
    shown = pages[f"/sites/north/incidents/{found.id}"].text
    for fact in (found.drivers[0].observed, found.samples[0].uid, found.samples[0].community_id, "T1046"):
        assert fact in shown


def test_figures_on_rows_that_a_site_labelled_itself_are_not_shown(site):
    visitor, settings = Visitor(site), site / "site.toml"
    assert visitor.get("sites/north/models").text.count("1.23%") == 3
    settings.write_text(settings.read_text().replace("self_labels = false", "self_labels = true"))
    assert visitor.get("sites/north/models").text.count("1.23%") == 1  # as the later model's comparison found


@pytest.mark.slow
def test_a_bare_state_folder_has_incidents_and_no_models(made):
    pages = tour(made.north / "state")
    assert SCANNER in pages["/sites/state/incidents"].text
    assert "/sites/state/models" not in pages


def test_empty_pages_say_what_to_do_next(made):
    site, keeper = tour(made.folder / "west"), tour(made.folder / "edge")
    assert f"conn.log --follow --state {made.folder / 'west/state'}" in site["/sites/west/incidents"].text
    assert "One arrives when a training ends" in site["/sites/west/models"].text
    assert SCANNER in site["/sites/west/indicators"].text
    assert f"Start it with fedids keeper {made.folder / 'edge'}" in keeper["/federation"].text
    assert "no blocks yet" in keeper["/ledger"].text


def test_a_running_coordinators_trouble_shows_as_text(coordinator):
    with closing(StatusWriter(coordinator, "coordinator", "coordinator")) as reporter:
        reporter.report(activity="waiting for sites", missing=("west",))
        reporter.fail(HOSTILE)
        page = Visitor(coordinator).first
    assert "The coordinator is running. Waiting for sites. Not connected: west." in page.text
    assert "banner good" not in page.html
    assert HOSTILE in page.text
    assert "img" not in page.tags


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blocks SET outcome = '[' WHERE number = 6",
        "UPDATE blocks SET head = head || ' ' WHERE number = 6",
        "UPDATE blocks SET outcome = replace(outcome, 'south', 'north') WHERE number = 6",
        "UPDATE blocks SET head = 'x' WHERE number = 6",
        "DELETE FROM checkpoints WHERE number = 6",
        "DELETE FROM blocks WHERE number = 6",
    ],
)
def test_a_changed_ledger_fails_verification_at_its_block_and_can_still_be_read(coordinator, damage):
    change(coordinator, damage)
    visitor = Visitor(coordinator)
    assert re.search(
        "The audit failed.*Trust nothing from block 6 on", visitor.get("ledger/verification").text
    )
    for path in ("federation", "ledger", "ledger/6", "ledger/7", "ledger/verification"):
        page = visitor.get(path)
        assert (page.status, "block 6" in page.text.lower(), "Each keeper holds" in page.text) == (
            200,
            True,
            True,
        )
        assert not re.search(r"\bvalid\b|malformed|3 of 3 rounds", page.text)
    assert "valid" in visitor.get("ledger/5").text


def change(folder, *statements):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger, ledger:
        for statement in statements:
            ledger.execute(statement)


def cut(folder, size):
    change(folder, *(f"DELETE FROM {table} WHERE number >= {size}" for table in ("blocks", "checkpoints")))


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1, 6])
def test_a_changed_entry_is_marked_until_the_ledger_is_repaired(made, coordinator, number):
    visitor = Visitor(coordinator)
    change(coordinator, f"UPDATE blocks SET entry = '{{}}' WHERE number = {number}")
    assert f"Block {number} is damaged: its entry has been changed" in visitor.get(f"ledger/{number}").text
    assert ("damaged" in visitor.get("ledger").text, visitor.get("federation").status) == (True, 200)
    shutil.copy(made.coordinator / "ledger.sqlite", coordinator)
    assert not any(
        "damaged" in visitor.get(path).text for path in ("federation", "ledger", f"ledger/{number}")
    )


def test_a_ledger_that_ends_early_says_where_and_is_not_under_way(coordinator):
    cut(coordinator, 8)
    visitor = Visitor(coordinator)
    assert "has no block 9. It ends with block 7" in visitor.get("ledger/9").text
    assert ("was interrupted" in visitor.first.text, "under way" in visitor.first.text) == (True, False)
    with closing(StatusWriter(coordinator, "coordinator", "coordinator")):
        assert "The training is under way" in visitor.get("federation").text


def test_a_ledger_of_format_1_shows_whole(tmp_path):
    pages = tour(shutil.copytree(STORED / "ledger-1", tmp_path / "run"))
    assert not any("damaged" in page.text for page in pages.values())
    assert "were not run again" in pages["/ledger/verification"].text


def test_a_site_sees_its_trust_and_why_it_was_excluded(made, site):
    rounds = read_rounds(made.coordinator / "ledger.sqlite")
    Standing.of("south", 1, rounds).write(site / STANDING_FILE)
    page = Visitor(site).get("sites/north/standing").text
    assert f"Trust {rounds[-1].trust['south']:.2f}" in page
    assert f"3 {rounds[-1].excluded['south']}".lower() in page.lower()


def test_a_site_without_a_model_has_no_standing_yet(site):
    assert "Standing not known yet" in Visitor(site).get("sites/north/standing").text


def test_a_promoted_model_keeps_its_figures_and_its_caveat_and_says_that_nothing_uses_it(site):
    store, caveat = ModelStore(site), "little better than guessing"
    store.add(rule_model(), 12, Comparison(candidate=Figures(rows=50, recall=0.0432, false_positive_rate=0)))
    assert caveat in command("model", "promote", site)
    assert caveat in command("model", "list", site)
    card = Visitor(site).get("sites/north/models").text.partition("Every model")[0]
    assert re.search(f"Model 3 is active No detector is running.* Attacks caught 4.32% .*{caveat}", card)


@pytest.mark.parametrize(
    ("party", "file", "path"),
    [
        ("coordinator", "ledger.sqlite", "ledger"),
        ("coordinator", "campaigns.json", "campaigns"),
        ("north", "state/state.sqlite", "sites/north/incidents"),
        ("north", "state/indicators.json", "sites/north/indicators"),
        ("north", "models/store.json", "sites/north/models"),
    ],
)
def test_a_damaged_file_is_named(made, tmp_path, party, file, path):
    folder = shutil.copytree(made.folder / party, tmp_path / party, symlinks=True)
    (folder / file).write_text("damaged" * 100)
    page = Visitor(folder).get(path)
    assert (page.status, str(folder / file) in page.text) == (409, True)
