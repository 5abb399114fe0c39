"""Synthetic NetFlow 5, NetFlow 9, IPFIX and sFlow 5, as RFC 3954, RFC 7011 and sflow.org lay them out."""

import socket
import struct
import time
from contextlib import closing
from dataclasses import dataclass

FIN, SYN, ACK = 1, 2, 16
UPTIME = 86_400_000


@dataclass(frozen=True)
class Flow:
    """A one-way flow that ended `age` seconds ago. For sFlow it is one packet of `size` bytes."""

    source: str
    target: str
    source_port: int = 40_000
    target_port: int = 443
    protocol: int = 6
    flags: int = SYN
    packets: int = 1
    size: int = 40
    duration: float = 0.0
    age: float = 0.0
    fragment_offset: int = 0
    translated_target: str = "0.0.0.0"
    translated_port: int = 0


def beacon(host):
    """Six hours of calls, one every five minutes, each with the seconds since it was made."""
    for call in range(72):
        age = 300 * (72 - call)
        yield Flow(host, "172.16.5.5", 40_000 + call, 8443, flags=SYN | ACK | FIN, size=300, age=age)
        yield Flow("172.16.5.5", host, 8443, 40_000 + call, flags=SYN | ACK | FIN, size=500, age=age - 0.05)


def free_udp_port():
    with closing(socket.socket(type=socket.SOCK_DGRAM)) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def packed(address):
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def _uptimes(flow):
    return round(UPTIME - 1000 * (flow.age + flow.duration)), round(UPTIME - 1000 * flow.age)


class Exporter:
    """It numbers its datagrams as a router does. Its clock is `ahead` by some seconds."""

    most = 24

    def __init__(self, rate=0, ahead=0.0, domain=1):
        self.rate, self.ahead, self.domain, self.sequence = rate, ahead, domain, 0

    def datagrams(self, flows):
        records = [self.record(flow) for flow in flows]
        return [self.datagram(records[at : at + self.most]) for at in range(0, len(records), self.most)]

    def announcement(self):
        """The datagrams that must come before any record."""
        return []

    def _count(self, step):
        first, self.sequence = self.sequence, (self.sequence + step) % 2**32
        return first


class NetFlow5(Exporter):
    most = 30

    def record(self, flow):
        return struct.pack(
            "!4s4s8xIIIIHHxBB9x",
            *(packed(flow.source), packed(flow.target), flow.packets, flow.size, *_uptimes(flow)),
            *(flow.source_port, flow.target_port, flow.flags, flow.protocol),
        )

    def datagram(self, records):
        seconds, part = divmod(time.time() + self.ahead, 1)
        sampling = 1 << 14 | self.rate if self.rate else 0
        header = 5, len(records), UPTIME, int(seconds), int(part * 1e9), self._count(len(records))
        return struct.pack("!HHIIIIHH", *header, self.domain, sampling) + b"".join(records)


def flow_set(number, body):
    body += bytes(-len(body) % 4)
    return struct.pack("!HH", number, 4 + len(body)) + body


def specifiers(*fields):
    return b"".join(struct.pack("!HH", *field) for field in fields)


class NetFlow9(Exporter):
    template_set = 0
    fields = ((8, 4), (12, 4), (7, 2), (11, 2), (4, 1), (6, 1), (2, 4), (1, 8), (226, 4), (228, 2))
    times = ((22, 4), (21, 4))

    def record(self, flow):
        counts = struct.pack(
            "!4s4sHHBBIQ4sH",
            *(packed(flow.source), packed(flow.target), flow.source_port, flow.target_port, flow.protocol),
            *(flow.flags, flow.packets, flow.size, packed(flow.translated_target), flow.translated_port),
        )
        return counts + self._times(flow)

    def _times(self, flow):
        return struct.pack("!II", *_uptimes(flow))

    def datagram(self, records):
        return self.datagram_of(b"".join(records), len(records))

    def datagram_of(self, records, count):
        return self.message(flow_set(256, records), count)

    def message(self, sets, records, templates=0):
        header = 9, records + templates, UPTIME, int(time.time() + self.ahead), self._count(1), self.domain
        return struct.pack("!HHIIII", *header) + sets

    def announcement(self):
        fields = (*self.fields, *self.times)
        sets = flow_set(self.template_set, struct.pack("!HH", 256, len(fields)) + specifiers(*fields))
        if not self.rate:
            return [self.message(sets, 0, 1)]
        sets += self._options_template() + flow_set(257, struct.pack("!II", self.domain, self.rate))
        return [self.message(sets, 1, 2)]

    def _options_template(self):
        return flow_set(1, struct.pack("!HHH", 257, 4, 4) + specifiers((1, 4), (34, 4)))


class Ipfix(NetFlow9):
    template_set = 2
    times = ((152, 8), (153, 8))

    def _times(self, flow):
        end = time.time() + self.ahead - flow.age
        return struct.pack("!QQ", round(1000 * (end - flow.duration)), round(1000 * end))

    def message(self, sets, records, templates=0):
        header = 10, 16 + len(sets), int(time.time() + self.ahead), self._count(records), self.domain
        return struct.pack("!HHIII", *header) + sets

    def _options_template(self):
        return flow_set(3, struct.pack("!HHH", 257, 2, 1) + specifiers((144, 4), (34, 4)))


class SFlow(Exporter):
    most = 10

    @staticmethod
    def frame(flow):
        """The headers of the packet's Ethernet frame."""
        ends = packed(flow.source) + packed(flow.target)
        if ":" in flow.source:
            network = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, flow.size - 40, flow.protocol, 64)
        else:
            network = b"\x08\0" + struct.pack(
                "!BxHxxHBBxx", 0x45, flow.size, flow.fragment_offset // 8, 64, flow.protocol
            )
        transport = struct.pack("!HH8xBB6x", flow.source_port, flow.target_port, 5 << 4, flow.flags)
        return bytes([2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2]) + network + ends + transport

    def record(self, flow):
        frame = self.frame(flow)
        header = struct.pack("!4I", 1, flow.size + 18, 4, len(frame)) + frame + bytes(-len(frame) % 4)
        sample = struct.pack("!10I", 0, 1, self.rate or 1, 0, 0, 1, 2, 1, 1, len(header)) + header
        return struct.pack("!II", 1, len(sample)) + sample

    def datagram(self, records):
        header = 5, 1, packed("192.0.2.1"), self.domain, self._count(1), UPTIME, len(records)
        return struct.pack("!II4s4I", *header) + b"".join(records)


EXPORTERS = {"NetFlow 5": NetFlow5, "NetFlow 9": NetFlow9, "IPFIX": Ipfix, "sFlow": SFlow}
