"""The page of an address shows what the detector remembers of it. The traffic is synthetic."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest

from fedids.core.text import printable
from fedids.detection.run import detect
from tests.console.support import HOSTILE, Page, Visitor
from tests.detection.detectors.test_peers import RARE, Site
from tests.detection.office import HOST, SERVER, Conn, calls, clock, inside, outside, stored, write_lookups

PAGE = "sites/north/host"


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    """One host beacons to a name, and sixty others call the same address once."""
    folder = tmp_path_factory.mktemp("remembering")
    site = Site().call(clock(290, 6, 0.2), server_name=RARE, resolved=RARE, conn={"port": 4444})
    site.conns += [Conn(100 + n, inside(n), SERVER, sent=1000 * n) for n in range(1, 61)]
    site.conns += [*calls([9], "10.0.0.80", port=445), *calls([9], HOST, outside(1), port=22)]
    site.conns += [Conn(9, HOSTILE, HOST)]
    logs = [
        *site.write(folder).values(),
        write_lookups(folder / "odd.log", [(9, HOST, f"{HOSTILE}.example", "NXDOMAIN")]),
    ]
    detect(None, logs, state=folder / "north")
    return folder / "north"


def items_in(page):
    """Give the address or name that each row of conversations leads to."""
    links = re.findall(r'<a class="mono" data-item[^>]*href="([^"]*)"', page.html)
    return [parse_qs(urlsplit(link).query)["address"][0] for link in links]


@pytest.mark.slow
def test_a_peers_page_begins_at_its_hosts_and_says_why_each_was_reported_or_not(remembering):
    visitor = Visitor(remembering)
    page = visitor.get(PAGE, address=SERVER)
    assert "61 hosts have called it" in page.text
    assert items_in(page) == [HOST, *map(inside, range(60, 11, -1))]
    assert re.search(rf'data-start href="[^"]*address={HOST}"', page.html)
    (beacon,) = (one for one in stored(remembering) if one.family == "botnet")
    assert f'/incidents/{beacon.id}">Reported: beacon<' in page.html
    assert page.text.count("Too few calls to show a rhythm") == 49
    assert "remembers traffic since 2023-11-14 23:59 UTC" in page.text
    second = Page(visitor.client.get(next(link for link in page.links if "page=2" in link)))
    assert items_in(second) == [*map(inside, range(11, 0, -1))]
    assert items_in(visitor.get(PAGE, address=SERVER, show="to", page=99)) == items_in(second)
    assert items_in(visitor.get(PAGE, address=SERVER, show="to", sort="first"))[:2] == [HOST, inside(1)]
    assert set(items_in(visitor.get(PAGE, address="*.rare.example"))) == {HOST}


def test_a_hosts_page_has_its_outbound_internal_and_inbound_traffic_and_its_lookups(remembering):
    visitor = Visitor(remembering)
    page = visitor.get(PAGE, address=HOST)
    assert (items_in(page)[0], "Timeline" in page.text) == (RARE, True)
    assert {outside(1), HOSTILE} <= set(items_in(page))
    assert "10.0.0.80" in items_in(visitor.get(PAGE, address=HOST, show="from", sort="first"))
    lookups = visitor.get(PAGE, address=HOST, show="lookups", sort="first")
    assert printable(f"{HOSTILE.lower()}.example") in items_in(lookups)
    assert "img" not in (*page.tags, *lookups.tags, *visitor.get(PAGE, address=HOSTILE).tags)


def test_a_page_tells_no_traffic_from_no_memory(remembering, state):
    assert "No remembered conversation" in Visitor(remembering).get(PAGE, address="192.0.2.1").text
    unaware = Visitor(state).get(PAGE, address="192.0.2.1").text
    assert ("remembers no traffic yet" in unaware, "No remembered conversation" in unaware) == (True, False)
