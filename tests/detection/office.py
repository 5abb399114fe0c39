"""Synthetic traffic for the behaviours: an office of twenty people, and what is planted in it."""

import json
import random
from collections import namedtuple
from functools import cache
from ipaddress import ip_network
from itertools import count

from fedids.detection.peers import vendors
from fedids.detection.peers.lists import warning_list
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from tests.detection.support import DAY, HEADER, HOUR

HOST, SERVER = "10.0.0.7", "203.0.113.13"
Conn = namedtuple(
    "Conn",
    "at src dst port sent received state duration proto src_port history",
    defaults=(443, 900, 4000, "SF", 0.5, "tcp", None, "Sh"),
)
_SERIAL = count()


def line(conn, serial=None):
    serial = next(_SERIAL) if serial is None else serial
    packets = [1, 0] if conn.state == "S0" else [1, 1] if conn.state == "REJ" else None
    packets = packets or [4 + conn.sent // 1000, 4 + conn.received // 1000]
    sizes = [60, 0] if conn.state == "S0" else [conn.sent, conn.received]
    src_port = 32768 + serial % 28000 if conn.src_port is None else conn.src_port
    cells = [f"{DAY + conn.at:.6f}", f"C{serial}", conn.src, src_port, conn.dst, conn.port]
    cells += [
        conn.proto,
        "-",
        conn.duration,
        0,
        0,
        conn.state,
        0,
        conn.history,
        packets[0],
        sizes[0],
        packets[1],
        sizes[1],
    ]
    return "\t".join(map(str, cells)) + "\n"


def write_conns(path, conns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + "".join(map(line, sorted(conns, key=lambda conn: conn.at + conn.duration))))
    return path


def write_lookups(path, lookups):
    """Write a dns.log. Each lookup is a time, a client, a name, a response, and perhaps the answer's
    addresses.
    """
    with path.open("w") as file:
        for at, src, name, response, *answers in lookups:
            ends = {"id.orig_h": src, "id.orig_p": 40000, "id.resp_h": "10.0.0.53", "id.resp_p": 53}
            asked = {"query": name, "qtype_name": "A", "rcode_name": response, "answers": answers}
            print(
                json.dumps({"ts": DAY + at, "uid": "D", **ends, "proto": "udp", "trans_id": 1, **asked}),
                file=file,
            )
    return path


def write_claims(path, claims):
    """Write Zeek's ssl.log and http.log as one stream.

    A claim is a `Conn` with a source port, and more fields.
    """
    with path.open("w") as file:
        for conn, fields in sorted(claims, key=lambda claim: claim[0].at):
            ends = {
                "id.orig_h": conn.src,
                "id.orig_p": conn.src_port,
                "id.resp_h": conn.dst,
                "id.resp_p": conn.port,
            }
            kind = (
                {"_path": "http", "trans_depth": 1}
                if "method" in fields
                else {"_path": "ssl", "established": True, "ssl_history": "Cs"}
            )
            print(json.dumps({"ts": DAY + conn.at, "uid": "C", **ends, **kind, **fields}), file=file)
    return path


def browsing(hours=24, seed=0):
    dice = random.Random(seed)
    return [
        Conn(
            dice.uniform(0, hours * HOUR),
            f"10.0.0.{dice.randrange(1, 21)}",
            f"198.18.{int(dice.paretovariate(0.6)) % 250}.1",
            sent=round(dice.lognormvariate(7.5, 1)),
            received=round(dice.lognormvariate(9, 1.5)),
        )
        for _ in range(round(hours * 60))
    ]


def clock(period, hours=24, jitter=0.0, start=0.0, seed=1):
    dice, at = random.Random(seed), start
    while at < start + hours * HOUR:
        yield at
        at += period * dice.uniform(1 - jitter, 1 + jitter)


def at_random(period, hours=24, seed=1):
    dice = random.Random(seed)
    return sorted(dice.uniform(0, hours * HOUR) for _ in range(round(hours * HOUR / period)))


def calls(times, dst=SERVER, src=HOST, **rest):
    return [Conn(at, src, dst, **rest) for at in times]


def outside(n):
    return f"100.{128 + n % 100}.{n // 100}.9"


def inside(n):
    """Return the address of a home host other than the office's twenty."""
    return f"10.1.{n // 250}.{1 + n % 250}"


@cache
def vendor_address():
    networks = (ip_network(entry, strict=False) for entry in warning_list("apple"))
    addresses = (str(network[13]) for network in networks if network.version == 4)
    return next(filter(vendors.vendor_of, addresses))


@cache
def vendor_domain():
    return min(set(warning_list("automated-malware-analysis")) & set(warning_list("tranco10k")))


def stored(state):
    with Store(state) as store:
        return store.incidents(limit=-1)


def hourly(folder, conns, hours=1):
    """Run the detector once for each file that a sensor would have rotated, and return the
    final incidents.
    """
    files = {}
    for conn in conns:
        files.setdefault(int((conn.at + conn.duration) // (hours * HOUR)), []).append(conn)
    for number in sorted(files):
        detect(None, write_conns(folder / f"conn.{number:03}.log", files[number]), state=folder / "state")
    return stored(folder / "state")


def found_in(folder, conns, lookups=(), hours=24, **options):
    write_conns(folder / "conn.log", [*browsing(hours), *conns])
    if lookups:
        write_lookups(folder / "dns.log", lookups)
    return detect(None, folder, **options).incidents


def named(incidents):
    """Return the hosts at medium or above, with their strongest behaviour."""
    loud = [one for one in reversed(incidents) if one.severity != "low"]
    return {one.host: one.evidence[0].detector for one in loud}
