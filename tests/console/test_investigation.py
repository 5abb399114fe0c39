"""From an alert to a decision in headless Chromium, against the real command. The traffic is synthetic."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from fedids.deployment.users import Users
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.store.database import Store
from tests.console.command import console_on
from tests.console.support import Visitor
from tests.detection.incidents.judged import Site, poller
from tests.detection.office import HOST, SERVER, calls, stored
from tests.intelligence.support import incident, record

pytestmark = pytest.mark.slow

PHONE = {"width": 375, "height": 667}
NAME = "cdn.updates.example"


@pytest.fixture(scope="module")
def outbreak(tmp_path_factory):
    """Two hosts beacon to one server, and a third has called it once."""
    site = Site(tmp_path_factory.mktemp("outbreak"))
    lookups = [(0, host, NAME, "NOERROR", SERVER) for host in (HOST, "10.0.0.8", "10.0.0.9")]
    site.day(*poller(), *poller(host="10.0.0.8"), *calls([5], src="10.0.0.9", port=4444), *lookups)
    return site.state


@pytest.fixture
def state(outbreak, tmp_path):
    return shutil.copytree(outbreak, tmp_path / "north")


def settled(tab):
    expect(tab.locator("html")).not_to_have_attribute("aria-busy", "true")


def test_by_keyboard_on_a_phone_from_the_hosts_to_a_peers_hosts_a_verdict_and_an_export(tab, state):
    pressed = []

    def press(*keys):
        for key in keys:
            pressed.append(key)
            tab.keyboard.press(key)
            settled(tab)
        assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    tab.set_viewport_size(PHONE)
    with console_on(state) as address:
        tab.goto(address)
        press("Tab", "Enter")
        expect(tab.get_by_role("heading", level=1)).to_contain_text("Outbreak on 2 hosts")
        press("p")
        expect(tab.get_by_role("link", name="10.0.0.9").first).to_be_visible()
        press("b", "t")
        expect(tab.get_by_role("status")).to_have_text("Marked as true: 2 incidents.")
        with tab.expect_download() as download:
            press("e")
        page = download.value.path().read_text()
    assert len(pressed) < 10
    assert [one.verdict for one in stored(state)] == ["true", "true"]
    assert ("10.0.0.8" in page, "marked it a true attack" in page) == (True, True)


def test_two_people_an_ended_session_and_a_double_enter_lose_nothing(tab, state):
    users, id = Users(state), stored(state)[0].id
    password = users.add("ana", "administrator", "test")
    users.add("ben", "analyst", "test")

    def sign_in(page):
        page.get_by_label("Name").fill("ana")
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Hosts")

    with console_on(state) as address:
        tab.goto(address)
        sign_in(tab)
        tab.goto(tab.url.replace("hosts", f"incidents/{id}"))
        with Store(state) as store:
            Triage(store, "ben").assign(id, "ben")
        expect(tab.locator(".history")).to_contain_text("ben assigned it to")
        tab.get_by_label("Assignee").select_option("ana")
        tab.get_by_role("button", name="Assign").click()
        expect(tab.get_by_role("alert")).to_contain_text("not stored, because ben assigned it to ben")

        tab.context.clear_cookies()
        tab.get_by_label("Comment").fill("an hour of notes")
        tab.get_by_role("button", name="Comment").click()
        with tab.expect_popup() as other:
            tab.get_by_role("link", name="Sign in again").click()
        sign_in(other.value)
        tab.get_by_role("button", name="Comment").click()
        expect(tab.locator("blockquote")).to_have_text("an hour of notes")

        tab.get_by_role("link", name="Users").click()
        tab.get_by_label("Name").fill("cleo")
        tab.evaluate("() => [1, 2].forEach(() => document.querySelector('[value=add]').click())")
        settled(tab)
        assert users.signing_in("cleo", tab.locator("pre").inner_text())
        expect(tab.get_by_role("alert")).to_have_count(0)


def test_a_filter_leaves_the_focus_on_the_list_and_the_bulk_bar_shows_the_ticked_row(tab, state):
    record(state, *(incident(f"10.5.0.{n}") for n in range(20)))
    tab.set_viewport_size(PHONE)
    with console_on(state) as address:
        tab.goto(address)
        tab.keyboard.press("/")
        tab.keyboard.type("10.5.0")
        tab.keyboard.press("Enter")
        expect(tab.locator("a.row").first).to_be_focused()
        tab.keyboard.press("j")
        expect(tab.locator("a.row").nth(1)).to_be_focused()
        for count, row in enumerate(tab.locator("tbody tr").all()[5:7], 1):
            row.evaluate("row => row.scrollIntoView({block: 'end'})" if count == 1 else "row => 0")
            row.get_by_role("checkbox").press("Space")
            expect(tab.locator(".bulk output")).to_have_text(f"{count} chosen")
            place = row.bounding_box()
            assert 0 <= place["y"] < place["y"] + place["height"] <= tab.locator(".bulk").bounding_box()["y"]


@pytest.mark.parametrize(
    "text",
    [
        f"{SERVER}:4444",
        f"{NAME} at {SERVER}:4444",
        "203.0.113[.]13",
        "203.0.113",
        "UPDATES",
        f"{SERVER} port 4444",
        f"a1b2.{NAME}",
        "dn.upd",
        "id",
        "case",
    ],
)
def test_the_lists_search_takes_what_pages_print(state, text):
    record(state, other := incident("10.5.0.1"))
    one = next(one for one in stored(state) if one.host == HOST)
    text = {"id": one.id[:8].upper(), "case": one.case}.get(text, text)
    visitor = Visitor(state)
    page = visitor.get("sites/north/incidents", host=text)
    assert (one.id in page.html, other.id in page.html) == (True, False)
    found = visitor.get("sites/north/search", text=text)
    assert (found.status, HOST in found.text, "10.5.0.1" in found.text) == (200, True, False)


def test_every_host_peer_and_name_on_a_page_links_to_its_own_page(state):
    visitor = Visitor(state)
    visitor.post(f"sites/north/incidents/{stored(state)[0].id}/suppress", days=1, reason="ours")
    pages = {
        path: page for path, page in visitor.tour().items() if "h1" in page.tags and "/export/" not in path
    }
    assert sum("/cases" in path for path in pages) == 2
    for path, page in pages.items():
        linked = {link.partition("address=")[2].partition("&")[0] for link in page.links}
        for end in set(re.findall(rf"10\.0\.0\.\d|{SERVER}|{NAME}", page.text)):
            # A peer with a name is linked by that.
            assert {end, NAME if end == SERVER else end, f"%2A.{end}"} & linked or end in page.url, (
                path,
                end,
            )
