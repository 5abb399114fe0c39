"""An analyst's work in headless Chromium, against the real command."""

import re
import shutil
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from fedids.deployment.models.store import ModelStore
from fedids.deployment.users import Users
from fedids.detection.run import detect
from fedids.intelligence.verdicts import give_verdict, label_of
from fedids.models.file import load_model
from tests.console.command import console_on
from tests.console.support import HOSTILE, Visitor, history_in, incidents_in
from tests.detection.support import DAY, chat, rule_model, write_log
from tests.intelligence.support import NOON, SCANNER, incident, record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(made, tmp_path_factory):
    return shutil.copytree(made.north, tmp_path_factory.mktemp("browser") / "north", symlinks=True)


@pytest.fixture(scope="module")
def address(browser, site):
    with console_on(site) as printed:
        yield printed


def press(tab, name):
    tab.get_by_role("button", name=name).click()


def follow(tab, name):
    tab.get_by_role("link", name=name).first.click()


def test_triage(tab, address, site):
    tab.goto(address)
    assert "token" not in tab.url
    follow(tab, "Incidents")
    follow(tab, "Botnet traffic from 10.0.7.7")
    expect(tab.get_by_role("cell", name="irc", exact=True)).to_be_visible()
    tab.get_by_label("Reason").press_sequentially("the fun chat")
    press(tab, "Suppress")
    expect(tab.get_by_role("status")).to_contain_text("The fun chat")
    assert incidents_in(site)["10.0.7.7"].verdict is None, "typing in a field is no shortcut"
    press(tab, "False alarm")
    expect(tab.get_by_text("Marked as a false alarm")).to_be_visible()

    follow(tab, "Incidents")
    tab.get_by_label("Family").select_option("scan")
    press(tab, "Filter")
    expect(tab.locator("a.row")).to_have_text([f"Scan from {SCANNER}"])
    follow(tab, f"Scan from {SCANNER}")
    tab.keyboard.press("t")
    expect(tab.get_by_text("Marked as a true attack")).to_be_visible()

    follow(tab, "Incidents")
    follow(tab, HOSTILE)
    expect(tab.get_by_role("heading", level=1)).to_have_text(f"Botnet traffic from {HOSTILE}")
    assert tab.locator("img").count() == 0
    labels = {host: label_of(site / "state", one.id) for host, one in incidents_in(site).items()}
    assert [labels[host] for host in ("10.0.7.7", SCANNER, HOSTILE)] == ["benign", "scan", None]


# Every answer takes a third of a second, as on a busy machine.
SLOW = """const fetchNow = fetch;
window.fetch = (...what) => new Promise((go) => setTimeout(go, 300)).then(() => fetchNow(...what));"""


def test_keys_take_effect_in_order_while_answers_are_slow(tab, address, site):
    made = [incident(f"10.5.0.{n}", "dos", last=NOON - n) for n in range(5)]
    record(site / "state", *made)

    def verdicts():
        expect(tab.locator("html")).to_have_attribute("aria-busy", "false")
        return [incidents_in(site)[one.host].verdict for one in made]

    tab.add_init_script(SLOW)
    tab.goto(address)
    tab.goto(tab.url.replace("hosts", "incidents?host=10.5.0.0/24"))
    follow(tab, made[0].title)
    tab.keyboard.type("tnnf")
    assert verdicts() == ["true", None, "false", None, None]
    follow(tab, "Next open")
    tab.get_by_label("Comment").press_sequentially("words that outlast their page", delay=30)
    assert verdicts() == ["true", None, "false", None, None]
    press(tab, "True attack")
    tab.get_by_label("Comment").press_sequentially("a fun nuff test", delay=60)
    assert verdicts() == ["true", None, "false", "true", None]
    expect(tab.get_by_label("Comment")).to_have_value("a fun nuff test")

    follow(tab, "Next open")
    expect(tab.get_by_role("heading", level=1)).to_have_text(made[4].title)
    give_verdict(site / "state", made[4].id, "true", author="ana")
    tab.keyboard.type("fn")
    assert verdicts()[4] == "true"
    expect(tab.get_by_role("alert")).to_contain_text("ana marked it a true attack")
    tab.keyboard.type("nf")
    assert verdicts() == ["true", None, "false", "true", "true"]
    expect(tab.get_by_role("status")).to_contain_text("That was the last")

    tab.get_by_role("searchbox").fill("10.5.0.9")
    press(tab, "Filter")
    expect(tab.get_by_text("No incident matches")).to_be_visible()
    tab.go_back()
    expect(tab.locator("a.row")).to_have_text([made[1].title])
    expect(tab.get_by_role("searchbox")).to_have_value("10.5.0.0/24")


