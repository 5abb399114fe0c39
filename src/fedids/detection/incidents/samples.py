"""The few flows that an incident shows, and the bounded sample of them that it keeps whole."""

import base64
import hashlib
import socket
import struct
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import communityid
import numpy as np
import polars as pl

from fedids.detection.incidents import Sample

SHOWN = 5
# An incident keeps its first dozen flows, then this many for each doubling: 140 or so out of a million.
_FLOWS_A_DOUBLING = 8
_ICMP = {communityid.PROTO_ICMP: communityid.icmp, communityid.PROTO_ICMP6: communityid.icmp6}


def sample_of(flow: Mapping[str, Any]) -> Sample:
    """From a row of contacts."""
    ends = flow["src_ip"], flow["src_port"], flow["dst_ip"], flow["dst_port"], flow["protocol"]
    return Sample(moment(flow["start"]), *ends, flow["uid"], _community_id(*ends))


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def community_id(flow: Sample) -> str | None:
    """The flow's Community ID (version 1, seed 0), if the log gives all that it is made of."""
    return _community_id(flow.src_ip, flow.src_port, flow.dst_ip, flow.dst_port, flow.protocol)


def _community_id(src_ip: Any, src_port: Any, dst_ip: Any, dst_port: Any, protocol: Any) -> str | None:
    """The library's own hashing is slow, so it supplies only the protocols' tables."""
    one_way = False
    if protocol in _ICMP:
        src_port, dst_port, one_way = _ICMP[protocol].get_port_equivalents(src_port, dst_port)
    try:
        ends = [
            (
                socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address),
                struct.pack("!H", port) if protocol in communityid.algo.PORT_PROTOS else b"",
            )
            for address, port in ((src_ip, src_port), (dst_ip, dst_port))
        ]
        (first, first_port), (second, second_port) = ends if one_way else sorted(ends)
        content = b"".join((b"\0\0", first, second, struct.pack("Bx", protocol), first_port, second_port))
    except (OSError, TypeError, ValueError, struct.error):
        return None
    return "1:" + base64.b64encode(hashlib.sha1(content, usedforsecurity=False).digest()).decode()


def kept(flows: pl.DataFrame, counts: Sequence[int]) -> pl.DataFrame:
    """The flows to keep whole. `counts` are the flows that each `incident` had before."""
    earlier = pl.Series(counts, dtype=pl.Int64).gather(flows["incident"])
    places = flows.select(pl.col("serial").cum_count().over("incident") + earlier).to_series().to_numpy()
    step, previous = (np.floor(_FLOWS_A_DOUBLING * np.log2(places + half)) for half in (0.5, -0.5))
    return flows.filter(step > previous)
