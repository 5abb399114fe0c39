"""Making the events in which floods are measured.

Each is the packets that one record shows in one direction.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.ports import TCP, UDP
from fedids.flows import Flows
from fedids.flows.format import ACK, FIN, RST, SYN

_ENDS = ("ip", "port", "packets", "bytes")
_NEEDED = {"start", "protocol", "src_ip", "dst_ip", "src_packets"}
# Most logs have a few answers without their requests, as of DHCP, which are not worth events of their own.
_MANY_PACKETS, _AMPLIFIED_PACKET, _DHCP = 100, 250, 67


def traffic_in(flows: Flows) -> Iterator[pl.DataFrame]:
    """Yield a batch's records, and those of its connections in which only the server sent anything.

    The latter are turned around. Other connections are measured as they are, and need no further event.
    """
    table = flows.table if flows.records is None else flows.records
    if table.is_empty() or not set(table.columns) >= _NEEDED:
        return
    if flows.records is not None:
        yield table
    if {f"{side}_{name}" for side in ("src", "dst") for name in _ENDS} <= set(table.columns):
        # A sensor takes the side with the known port for the server, even if that is a reflector.
        unasked = (table["src_packets"] == 0).arg_true()
        packets = pl.col("dst_packets")
        matters = (packets >= _MANY_PACKETS) | (pl.col("dst_bytes") > _AMPLIFIED_PACKET * packets)
        backwards = table[unasked].filter(pl.col("protocol") == UDP, pl.col("dst_port") != _DHCP, matters)
        others = {"src": "dst", "dst": "src"}
        yield backwards.rename({f"{a}_{name}": f"{b}_{name}" for a, b in others.items() for name in _ENDS})


def traffic_events(table: pl.DataFrame, home: Home, sensor: str, flags: int) -> np.ndarray:
    made = events.events_of(table.drop("state", "syn", "sent_bytes", strict=False), home, sensor, flags)
    made["kind"] = events.TRAFFIC
    is_tcp = pl.col("protocol") == TCP
    sent = (
        pl.when(is_tcp).then(pl.col("src_flags").cast(pl.Int64) if "src_flags" in table else 0).fill_null(0)
    )
    opens, is_flagless = sent & (SYN | ACK | FIN | RST) == SYN, is_tcp & (sent == 0)
    if "lacks_acks" in table:  # all that a client sends then shows as a SYN
        opens, is_flagless = opens & (pl.col("src_packets") <= events.MOST_SYNS), is_tcp
    if "src_bytes" in table:
        opens &= pl.col("src_bytes") <= events.BARE_PACKET * pl.col("src_packets")
    shown = {events.LONE_SYN: opens, events.CLOSES: sent & FIN > 0, events.FLAGLESS: is_flagless}
    if "fragment" in table:
        shown[events.FRAGMENT] = pl.col("fragment")
    bits = pl.sum_horizontal(holds.cast(pl.Int64) * flag for flag, holds in shown.items())
    made["flags"] |= table.select(bits).to_series().to_numpy()
    return made
