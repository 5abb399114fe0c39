"""An attack, and a defence that sees only sketches, so that it works under secure aggregation."""

from statistics import median_low
from types import MappingProxyType

import numpy as np

from fedids.defence.interface import Defence, Screened, Verdict
from fedids.simulation.attackers import forging

CONSTANT = forging(lambda turn: np.full_like(turn.honest, turn.strength), strength=10)


class NormCap(Defence):
    options = MappingProxyType({"ratio": 4.0})

    def screen(self, round):
        norms = {site: sketch.norm() for site, sketch in round.sketches.items()}
        cap = round.options["ratio"] * median_low(norms.values())
        over = Verdict(accepted=False, reason="its update is over the cap", trust=0)
        return Screened({site: over for site, norm in norms.items() if norm > cap})


NORM_CAP = NormCap()
