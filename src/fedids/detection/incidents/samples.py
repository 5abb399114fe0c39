"""The few flows that an incident shows, and the bounded sample of them that it keeps whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import communityid
import numpy as np
import polars as pl

from fedids.detection.incidents import Sample

SHOWN = 5
# An incident keeps its first dozen flows, then this many for each doubling: 140 or so out of a million.
_FLOWS_A_DOUBLING = 8
_COLUMNS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid")


def sample_of(flow: Mapping[str, Any]) -> Sample:
    """From a row of contacts."""
    sample = Sample(moment(flow["start"]), *(flow[name] for name in _COLUMNS))
    return replace(sample, community_id=community_id(sample))


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def community_id(flow: Sample) -> str | None:
    """The flow's Community ID (version 1, seed 0), if the log gives all that it is made of."""
    ports = (flow.src_port, flow.dst_port) if flow.protocol in communityid.algo.PORT_PROTOS else ()
    try:
        return str(
            communityid.CommunityID().calc(
                communityid.FlowTuple(flow.protocol, flow.src_ip, flow.dst_ip, *ports)
            )
        )
    except communityid.FlowTupleError:
        return None


def kept(flows: pl.DataFrame, counts: Sequence[int]) -> pl.DataFrame:
    """The flows to keep whole. `counts` are the flows that each `incident` had before."""
    earlier = pl.Series(counts, dtype=pl.Int64).gather(flows["incident"])
    places = flows.select(pl.col("serial").cum_count().over("incident") + earlier).to_series().to_numpy()
    step, previous = (np.floor(_FLOWS_A_DOUBLING * np.log2(places + half)) for half in (0.5, -0.5))
    return flows.filter(step > previous)
