"""The conversations that a detector remembers: who talked to whom, when, how much, and what came of it.

The modules that read them import neither Numba nor Polars, so that `fedids traffic` starts quickly.
"""

from fedids.detection.traffic.queries import Traffic

__all__ = ["Traffic"]
