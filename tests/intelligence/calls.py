"""Synthetic logs of hosts that call names, for the sites of a `World`."""

from functools import cache
from itertools import count

from fedids.detection.peers.lists import warning_list
from fedids.detection.run import detect
from fedids.intelligence.feeds.matching import Watchlists
from tests.detection.office import HOST, Conn, at_random, clock, write_claims, write_conns, write_lookups
from tests.detection.support import HOUR

NAME, CLIENT, BROWSER = (
    "gate.c2.example",
    "e7d705a3286e19ea42f587b344ee6865",
    "t13d1516h2_8daaf6152771_02713d6af862",
)
ELSEWHERE, LATER, WEEK = "198.51.100.44", 13 * HOUR, 7 * 24 * HOUR
OFFICE = [f"10.0.1.{number}" for number in (1, 2, 3)]
_PORTS, _RUNS = count(), count()


class Logs:
    def __init__(self):
        self.conns, self.lookups, self.claims = [], [], []

    def call(self, times, name, address, *, host=HOST, asked=True, client=None, plain=False, port=443):
        """`asked` is the name whose lookup gives the address: by default the one that the host claims."""
        for at in times:
            conn = Conn(at, host, address, port, src_port=2000 + next(_PORTS) % 60_000)
            self.conns.append(conn)
            if asked:
                self.lookups.append((at - 0.1, host, name if asked is True else asked, "NOERROR", address))
            fields = {"method": "GET", "host": name, "uri": "/"} if plain else {"server_name": name}
            kind = "ja4" if client and "_" in client else "ja3"
            self.claims.append((conn, fields | ({kind: client} if client else {})))
        return self

    def bot(self, name=NAME, address="203.0.113.13", start=0, **options):
        """It calls by the clock on an unusual port, which is strong evidence."""
        return self.call(clock(100, 3, 0.1, start), name, address, **{"port": 4444, **options})

    def write(self, folder):
        write_conns(folder / "conn.log", self.conns)
        write_lookups(folder / "dns.log", sorted(self.lookups))
        write_claims(folder / "claims.log", self.claims)
        return folder

    def at(self, world, site, feeds=(), model=None):
        """The new and grown incidents of that site's detector."""
        folder, state = self.write(world.folder / f"logs-{next(_RUNS)}"), world.state(site)
        watchlist = Watchlists(feeds, state, lambda: world.now)
        return detect(model, folder, state=state, watchlist=watchlist).incidents


def all_week(start=-WEEK - 12 * HOUR):
    """At no fixed times, until noon."""
    return [start + at for at in at_random(1500, (12 * HOUR - start) / HOUR)]


def in_common_use():
    logs = Logs()
    for number, at in enumerate(all_week()):
        logs.call([at], NAME, ELSEWHERE, host=OFFICE[number % 3])
    return logs


@cache
def ranked_domain():
    """A domain that is among the first million, and not well known."""
    return next(
        one for one in warning_list("tranco")[500_000:] if one.count(".") == 1 and one.endswith(".com")
    )


def infect(world, sites="north east", **options):
    """Each site's bot reaches the name at another address, so only the name or the client is in common."""
    for number, site in enumerate(sites.split()):
        (found,) = Logs().bot(address=f"203.0.113.{20 + number}", **options).at(world, site)
        assert found.severity in ("high", "critical")


def outline(incidents):
    return [(one.host, one.family, one.severity) for one in incidents]
