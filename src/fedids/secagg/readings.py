"""What a round's sketches say of each update, in units that do not depend on the training's settings.

Every keeper and auditor must get the same bits, so this module and the checks on it use only integers,
+ - * / and sqrt, and math.fsum. No BLAS, no library sums of floats, no exp or log.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.secagg import probes
from fedids.secagg.ring import STEP, Integers

# A block of inputs may move this much further than the first block, if most of its holders move it so.
_BLOCK_RATIO = 4.0
# The most that a site's claimed number of rows can excuse.
_MOST_EXCUSED = 10.0


@dataclass(frozen=True)
class Sketch:
    """One site's update as the keepers see it. Multiply by ring.STEP for the update's own units.

    `random` has up to 64 rows for each block that the site holds, whose entries are 0 half the time and else
    +1 or -1. They are new each round, and the same for all sites. `base` is the state that it trained from.
    """

    random: Mapping[int, Integers]
    probes: Integers
    base: State


@dataclass(frozen=True)
class Reading:
    """Lengths are in strides: a stride is about what an honest site sends when it has everything to learn.

    `benign` and `total` are the lengths along those probes. They leave out the mean control variate's part,
    so their sums over a site's accepted updates measure the site's own control variate.
    """

    size: float
    benign: float
    total: float
    imbalance: float  # the output layer's sum, over the update's length
    heading: float  # the cosine to the way that the model has been moving
    rows: list[float]  # the first block's random rows
    blocks: tuple[int, ...]


def length(rows: list[float]) -> float:
    """An estimate of a vector's Euclidean length, from its random rows. Its standard error is about 9%."""
    return math.sqrt(2 * math.fsum(value * value for value in rows) / len(rows))


def read(plan: Plan, state: State, sketches: Mapping[str, Sketch]) -> dict[str, Reading]:
    rows = probes.rows(plan, state)
    spans = [math.sqrt(max(1, count)) for count in np.count_nonzero(rows, axis=1).tolist()]
    heading = _whole(state.moments[0][plan.blocks[0].indices], 2**15)
    along = int(heading @ rows[probes.HEADING, plan.blocks[0].indices])
    to_heading = math.sqrt(int(heading @ heading)) / along if along else 0.0
    bases = {sketch.base.round: sketch.base for sketch in sketches.values()}
    corrections = {number: _correction(plan, base, rows) for number, base in bases.items()}
    steps = median_low(plan.steps_at(site) for site in plan.sites)
    typical_rows = median_low(plan.rows.values())

    scaled, strides = {}, {}
    for site, sketch in sketches.items():
        excuse = math.sqrt(plan.steps_at(site) / steps)
        if plan.training.epsilon is not None:  # a smaller site needs more noise for the same epsilon
            excuse *= typical_rows / plan.rows[site]
        strides[site] = _stride(plan, steps) * min(max(1.0, excuse), _MOST_EXCUSED)
        scaled[site] = {n: (values * (STEP / strides[site])).tolist() for n, values in sketch.random.items()}
    lengths = {site: {n: length(values) for n, values in blocks.items()} for site, blocks in scaled.items()}
    shares = _block_shares(lengths)

    readings = {}
    for site, sketch in sketches.items():
        sent = sketch.probes * (STEP / strides[site])
        own = (sent + corrections[sketch.base.round] / strides[site]).tolist()
        first = lengths[site][0] or math.inf
        readings[site] = Reading(
            size=max(value / shares[n] for n, value in lengths[site].items()),
            benign=own[probes.BENIGN] / spans[probes.BENIGN],
            total=own[probes.TOTAL] / spans[probes.TOTAL],
            imbalance=abs(own[probes.BALANCE]) / first,
            heading=float(sent[probes.HEADING]) * to_heading / first,
            rows=scaled[site][0],
            blocks=tuple(sketch.random),
        )
    return readings


def _stride(plan: Plan, steps: int) -> float:
    # Adam moves every weight by about the learning rate, and SGD moves them all together by about that.
    each_step = math.sqrt(plan.size) if plan.training.optimiser == "adam" else 1.0
    return 2 * plan.training.learning_rate * each_step * math.sqrt(steps)


def _correction(plan: Plan, base: State, rows: np.ndarray) -> np.ndarray:
    """What the mean control variate took from each probe, which is the same at every site."""
    if not len(base.control):
        return np.zeros(probes.COUNT)
    distance = plan.steps_at(plan.sites[0]) * plan.training.rate_after(base.round)
    largest = float(np.abs(base.control).max())
    return np.asarray(np.einsum("pw,w->p", rows, _whole(base.control, 2**30)) * (distance * largest / 2**30))


def _whole(vector: Floats, largest: int) -> Integers:
    """The vector as whole numbers up to `largest`, whose sums are exact in any order."""
    scale = largest / (float(np.abs(vector).max()) or 1.0)
    return np.rint(vector.astype(np.float64) * scale).astype(np.int64)


def _block_shares(lengths: Mapping[str, Mapping[int, float]]) -> dict[int, float]:
    """How long each block usually is, as a multiple of the first."""
    by_block: dict[int, list[float]] = {}
    for blocks in lengths.values():
        for number, value in blocks.items():
            by_block.setdefault(number, []).append(value)
    first = median_low(by_block[0]) or math.inf
    return {n: min(max(1.0, median_low(values) / first), _BLOCK_RATIO) for n, values in by_block.items()}
