"""The compiled loops check no index, so values that no sensor should write must be harmless."""

import random

import pytest

from fedids.detection.run import detect
from fedids.detection.store.database import Store
from tests.detection.support import DAY, HEADER

pytestmark = pytest.mark.slow

TIMES = (0, 1, 1e-3, DAY, DAY + 1, DAY + 700, DAY + 86400, 4e9, 2e11)
ADDRESSES = ("10.0.0.1", "10.0.0.255", "203.0.113.1", "2001:db8::1", "fd00::1", "0.0.0.0", "host-1", "-")
PORTS = ("-", 0, 8, 21, 22, 25, 53, 445, 4444, 65535)
FIGURES = ("-", 0, 1, 60, 900, 1e5, 1e10, 1e18, 1e30)


def odd_line(dice, number):
    ends = [dice.choice(choices) for choices in (ADDRESSES, PORTS, ADDRESSES, PORTS)]
    start = dice.choice(TIMES) + dice.choice((0, number, 60 * number))
    duration = dice.choice(("-", 0, 0.5, 0.5, 4e4, 1e9, 1e15))
    cells = [
        f"{start:.6f}",
        f"C{number}",
        *ends,
        dice.choice(("tcp", "tcp", "udp", "icmp", "-")),
        "-",
        duration,
    ]
    cells += [0, 0, dice.choice(("SF", "S0", "REJ", "OTH", "-")), 0, "Sh", *dice.choices(FIGURES, k=4)]
    return "\t".join(map(str, cells)) + "\n"


@pytest.mark.parametrize("seed", range(3))
def test_absurd_times_and_figures_neither_stop_a_run_nor_damage_its_state(seed, model, tmp_path):
    dice = random.Random(seed)
    for number, scorer in enumerate((None, model, None)):
        lines = [odd_line(dice, n) for n in range(3000)]
        (tmp_path / f"{number}.log").write_text(HEADER + "".join(lines))
        summary = detect(scorer, tmp_path / f"{number}.log", state=tmp_path / "state", to=tmp_path / "alerts")
        assert summary.counts.rows + summary.counts.rejected == len(lines)
    with Store(tmp_path / "state") as store:
        found = store.incidents(limit=-1)
    assert found
    assert all(one.first <= one.last and one.summary for one in found)
