"""Synthetic records, as routers and firewalls write them."""

import json
import random

from fedids.flows import ReadOptions, open_parser
from fedids.flows.parser import join
from tests.flows.samples import EPOCH, azure

HOST, PEER = "10.0.0.5", "203.0.113.9"
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
WHOLE, DATA = SYN | ACK | PSH | FIN, ACK | PSH
ACTIVITY = ReadOptions(activity=True)
COUNTS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")


def record(at, lasts=1, flags=WHOLE, *, back=False, port=50000, to=443, packets=5, size=900, **changes):
    """One of goflow2's, `at` so many seconds after the samples' epoch."""
    (src, src_port), (dst, dst_port) = [(HOST, port), (PEER, to)][:: -1 if back else 1]
    return {
        **{"type": "IPFIX", "sampling_rate": 0, "sampler_address": "10.0.0.1", "proto": "TCP"},
        **{"time_flow_start_ns": round((EPOCH + at) * 1e3) * 10**6},
        **{"time_flow_end_ns": round((EPOCH + at + lasts) * 1e3) * 10**6},
        **{"src_addr": src, "src_port": src_port, "dst_addr": dst, "dst_port": dst_port},
        **{"packets": packets, "bytes": size, "tcp_flags": flags, **changes},
    }


def both(at, lasts=1, flags=WHOLE, **changes):
    return [record(at, lasts, flags, **changes), record(at + 0.02, lasts - 0.02, flags, back=True, **changes)]


def session(at, periods, active=60, **changes):
    """The records of one TCP connection that an active timeout cuts into periods."""
    flags = [DATA | SYN * (n == 0) | FIN * (n == periods - 1) for n in range(periods)]
    return [one for n in range(periods) for one in both(at + n * active, active - 1, flags[n], **changes)]


def by_export(records):
    return sorted(records, key=lambda one: one["time_flow_end_ns"])


def mixed(seed, count=400):
    """Long sessions, short calls, unanswered SYNs and datagrams, each from a port of its own.

    It returns the records, and by port the bytes that each side sent.
    """
    dice, records, truth = random.Random(seed), [], {}
    for port in range(40000, 40000 + count):
        at, kind = dice.uniform(0, 40_000), dice.choice(["session", "call", "syn", "udp"])
        own = {
            "session": session(at, dice.randint(2, 12), dice.choice([60, 300, 1800]), port=port),
            "call": both(at, port=port),
            "syn": [record(at, 0, SYN, port=port, packets=1, size=60)],
            "udp": both(at, flags=0, port=port, proto="UDP"),
        }[kind]
        records += own
        truth[port] = tuple(
            sum(one["bytes"] for one in own if one["src_addr"] == end) for end in (HOST, PEER)
        )
    return by_export(records), truth


def lines(records):
    return "".join(one if isinstance(one, str) else json.dumps(one) + "\n" for one in records).encode()


def joined(records, size=None, options=ACTIVITY):
    """All that a parser gives for these records, which it gets `size` at a time."""
    parser, size = open_parser(lines(records), options), size or len(records)
    batches = [parser.parse(lines(records[at : at + size])) for at in range(0, len(records), size)]
    return join([*batches, parser.flush()])


def aws(one, interface=1, action="ACCEPT"):
    fields = [one[name] for name in ("src_addr", "dst_addr", "src_port", "dst_port")]
    fields += [{"TCP": 6, "UDP": 17}[one["proto"]], one["packets"], one["bytes"]]
    fields += [one[f"time_flow_{end}_ns"] // 10**9 for end in ("start", "end")]
    return f"2 111122223333 eni-{interface} {' '.join(map(str, fields))} {action} OK\n"


def fortigate(seconds, is_open, port=50000, began=0, more=""):
    """A session's totals after so many seconds, in each of which it sent a packet of 1,000 bytes."""
    kind = 'logid="0000000020" action="accept"' if is_open else 'logid="0000000013" action="close"'
    return (
        f'eventtime={EPOCH + began + seconds} {kind} type="traffic" subtype="forward" sessionid={port} '
        f"proto=6 srcip={HOST} srcport={port} dstip={PEER} dstport=443 duration={seconds} "
        f"sentpkt={seconds} sentbyte={1000 * seconds} rcvdpkt={seconds} rcvdbyte={100 * seconds} {more}\n"
    )


def elastic_fortigate(seconds, is_open, port=50000):
    event = {"dataset": "fortinet_fortigate.log", "code": "0000000020" if is_open else "0000000013"}
    return {
        "event": event | {"start": EPOCH + seconds, "duration": seconds * 10**9},
        "source": {"ip": HOST, "port": port, "packets": seconds, "bytes": 1000 * seconds},
        "destination": {"ip": PEER, "port": 443, "packets": seconds, "bytes": 100 * seconds},
        "network": {"transport": "tcp"},
    }


def azure_parts(*parts):
    """Each part is a time, a source port and a flow state."""
    return azure(
        *(f"{EPOCH + at}000,{HOST},{PEER},{port},443,6,O,{state},NX,2,200,1,100" for at, port, state in parts)
    )
