"""Publishing an indicator with one witness, through the console and the commands, and the gain of it."""

import json
import time

import pytest

from fedids.cli.main import app
from fedids.core.errors import FedidsError
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.publishing import publish
from tests.console.support import HOSTILE, Visitor, history_in, opt_in
from tests.detection.office import HOST
from tests.detection.support import DAY
from tests.intelligence.calls import NAME, Logs
from tests.intelligence.support import SITES, world_in

SERVER, AT = "203.0.113.99", "sites/north"


@pytest.fixture
def run(capsys):
    def call(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return call


def test_an_analyst_is_told_that_publishing_names_the_site(site):
    visitor, form = Visitor(site), {"subject": SERVER, "reason": HOSTILE}
    assert "has not opted in" in visitor.post(f"{AT}/published", **form, confirmed=True).text
    opt_in(site)
    analyst = visitor.colleague("anna")
    asked = analyst.post(f"{AT}/published", **form)
    assert (asked.status, "names this site" in asked.text) == (409, True)
    page = analyst.post(f"{AT}/published", **form, confirmed=True)
    assert (HOSTILE in page.text, "img" in page.tags) == (True, False)
    assert "may publish 9 more today" in page.text
    assert HOSTILE not in analyst.post(f"{AT}/published/withdraw", subject=SERVER).text
    assert [one.author for one in history_in(site / "state")[-2:]] == ["anna", "anna"]


def test_the_commands_publish_list_and_withdraw(site, run):
    opt_in(site)
    command = "indicators", "publish", site, SERVER, "--reason", "a loader"
    with pytest.raises(FedidsError, match=r"names this site.*--yes"):
        run(*command)
    assert "sees that this site published it" in run(*command, "--yes")
    assert [one["subject"] for one in json.loads(run("indicators", "published", site, "--json"))] == [SERVER]
    run("indicators", "withdraw", site, SERVER)
    assert SERVER not in run("indicators", "published", site)


@pytest.mark.slow
def test_another_site_shows_the_indicator_its_lead_and_the_gain_as_text(run, tmp_path):
    with world_in(tmp_path / "world") as world:
        world.now, world.sharing = time.time(), dict.fromkeys(SITES, Sharing(one_witness=True))
        publish(world.state("north"), world.sharing["north"], SERVER, f"{HOSTILE}\x1b[2J", confirmed=True)
        world.exchange()
        (lead,) = Logs().call([world.now - DAY + 60], NAME, SERVER).at(world, "west")
    west = world.state("west")
    listed, gained = run("indicators", "list", west), run("gain", west)
    assert ("north alone" in listed, "\x1b" in listed + run("incidents", "hosts", west)) == (True, False)
    assert "named 1 home host that this site's own detectors have not named" in gained
    assert [one["incident"] for one in json.loads(run("gain", west, "--json"))["hosts"]] == [lead.id]
    pages = Visitor(west).tour()
    assert {(page.status, "img" in page.tags) for page in pages.values() if "h1" in page.tags} == {
        (200, False)
    }
    assert HOSTILE in pages["/sites/west/indicators"].text
    assert HOST in pages["/sites/west/gain"].text
