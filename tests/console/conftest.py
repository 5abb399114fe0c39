"""The folders of a small federation, filled by the real roles, detector and model store."""

import re
import shutil
import time
from types import SimpleNamespace

import pytest

from fedids.deployment.folders import init
from fedids.deployment.models.store import Comparison, Figures, ModelStore, NewHost, Shadow
from fedids.detection.run import detect
from fedids.intelligence.exchange.sharing import Sharing
from tests.console.support import HOSTILE
from tests.detection.office import HOST, Conn, clock, found_in
from tests.detection.support import DAY, chat, flow, ordinary, rule_model, write_log
from tests.federation.toy import Toy, training
from tests.intelligence.support import SCANNER, SITES, record, world_in

FEDERATION = """
address = "127.0.0.1:8002"
keepers = ["core", "edge", "cable"]
sites = ["north", "east", "south", "west", "central"]
epsilon = 1.0
"""


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """South poisons a private training, and north and east meet one scanner."""
    folder = tmp_path_factory.mktemp("console")
    (folder / "federation.toml").write_text(FEDERATION)
    init(folder / "federation.toml", folder)
    for site in folder.glob("*/site.toml"):
        site.write_text(re.sub(r"(?m)^#? ?epsilon =.*", "epsilon = 1.0", site.read_text(), count=1))
    began = time.time() - DAY - 7200
    chats = [chat(began + 200), chat(began + 300, HOSTILE, uid=HOSTILE)]
    # It completes its connections, without which it would not be listed.
    sweep = [
        flow(began + 100 + n / 100, SCANNER, f"10.8.{n // 250}.{n % 250}", 22, packets=(4, 4))
        for n in range(300)
    ]
    log = write_log(folder / "conn.log", ordinary(1, began), sweep, chats)
    learners = {name: Toy(name, scale=-30 if name == "south" else 1) for name in (*SITES, "central")}
    with world_in(folder, learners) as world:
        world.now, world.centre = time.time(), folder / "coordinator"
        world.state = lambda site: folder / site / "state"
        world.sharing = dict.fromkeys(learners, Sharing(share=True, export_witnesses=2))
        world.federation.run(training(rounds=3, epsilon=1.0))
        for site in ("north", "east"):
            detect(rule_model(), log, state=world.state(site))
        world.exchange()
    for party in ("coordinator", "core"):
        shutil.copy(folder / "run/ledger.sqlite", folder / party)

    store, first = ModelStore(folder / "north"), Figures(rows=900, f1=0.912, false_positive_rate=0.0123)
    store.add(rule_model(), 5, Comparison(candidate=first))
    store.promote()
    gain = {"only": [["10.0.7.7", "Botnet"]], "sooner": [], "hosts_alone": 1}
    new = NewHost(host="10.0.7.7", severity="medium", reasons=(f"It calls {HOSTILE}.",))
    shadow, second = Shadow(hosts=(new,), count=1, unconfirmed=1), Figures(rows=900, f1=0.987)
    store.add(rule_model((2, 2)), 9, Comparison(candidate=second, active=first, gain=gain, shadow=shadow))
    return SimpleNamespace(folder=folder, coordinator=folder / "coordinator", north=folder / "north")


@pytest.fixture
def site(made, tmp_path):
    """A copy of north's folder, to change."""
    return shutil.copytree(made.north, tmp_path / "north", symlinks=True)


@pytest.fixture(scope="session")
def office(tmp_path_factory):
    """The state of a detector with no model. One host beacons, and an outsider guesses passwords at it."""
    folder = tmp_path_factory.mktemp("office")
    calls = [Conn(at, HOST, "203.0.113.13") for at in clock(30, hours=2, jitter=0.1)]
    guesses = [Conn(at, "198.51.100.9", HOST, 22, 1500, 2000) for at in clock(8, hours=0.5, jitter=0.5)]
    lookups = [(0, HOST, "cdn.updates.example", "NOERROR", "203.0.113.13")]
    found_in(folder / "logs", calls + guesses, lookups, hours=2, state=folder / "north")
    return folder / "north"


@pytest.fixture
def state(tmp_path):
    """An empty one, named so that its pages lie where the site's do."""
    record(tmp_path / "north")
    return tmp_path / "north"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium, which .ci/run installs")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, timeout=300_000)


@pytest.fixture
def tab(browser):
    """A script's error, or anything that the content security policy refuses, fails the test."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(30_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []
