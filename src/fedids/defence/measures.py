"""Measures each update from the round's sketches.

Every keeper and auditor must get the same bits. So this module and the checks use only integers, + - * /,
sqrt and math.fsum, and never BLAS, a library's sum of floats, exp or log.
"""

import math
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fedids.defence.interface import SketchedRound
from fedids.features.inputs import Floats
from fedids.learning.algorithm import algorithm_of
from fedids.secagg.layout import Probes
from fedids.secagg.ring import STEP, Integers


def allowances(round: SketchedRound) -> dict[str, float]:
    """Return how many times the usual norm each site may send, since it takes more steps or adds
    more noise.
    """
    plan, allowed = round.plan, {}
    steps, rows = plan.typical_steps, median_low(plan.rows.values())
    for site in round.sketches:
        times = math.sqrt(plan.steps_at(site) / steps)
        if plan.training.epsilon is not None:  # A smaller site needs more noise for the same epsilon.
            times *= rows / plan.rows[site]
        allowed[site] = min(max(1.0, times), round.thresholds.most_excused)
    return allowed


def gradient_changes(round: SketchedRound, distance: float) -> dict[str, NDArray[np.float64]]:
    """Return what each update adds to its site's control variate along each probe.

    The first probe is normalised.
    """
    plan, probes, common = round.plan, round.probes[:-1], {}
    for number, base in {base.round: base for base in round.bases.values()}.items():
        correction = algorithm_of(plan).correction(plan, base)
        common[number] = _products(probes, correction.vector) if correction else 0.0
    lengths = np.ones(len(probes))
    lengths[0] = math.sqrt(int(np.count_nonzero(probes[0])) or 1)
    return {
        site: -(sketch.probes[:-1] * (STEP / distance) + common[round.bases[site].round]) / lengths
        for site, sketch in round.sketches.items()
    }


def momentum_cosines(round: SketchedRound) -> dict[str, float]:
    """Estimate each update's cosine to the direction in which the model has been moving."""
    first = round.plan.blocks[0].indices
    momentum = _whole(round.state.moments[0][first], 2**15)[0]
    along = int(momentum @ round.probes[-1, first])
    scale = STEP * math.sqrt(int(momentum @ momentum)) / along if along else 0.0
    return {site: int(s.probes[-1]) * scale / (s.norm() or math.inf) for site, s in round.sketches.items()}


def _products(probes: Probes, vector: Floats) -> NDArray[np.float64]:
    whole, scale = _whole(vector, 2**30)
    return np.asarray(np.einsum("pw,w->p", probes, whole) / scale)


def _whole(vector: Floats, largest: int) -> tuple[Integers, float]:
    """Return the vector as whole numbers up to `largest`, whose sums are exact in any order, and
    their scale.
    """
    scale = largest / (float(np.abs(vector).max()) or 1.0)
    return np.rint(vector.astype(np.float64) * scale).astype(np.int64), scale
