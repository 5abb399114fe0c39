"""Files and streams to one flow table."""

from fedids.flows.parser import Parser, open_parser
from fedids.flows.reading import frame_flows, read_flows, stream_flows
from fedids.flows.record import COMMON, NAMES, RECORD, STATES, Flows, ReadOptions, Tally

__all__ = [
    "COMMON",
    "NAMES",
    "RECORD",
    "STATES",
    "Flows",
    "Parser",
    "ReadOptions",
    "Tally",
    "frame_flows",
    "open_parser",
    "read_flows",
    "stream_flows",
]
