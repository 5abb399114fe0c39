"""Real infections, each replayed at three sites. This shows what is shared, and not how often names recur."""

import pytest

from fedids.detection.run import detect
from fedids.intelligence.feeds.matching import Watchlists
from fedids.intelligence.gain_report import read_gain


@pytest.mark.parametrize(
    ("capture", "host", "names"),
    [
        ("mta-2021-09-02-hancitor-cs", "10.0.0.113", {"asinvotheir.com"}),
        ("mta-2022-10-31-icedid-cs", "172.16.0.153", {"airsaintol.beauty", "clouditsoft.com"}),
    ],
)
def test_only_the_attackers_names_are_shared_and_a_third_site_is_warned_sooner(
    world, shared, capture, host, names
):
    logs, west = shared / "modern" / capture, world.state("west")
    for site in ("north", "east"):
        found = detect(None, logs, state=world.state(site)).incidents
    world.now = min(one.first for one in found).timestamp() - 60
    world.exchange()
    assert {one.subject for one in world.listed()} == names
    warned = detect(None, logs, state=west, watchlist=Watchlists((), west, lambda: world.now)).incidents
    assert {one.host for one in warned if one.severity != "low"} == {host}
    (gained,) = read_gain(west).hosts
    assert (gained.host, gained.source, gained.minutes_sooner >= 10) == (host, "listing", True)
