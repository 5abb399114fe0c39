"""Sites vouch for ordinary services, and a beacon to one is a step less severe elsewhere."""

from datetime import UTC, datetime

import pytest

from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.peers.vouches import VOUCHES_FILE, Vouch, Vouched, Vouches
from fedids.detection.run import detect
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.verdicts import give_verdict
from fedids.intelligence.vouching import vouched_here
from tests.detection.office import HOST, Conn, at_random, clock, found_in, write_conns
from tests.intelligence.support import DAY, HOUR, NOON, files_in, leaked

SERVICE, WEEK = "203.0.113.7", 7 * 24 * HOUR


def beacon(folder, state=None, port=4444, hours=8, start=0):
    calls = [Conn(at, HOST, SERVICE, port) for at in clock(100, hours, 0.3, start)]
    return found_in(folder, calls, hours=8, state=state)


def use(folder, state, start=-WEEK):
    """At no fixed times, until noon."""
    times = at_random(1200, (12 * HOUR - start) / HOUR)
    calls = [Conn(start + at, HOST, SERVICE, 4444, sent=200 + n * 7919 % 9000) for n, at in enumerate(times)]
    assert detect(None, write_conns(folder / "conn.log", calls), state=state).incidents == []


def vouch(state, port=4444, until=NOON + 2 * WEEK):
    expires = datetime.fromtimestamp(until, UTC)
    one = Vouch(address=SERVICE, port=port, established=("east", "north"), cleared=(), expires=expires)
    Vouched(services=(one,)).write(state / VOUCHES_FILE)
    return state


@pytest.mark.slow
def test_a_service_that_two_other_sites_vouch_for_lowers_a_beacon_one_step_and_says_so(world, tmp_path):
    def known(site):
        return Vouches(world.state(site)).of(SERVICE, 4444, world.now)

    use(tmp_path / "north", world.state("north"))
    (plain,) = beacon(tmp_path / "east", world.state("east"))
    give_verdict(world.state("east"), plain.id, "false")
    world.sharing["north"] = Sharing(vouch=True)
    world.exchange()
    assert known("west") is None, "east shares its sightings, and has not agreed to vouch"

    world.sharing |= {"east": Sharing(vouch=True), "south": Sharing(witnesses=3)}
    assert (world.exchange(), world.listed()) == ([], [])
    assert (known("north"), known("south")) == (None, None)
    (lowered,) = beacon(tmp_path / "west", world.state("west"))
    assert SEVERITIES.index(lowered.severity) == SEVERITIES.index(plain.severity) - 1
    assert (
        "one step lower because it is established at north, and analysts cleared it at east"
        in lowered.summary
    )
    carried = [message for tap in world.taps.values() for message in (*tap.heard, *tap.said)]
    assert leaked([SERVICE], [*carried, *files_in(world.centre)]) == []


def test_a_site_does_not_vouch_for_what_is_new_or_was_reported(tmp_path):
    use(tmp_path / "new", tmp_path / "new-state", start=-WEEK / 2)
    assert beacon(tmp_path / "bot", tmp_path / "bot-state", hours=7.5 * 24, start=-WEEK)
    for state in ("new-state", "bot-state"):
        assert not any(SERVICE in subject for subject in vouched_here(tmp_path / state, Exempt.of(()), NOON))


@pytest.mark.parametrize("other", [{"port": 443}, {"until": DAY}], ids=["another port", "expired"])
def test_a_vouch_holds_for_one_port_and_for_a_time(tmp_path, other):
    (found,) = beacon(tmp_path / "logs", vouch(tmp_path / "state", **other))
    assert (found.severity, "established" in found.summary) == ("high", False)


def test_a_vouch_never_silences_a_beacon_and_does_not_make_it_established(tmp_path):
    calls = [Conn(at, HOST, SERVICE) for at in clock(300, 7.5 * 24, 0.3, -WEEK)]
    plain = found_in(tmp_path / "logs", calls, hours=1)
    state = vouch(tmp_path / "state", 443)
    lowered = detect(None, tmp_path / "logs", state=state).incidents
    assert ({one.severity for one in plain}, {one.severity for one in lowered}) == ({"medium"}, {"low"})
    assert sum(one.count for one in lowered) == sum(one.count for one in plain)
    assert vouched_here(state, Exempt.of(()), NOON) == {}


def test_a_damaged_file_vouches_for_nothing_and_detection_goes_on(tmp_path, caplog):
    (vouch(tmp_path / "state") / VOUCHES_FILE).write_text("{")
    assert [one.severity for one in beacon(tmp_path / "logs", tmp_path / "state")] == ["high"]
    assert "is damaged" in caplog.text
