"""How fast synthetic one-way records are joined into connections, once the most connections are waiting.

python -m benchmarks.connections
"""

import time

import numpy as np
import polars as pl

from benchmarks.common import table
from fedids.flows import ReadOptions, frame_flows
from fedids.flows.connections import Connections
from fedids.flows.format import ACK, FIN, PSH, SYN, TCP

BATCH, BATCHES, A_SECOND = 32_000, 60, 200_000
FLAGS = {"answered calls": SYN | ACK | PSH | FIN, "forged SYNs": SYN}


def records(number, flags, dice):
    count = BATCH if flags == SYN else BATCH // 2
    ends = {
        "src_addr": dice.integers(1 << 24, 1 << 31, count),
        "dst_addr": (10 << 24) + dice.integers(0, 5000, count),
    }
    sent = pl.select(
        **{
            name: pl.format("{}.{}.{}.{}", *(pl.Series(numbers >> bits & 255) for bits in (24, 16, 8, 0)))
            for name, numbers in ends.items()
        },
        src_port=dice.integers(1024, 65_536, count),
        time_flow_start=1.7e9 + (number + np.arange(count) / count) * BATCH / A_SECOND,
    ).with_columns(
        dst_port=pl.lit(443, pl.Int64),
        proto=TCP,
        packets=3,
        bytes=400,
        tcp_flags=flags,
        time_flow_end="time_flow_start",
    )
    back = sent.with_columns(
        src_addr="dst_addr", dst_addr="src_addr", src_port="dst_port", dst_port="src_port"
    )
    frame = sent if flags == SYN else pl.concat([sent, back]).sort("time_flow_start")
    return frame_flows(frame, ReadOptions(activity=True, as_logged=True))


def main():
    rows = []
    for kind, flags in FLAGS.items():
        connections, dice, seconds = Connections(activity=True), np.random.default_rng(0), []
        for number in range(BATCHES):
            flows, began = records(number, flags, dice), time.process_time()
            connections.add(flows)
            seconds.append(time.process_time() - began)
        rows.append([kind, f"{connections.held:,}", f"{BATCH / np.mean(seconds[BATCHES // 2 :]):,.0f}"])
    table(["records", "connections waiting", "records for each second of processor time"], rows)


if __name__ == "__main__":
    main()
