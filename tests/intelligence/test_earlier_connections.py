"""What the federation shares is matched against the traffic that a site remembers."""

import re
import time

import pytest

from fedids.intelligence.exchange.sharing import Sharing
from tests.console.support import Visitor
from tests.detection.office import HOST
from tests.detection.support import DAY
from tests.intelligence.calls import NAME, Logs, infect, outline
from tests.intelligence.exchange.test_one_witness import SERVER, publish
from tests.intelligence.support import HOUR, SITES

pytestmark = pytest.mark.slow


def next_run(world):
    return Logs().call([3 * HOUR], "other.example", "198.51.100.1").at(world, "west")


def test_one_witness_gives_a_lead_and_a_listing_an_incident_each_once(world):
    world.sharing = dict.fromkeys(SITES, Sharing(share=True, one_witness=True))
    assert Logs().call([HOUR, 2 * HOUR], NAME, SERVER).at(world, "west") == []
    infect(world, "north")
    publish(world, NAME)
    world.exchange()
    (lead,) = next_run(world)
    assert (outline([lead]), lead.count) == ([(HOST, "lead", "medium")], 2)
    assert "found afterwards" in lead.summary
    publish(world, SERVER)
    world.exchange()
    assert next_run(world) == []
    Logs().bot(address="203.0.113.21").at(world, "east")
    world.exchange()
    (listed,) = next_run(world)
    assert (outline([listed]), listed.count) == ([(HOST, "indicator", "medium")], 2)
    assert "east and north reported it" in listed.summary


def test_the_indicators_page_lists_the_hosts_that_have_called_each_one(world):
    world.now = time.time()
    now = world.now - DAY
    Logs().call([now - 5 * HOUR], NAME, SERVER).at(world, "west")
    infect(world, start=now - 4 * HOUR)
    world.exchange()
    Logs().call([now], "other.example", SERVER).at(world, "west")
    page = Visitor(state := world.state("west")).get(f"sites/{state.name}/indicators")
    assert re.search(rf"{NAME} .* east, north {HOST} ", page.text), page.text
