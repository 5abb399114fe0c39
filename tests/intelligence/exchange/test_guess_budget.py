"""One keeper's quota bounds the guesses at a site's tokens, whichever keepers the coordinator names."""

import pytest

from fedids.core.records import Refused
from fedids.intelligence.exchange.committee import Committee
from fedids.intelligence.exchange.correlator import _collect
from fedids.intelligence.exchange.messages import DrawKey, KeyDeal, Sightings, day_of
from tests.federation.rig import approved
from tests.intelligence.support import DAY, HOUR, SCANNER, SITES, attack

pytestmark = pytest.mark.slow

CORE, EDGE, CABLE = "keeper-core", "keeper-edge", "keeper-cable"


def dealt(world, made):
    coordinator = world.federation.coordinator
    members = tuple(coordinator.chain.members.sites.values())
    request = DrawKey(credential=coordinator.credential("south"), members=members, made=int(made))
    return coordinator.ask({"south": request}).messages["south"].signed


def tokens_under(world, deal, *names, day=None):
    """North's tokens for a coordinator that names these keepers, or its reason for giving none."""
    coordinator = world.federation.coordinator
    committee = Committee(coordinator, day or day_of(deal.read(KeyDeal).made), {}, {})
    committee.keys = {name: committee.keys[name] for name in names}
    answers, _ = _collect(coordinator, deal, committee, ["north"], {})
    if "north" in answers.refusals:
        return answers.refusals["north"].reason
    return [sighting.token for sighting in answers.of(Sightings)["north"].sightings]


@pytest.mark.parametrize("between", [(), (CORE, EDGE, CABLE)], ids=["at once", "by way of all three"])
def test_a_site_shows_no_tokens_under_a_second_pair_of_keepers(world, between):
    """With the core's key in hand, each pair would give a league the whole quota of its other keeper."""
    world.see("north")
    assert len(tokens_under(world, dealt(world, world.now), CORE, EDGE)) == 1
    if between:
        assert len(tokens_under(world, dealt(world, world.now), *between)) == 1
    assert "a part in all of the day's" in tokens_under(world, dealt(world, world.now), CORE, CABLE)
    world.now += 24 * HOUR
    world.see("north")
    assert len(tokens_under(world, dealt(world, world.now), CORE, CABLE)) == 1


def test_yesterdays_key_does_not_make_a_site_forget_its_keepers(world):
    world.now = DAY + 24 * HOUR + 60
    world.see("north")
    yesterdays, todays = dealt(world, world.now - 120), dealt(world, world.now)
    assert len(tokens_under(world, todays, CORE, EDGE)) == 1
    assert "a later day's key" in tokens_under(world, yesterdays, CORE, EDGE, day=day_of(world.now))
    assert "a part in all of the day's" in tokens_under(world, todays, CORE, CABLE)


@pytest.mark.parametrize("new_key", [False, True])
def test_keepers_that_are_down_in_turn_pause_the_exchange_and_unlist_nothing(world, new_key):
    federation, parties = world.federation, world.federation.transport.parties
    world.see("north east")
    del parties[CABLE]
    world.exchange()
    parties |= world.taps
    if new_key:
        federation.coordinator.amend(
            approved(federation, "revoke", federation.sites[SITES[2]].identity.public)
        )
    del parties[EDGE]
    with pytest.raises(Refused, match="not left out earlier today"):
        world.exchange()
    assert [one.address for one in world.listed()] == [SCANNER]
    parties |= world.taps
    world.see("north east", attack("203.0.113.1"))
    world.exchange()
    assert len(world.listed()) == 2
