"""Files and streams to one flow table."""

from fedids.flows.record import COMMON, RECORD, STATES, Flows, ReadOptions, Tally

__all__ = ["COMMON", "RECORD", "STATES", "Flows", "ReadOptions", "Tally"]