def test_a_team_member_signs_in_and_works_on_a_phone(tab, office, tmp_path):
    state = shutil.copytree(office, tmp_path / "north")
    password = Users(state).add("ana", "administrator", "test")
    tab.set_viewport_size({"width": 390, "height": 800})
    with console_on(state) as address:
        tab.goto(address)
        tab.get_by_label("Name").fill("Ana")
        tab.get_by_label("Password").fill(password)
        press(tab, "Sign in")
        follow(tab, "Incidents")
        row = tab.locator("tbody tr", has_text="Beacon")
        for part in ("Target", "Last seen"):
            expect(row.locator(f"[data-label='{part}']")).to_be_visible()
        expect(row.get_by_text("open", exact=True)).to_be_visible()
        row.get_by_role("checkbox").check()
        tab.get_by_label("Reason").fill("long" * 100)
        press(tab, "Suppress")
        press(tab, "Yes, I mean that")
        follow(tab, "Beacon")
        tab.locator("#reason").fill("our updates")
        press(tab, "Suppress")
        follow(tab, "Suppressions")
        for width in (1300, 390):
            tab.set_viewport_size({"width": width, "height": 1200})
            expect(tab.get_by_role("button", name="Remove").last).to_be_in_viewport(ratio=1)
        tab.get_by_role("button", name="Remove").first.dblclick(delay=200)
        follow(tab, "Indicators")
        tab.get_by_label("Address, network or name").fill("203.0.113.66/2")
        press(tab, "Allow")
        press(tab, "Yes, I mean that")
        expect(tab.get_by_role("cell", name="192.0.0.0/2")).to_be_visible()
        press(tab, "Sign out")
        expect(tab.get_by_label("Password")).to_be_visible()
    events = [(change.author, change.event) for change in history_in(state)]
    assert events == [("ana", event) for event in ("suppressed", "suppressed", "unsuppressed", "allowed")]


def test_promotion_and_rollback(tab, address, site):
    tab.goto(address)
    follow(tab, "Models")
    for button, number, model in (
        ("Promote model 2", 2, rule_model((2, 2))),
        ("Roll back to model 1", 1, rule_model()),
    ):
        tab.get_by_role("button", name=button).dblclick(delay=100)
        expect(tab.get_by_role("heading", name=f"Model {number} is active")).to_be_visible()
        assert load_model(ModelStore(site).active_path).hash == model.hash


def test_a_new_incident_appears_without_reloading(tab, address, site, tmp_path):
    tab.goto(address)
    log = write_log(tmp_path / "conn.log", [chat(time.time() - DAY, "10.0.7.99")])
    detect(rule_model(), log, state=site / "state")
    expect(tab.get_by_role("link", name="10.0.7.99")).to_be_visible()


def test_another_local_page_can_link_to_the_console_and_cannot_post_to_it(tab, address, site):
    tab.goto(address)
    promote = tab.url.replace("hosts", "models/promote")
    tab.context.clear_cookies()
    html = f'<a href="{address}">Open</a><form method=post action="{promote}"><button name=number value=2>Go'

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        Thread(target=other.serve_forever, daemon=True).start()
        tab.goto(f"http://localhost:{other.server_port}")
        follow(tab, "Open")
        follow(tab, "Health")
        expect(tab.get_by_text("Flows examined")).to_be_visible()
        # To a browser another port is the same site, so this form is sent with the cookie.
        tab.goto(f"http://127.0.0.1:{other.server_port}")
        press(tab, "Go")
        expect(tab.get_by_text("did not come from the console's own pages")).to_be_visible()
        other.shutdown()
    assert ModelStore(site).active().number == 1


@pytest.mark.parametrize("party", ["north", "coordinator"])
def test_no_page_is_wider_than_a_phone_or_spills_out_of_its_cards(tab, made, party):
    """The pages are set into the tab, which spares a process."""
    visitor = Visitor(made.folder / party)
    style = visitor.client.get(f"{visitor.guard.root}/console.css").text
    spills = """[document.documentElement, ...document.querySelectorAll(".card:not(.scroll)")]
        .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.textContent.slice(0, 80))"""
    for path, page in visitor.tour().items():
        if "h1" in page.tags:
            own = "" if "/export/" in path else f"<style>{style}</style>"  # an export has its own
            tab.set_content(re.sub("<link.*|<script.*", "", page.html) + own)
            for width in (390, 1200):
                tab.set_viewport_size({"width": width, "height": 800})
                assert tab.evaluate(spills) == [], (path, width)
