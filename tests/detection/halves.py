"""Traffic that an upgrade cuts in two. Neither half alone shows a sweep, a beacon or a tunnel.

`stored/state-2-recent` is what a release with format version 2 made of the first half. Never remake it.
"""

from tests.detection.office import Conn, browsing, calls, clock, line, outside, write_lookups
from tests.detection.support import HEADER, HOUR

SWEEPER, CALLER, TUNNELLER, REGULAR, REPORTED = (f"10.0.0.{n}" for n in range(31, 36))
CUT = 9 * 24 * HOUR + 12 * HOUR

SWEEP = [Conn(CUT + (n - 25) * 60, SWEEPER, outside(n), 23, state="S0") for n in range(50)]
BEACON = calls([CUT + (n - 6.5) * 4000 + n % 3 * 200 for n in range(14)], src=CALLER, port=4444)
TUNNEL = [
    (CUT + (n - 70) * 5, TUNNELLER, f"{(n + 9) * 7**60:052x}.t.example.com", "NOERROR") for n in range(140)
]
# One host used this service nine days before, and calls it by the clock after the upgrade.
EARLY_USE = calls([HOUR], "192.0.2.80", REGULAR)
POLLING = calls(clock(600, 8, 0.3, CUT), "192.0.2.80", REGULAR)
# This one has an incident before the upgrade, and goes on.
GOING_ON = calls(clock(300, 8, 0.3, CUT - 4 * HOUR), "198.51.100.66", REPORTED)
OFFICE = [conn._replace(at=conn.at * 10) for conn in browsing(25)[::5]]


def write_half(folder, later):
    """Write one half of the traffic. Its bytes are the same at every call."""
    conns = sorted([*OFFICE, *SWEEP, *BEACON, *EARLY_USE, *POLLING, *GOING_ON])
    lines = [line(conn, serial) for serial, conn in enumerate(conns) if (conn.at >= CUT) == later]
    folder.mkdir(exist_ok=True)
    log, names = (folder / f"{kind}.0{later:d}.log" for kind in ("conn", "dns"))
    log.write_text(HEADER + "".join(lines))
    return [log, write_lookups(names, [one for one in TUNNEL if (one[0] >= CUT) == later])]
