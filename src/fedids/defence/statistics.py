"""What a round's sketches say of each update, in units that do not depend on the training's settings.

Every keeper and auditor must get the same bits, so this module and the checks on it use only integers,
+ - * / and sqrt, and math.fsum. No BLAS, no library sums of floats, no exp or log.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from fedids.defence import probes
from fedids.defence.interface import SketchedRound
from fedids.features.inputs import Floats
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.secagg.ring import STEP, Integers
from fedids.secagg.sketches import norm_of


@dataclass(frozen=True)
class SketchStatistics:
    """Norms are in reference norms: about what an honest site sends when it has everything to learn.

    `benign` and `total` are the lengths along those probes. They leave out the mean control variate's part,
    so their sums over a site's accepted updates measure the site's own control variate.
    """

    norm: float
    benign: float
    total: float
    imbalance: float  # the output layer's sum, over the update's length
    momentum_cosine: float  # to the way that the model has been moving
    rows: list[float]  # the first block's random rows
    blocks: tuple[int, ...]


def statistics_of(round: SketchedRound) -> dict[str, SketchStatistics]:
    plan, state, sketches, thresholds = round.plan, round.state, round.sketches, round.thresholds
    rows = probes.rows(thresholds, plan, state)
    spans = [math.sqrt(max(1, count)) for count in np.count_nonzero(rows, axis=1).tolist()]
    momentum = _whole(state.moments[0][plan.blocks[0].indices], 2**15)
    along = int(momentum @ rows[probes.MOMENTUM, plan.blocks[0].indices])
    to_momentum = math.sqrt(int(momentum @ momentum)) / along if along else 0.0
    bases = {base.round: base for base in round.bases.values()}
    corrections = {number: _correction(plan, base, rows) for number, base in bases.items()}
    steps = median_low(plan.steps_at(site) for site in plan.sites)
    typical_rows = median_low(plan.rows.values())

    scaled, references = {}, {}
    for site, sketch in sketches.items():
        excuse = math.sqrt(plan.steps_at(site) / steps)
        if plan.training.epsilon is not None:  # a smaller site needs more noise for the same epsilon
            excuse *= typical_rows / plan.rows[site]
        references[site] = _reference_norm(plan, steps) * min(max(1.0, excuse), thresholds.most_excused)
        scaled[site] = {
            n: (values * (STEP / references[site])).tolist() for n, values in sketch.random.items()
        }
    norms = {site: {n: norm_of(values) for n, values in blocks.items()} for site, blocks in scaled.items()}
    shares = _block_shares(norms, thresholds.block_ratio)

    statistics = {}
    for site, sketch in sketches.items():
        sent = sketch.probes * (STEP / references[site])
        own = (sent + corrections[round.bases[site].round] / references[site]).tolist()
        first = norms[site][0] or math.inf
        statistics[site] = SketchStatistics(
            norm=max(value / shares[n] for n, value in norms[site].items()),
            benign=own[probes.BENIGN] / spans[probes.BENIGN],
            total=own[probes.TOTAL] / spans[probes.TOTAL],
            imbalance=abs(own[probes.BALANCE]) / first,
            momentum_cosine=float(sent[probes.MOMENTUM]) * to_momentum / first,
            rows=scaled[site][0],
            blocks=tuple(sketch.random),
        )
    return statistics


def _reference_norm(plan: Plan, steps: int) -> float:
    # Adam moves every weight by about the learning rate, and SGD moves them all together by about that.
    each_step = math.sqrt(plan.size) if plan.training.optimiser == "adam" else 1.0
    return 2 * plan.training.learning_rate * each_step * math.sqrt(steps)


def _correction(plan: Plan, base: State, rows: np.ndarray) -> np.ndarray:
    """What the mean control variate took from each probe, which is the same at every site."""
    correction = plan.training.algorithm.correction(plan, base)
    if correction is None:
        return np.zeros(probes.COUNT)
    unit = correction.distance * float(np.abs(correction.vector).max()) / 2**30
    return np.asarray(np.einsum("pw,w->p", rows, _whole(correction.vector, 2**30)) * unit)


def _whole(vector: Floats, largest: int) -> Integers:
    """The vector as whole numbers up to `largest`, whose sums are exact in any order."""
    scale = largest / (float(np.abs(vector).max()) or 1.0)
    return np.rint(vector.astype(np.float64) * scale).astype(np.int64)


def _block_shares(norms: Mapping[str, Mapping[int, float]], most: float) -> dict[int, float]:
    """How long each block usually is, as a multiple of the first."""
    by_block: dict[int, list[float]] = {}
    for blocks in norms.values():
        for number, value in blocks.items():
            by_block.setdefault(number, []).append(value)
    first = median_low(by_block[0]) or math.inf
    return {n: min(max(1.0, median_low(values) / first), most) for n, values in by_block.items()}
