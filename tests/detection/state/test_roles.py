"""A role is earned slowly, and excuses only the work that goes with it."""

import pytest

from tests.detection.office import HOST, SERVER, Conn, calls, clock, found_in, inside, outside
from tests.detection.support import HOUR

pytestmark = pytest.mark.slow

LATER = 9 * HOUR

# Each takes the time at which its round begins, and the round's number.
SIGNS = {
    "mail server": lambda at, _: [Conn(at + n, inside(n), HOST, 587, 5000) for n in range(6)],
    "resolver": lambda at, _: [Conn(at + n, inside(n), HOST, 53, 60, 200, proto="udp") for n in range(6)],
    "recursive resolver": lambda at, _: [
        Conn(at + n / 10, HOST, outside(9000 + n), 53, 60, 200, proto="udp") for n in range(31)
    ],
    "peer": lambda at, round: [
        Conn(at + n / 10, HOST, outside(9000 + 26 * round + n), 10000 + 26 * round + n, proto="udp")
        for n in range(26)
    ],
    "gateway": lambda at, _: [
        Conn(at + n / 100, HOST, outside(9000 + n), sent=500 + 9 * n) for n in range(450)
    ],
}
ATTACKS = {
    "spam": ("bulk-mail", [Conn(LATER + n, HOST, outside(n), 25, 3000 + n) for n in range(3000)]),
    "queries": (
        "dns-volume",
        [Conn(LATER + n / 10, HOST, "10.0.0.53", 53, 60, 200, proto="udp") for n in range(25_000)],
    ),
    "sweep": ("sweep", [Conn(LATER + n / 5, HOST, outside(n), 23, state="S0") for n in range(5000)]),
    "search for peers": (
        "sweep",
        [Conn(LATER + n / 5, HOST, outside(n), 6881, state="S0") for n in range(2000)],
    ),
    "sweep at home": (
        "sweep",
        [Conn(LATER + n, HOST, f"10.2.0.{n + 1}", 3389, state="S0") for n in range(200)],
    ),
    "upload": ("upload", [Conn(LATER, HOST, SERVER, 40000, 2 * 10**10, 10**7, duration=1800)]),
    "beacon": ("beacon", calls(clock(600, 8, 0.3, LATER))),
}
OWN_WORK = {
    "mail server": "spam",
    "resolver": "queries",
    "recursive resolver": "queries",
    "peer": "search for peers",
    "gateway": "beacon",
}


def slowly(role):
    return [conn for round in range(8) for conn in SIGNS[role](round * 1.1 * HOUR, round)]


def is_named(folder, signs, attack):
    behaviour, conns = ATTACKS[attack]
    found = found_in(folder, [*signs, *conns])
    return any(
        item.detector == behaviour and item.strength >= 1
        for one in found
        if one.host == HOST
        for item in one.evidence
    )


@pytest.mark.parametrize("role", SIGNS)
def test_a_role_is_not_earned_in_seconds(role, tmp_path):
    assert is_named(tmp_path, SIGNS[role](LATER - 60, 0), OWN_WORK[role])


@pytest.mark.parametrize("role", SIGNS)
def test_nor_in_the_seconds_around_a_full_hour(role, tmp_path):
    signs = [*SIGNS[role](LATER - HOUR - 10, 0), *SIGNS[role](LATER - HOUR, 1)]
    assert is_named(tmp_path, signs, OWN_WORK[role])


@pytest.mark.parametrize("role", SIGNS)
def test_nor_by_calls_that_nobody_answers(role, tmp_path):
    signs = [conn._replace(state="S0") for conn in slowly(role)]
    assert is_named(tmp_path, signs, OWN_WORK[role])


@pytest.mark.parametrize("role", SIGNS)
def test_a_role_that_is_earned_over_hours_excuses_its_work(role, tmp_path):
    assert not is_named(tmp_path, slowly(role), OWN_WORK[role])


@pytest.mark.parametrize(
    ("role", "attack"),
    [
        (role, attack)
        for role in SIGNS
        for attack in ATTACKS
        if attack != OWN_WORK[role]
        # A mail server looks up every sender, and a gateway's clients may share files.
        and (role, attack) not in {("mail server", "queries"), ("gateway", "search for peers")}
    ],
)
def test_a_role_excuses_nothing_else(role, attack, tmp_path):
    assert is_named(tmp_path, slowly(role), attack)


@pytest.mark.parametrize(
    ("signs", "attack"),
    [
        ([Conn(LATER - 60, outside(9000), HOST, 25, 5000)], "spam"),
        (SIGNS["peer"](LATER - 60, 0), "sweep"),
        (SIGNS["peer"](LATER - 60, 0), "upload"),
    ],
    ids=["one mail, then spam", "a few peers, then a sweep", "a few peers, then an upload"],
)
def test_a_cheap_disguise_hides_nothing(signs, attack, tmp_path):
    assert is_named(tmp_path, signs, attack)
