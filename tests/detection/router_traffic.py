"""Synthetic streams of packets, as goflow2 writes a router's sFlow samples or IPFIX records of them."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from fedids.detection.run import detect
from tests.detection.support import DAY

FIN, SYN, ACK = 1, 2, 16
HOME = ["10.0.0.0/8", "2001:db8:1::/48"]
VICTIM = "10.20.1.24"


@dataclass(frozen=True)
class Stream:
    """A stream of `rate` packets a second. An end or a port may be a function of a random number."""

    src: object
    dst: object
    rate: float
    size: int = 60
    proto: str = "UDP"
    src_port: object = None
    dst_port: object = 7777
    flags: int = 0
    at: float = 1000
    seconds: float = 20
    fragment_offset: int = 0

    def back(self, rate, size, **changes):
        ends = {"src": self.dst, "dst": self.src, "src_port": self.dst_port, "dst_port": self.src_port}
        return replace(self, **ends, rate=rate, size=size, **changes)

    def ends(self, lot):
        port = 1024 + lot // 7 % 60_000
        values = (self.src, self.dst, self.src_port, self.dst_port)
        return tuple(port if one is None else one(lot) if callable(one) else one for one in values)


def forged(lot):
    return f"172.{16 + lot % 16}.{lot // 16 % 256}.{1 + lot // 4096 % 254}"


def among(count, first="172.20"):
    return lambda lot: f"{first}.{lot % count // 250}.{1 + lot % count % 250}"


def syns(dst=VICTIM, rate=200_000, src=forged, **more):
    return Stream(src, dst, rate, 44, "TCP", dst_port=443, flags=SYN, **more)


def background():
    """A little web traffic, which begins long before the streams of a test."""
    return Stream(among(50, "172.18"), among(9, "10.20"), 200, 1500, "TCP", 443, None, ACK, 0, 1200)


def _samples(streams, sampling, seed):
    dice = np.random.default_rng(seed)
    for stream in streams:
        count = dice.poisson(stream.rate * stream.seconds / sampling)
        times = stream.at + stream.seconds * dice.random(count)
        for time, lot in zip(times.tolist(), dice.integers(1 << 40, size=count).tolist(), strict=True):
            yield time, stream, stream.ends(lot)


def _line(kind, sampling, start, end, stream, ends, packets, size):
    record = {"type": kind, "sampling_rate": sampling, "sampler_address": "10.0.0.1"}
    record |= {"time_flow_start_ns": int((DAY + start) * 1e9), "time_flow_end_ns": int((DAY + end) * 1e9)}
    record |= dict(zip(("src_addr", "dst_addr", "src_port", "dst_port"), ends, strict=True))
    record |= {"bytes": size, "packets": packets, "proto": stream.proto, "tcp_flags": stream.flags}
    return json.dumps(record | {"fragment_offset": stream.fragment_offset}) + "\n"


def sflow(streams, sampling=1000, seed=0):
    samples = sorted(_samples(streams, sampling, seed), key=lambda sample: sample[0])
    return [_line("SFLOW_5", sampling, at, at, one, ends, 1, one.size + 14) for at, one, ends in samples]


def ipfix(streams, sampling=1000, seed=0):
    """Export streams with an active timeout of a minute. Each minute's records come in the streams' order."""
    flows = defaultdict(list)
    for time, stream, ends in _samples(streams, sampling, seed):
        flows[math.floor(time / 60), streams.index(stream), ends].append(time)
    return [
        _line("IPFIX", sampling, min(at), max(at), streams[n], ends, len(at), len(at) * streams[n].size)
        for (_, n, ends), at in sorted(flows.items(), key=lambda flow: (*flow[0][:2], max(flow[1])))
    ]


def incidents_in(folder, lines, **options):
    (folder / "flows.ndjson").write_text("".join(lines))
    return detect(None, folder / "flows.ndjson", home=HOME, **options).incidents
