"""An analyst's work in headless Chromium, against the real command."""

import shutil
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from fedids.deployment.model_store import ModelStore
from fedids.detection.run import detect
from fedids.intelligence.verdicts import label_of
from fedids.models.file import load_model
from tests.console.command import console_on
from tests.console.support import HOSTILE, incidents_in
from tests.detection.support import DAY, chat, rule_model, write_log
from tests.intelligence.support import SCANNER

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
    follow(tab, "Botnet traffic from 10.0.7.7")
    expect(tab.get_by_role("cell", name="irc", exact=True)).to_be_visible()
    tab.get_by_label("Reason").press_sequentially("the fun chat")
    press(tab, "Suppress")
    expect(tab.get_by_role("status")).to_contain_text("the fun chat")
    assert incidents_in(site)["10.0.7.7"].verdict is None, "typing in a field is no shortcut"
    press(tab, "False alarm")
    expect(tab.get_by_text("Marked as a false alarm")).to_be_visible()

    follow(tab, "Incidents")
    tab.get_by_label("Family").select_option("scan")
    press(tab, "Filter")
    expect(tab.locator("a.row")).to_have_text([f"Scan from {SCANNER}"])
    follow(tab, f"Scan from {SCANNER}")
    tab.wait_for_url("**/incidents/*")
    tab.keyboard.press("t")
    expect(tab.get_by_text("Marked as a true attack")).to_be_visible()

    follow(tab, "Incidents")
    follow(tab, HOSTILE)
    expect(tab.get_by_role("heading", level=1)).to_have_text(f"Botnet traffic from {HOSTILE}")
    assert tab.locator("img").count() == 0
    labels = {host: label_of(site / "state", one.id) for host, one in incidents_in(site).items()}
    assert [labels[host] for host in ("10.0.7.7", SCANNER, HOSTILE)] == ["benign", "scan", None]


def test_promotion_and_rollback(tab, address, site):
    tab.goto(address)
    follow(tab, "Models")
    for button, number, model in (
        ("Promote model 2", 2, rule_model((2, 2))),
        ("Roll back to model 1", 1, rule_model()),
    ):
        press(tab, button)
        expect(tab.get_by_role("heading", name=f"Model {number} is active")).to_be_visible()
        assert load_model(ModelStore(site).active_path).hash == model.hash


def test_a_new_incident_appears_without_reloading(tab, address, site, tmp_path):
    tab.goto(address)
    log = write_log(tmp_path / "conn.log", [chat(time.time() - DAY, "10.0.7.99")])
    detect(rule_model(), log, state=site / "state")
    expect(tab.get_by_role("link", name="Botnet traffic from 10.0.7.99")).to_be_visible()


def test_another_local_page_can_link_to_the_console_and_cannot_post_to_it(tab, address, site):
    tab.goto(address)
    promote = tab.url.replace("incidents", "models/promote")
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
        expect(tab.get_by_text("Flows scored")).to_be_visible()
        # To a browser another port is the same site, so this form is sent with the cookie.
        tab.goto(f"http://127.0.0.1:{other.server_port}")
        press(tab, "Go")
        expect(tab.get_by_text("did not come from the console's own pages")).to_be_visible()
        other.shutdown()
    assert ModelStore(site).active().number == 1
