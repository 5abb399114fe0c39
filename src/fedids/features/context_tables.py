"""The layout of the host context's tables, which `context` allocates and `context_loop` fills."""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]
"""A table is an array of [buckets, WAYS, words]."""

WAYS = 4
"""Each bucket of a table has this many entries."""

SUCCEEDED, FAILED, UNPLACED = range(3)
"""These are a flow's outcomes. An unplaced flow lacks a time or an address, and is not counted."""
