"""The screening contract: verdicts on updates from their sketches alone.

Every keeper and every auditor reruns `screen`, so it must give the same result on any machine: integers,
or floats under + - * / and sqrt in a fixed order. No BLAS, no library sums of floats, no exp or log.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import Field, JsonValue

from fedids.trust.records import Record
from fedids.trust.ring import STEP, Integers

Standing = dict[str, JsonValue]


class Screening(Record):
    """The defence's settings, pinned in the first block."""

    norm_ratio: float = Field(default=4.0, gt=1)


@dataclass(frozen=True)
class Sketch:
    """One site's update as the keepers see it, by the number of each block that the site holds.

    Multiply by ring.STEP for the update's own units. `random` has up to 64 rows for a block, whose entries
    are 0 half the time and else +1 or -1. They are new each round, and the same for all sites.
    `probes` has the plan's fixed rows, applied to that block's weights alone.
    """

    random: Mapping[int, Integers]
    probes: Mapping[int, Integers]
    staleness: int

    def norm(self, block: int) -> float:
        """An estimate of the Euclidean norm of one block of the update."""
        rows = self.random[block].tolist()
        return STEP * math.sqrt(2 * sum(value * value for value in rows) / len(rows))


class Verdict(Record):
    accepted: bool
    reason: str = ""
    trust: float = Field(default=1.0, ge=0, le=1)


@dataclass(frozen=True)
class Screened:
    verdicts: Mapping[str, Verdict]  # one for each sketch
    standing: Standing  # what the next round's screening is given
    barred: frozenset[str] = frozenset()  # members not in good standing, whether or not they took part


def screen(settings: Screening, standing: Standing, sketches: Mapping[str, Sketch]) -> Screened:
    """Sketches arrive sorted by site, and within ring.SKETCH_LIMIT. A training starts with empty standing."""
    verdicts = dict.fromkeys(sketches, Verdict(accepted=True))
    for block in sorted({block for sketch in sketches.values() for block in sketch.random}):
        norms = {site: sketch.norm(block) for site, sketch in sketches.items() if block in sketch.random}
        usual = statistics.median(norms.values())
        for site, norm in norms.items():
            if norm > settings.norm_ratio * usual > 0:
                reason = f"its update is {norm / usual:.1f} times the usual size"
                verdicts[site] = Verdict(accepted=False, reason=reason, trust=0.0)
    return Screened(verdicts, standing)
