"""Scales encoded inputs to the range that a network learns from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedids.features.inputs import Floats, Integers, signed_log

# Inputs are clipped to this, so that a value far outside the fitted range cannot overflow the network.
LIMIT = 1e4


@dataclass(frozen=True, eq=False)
class Scaling:
    """Computes `(squash(x) - shift) * scale`, and then an optional projection on principal components.

    `squash` is the signed logarithm for the inputs marked in `log`, and leaves the others as they are.
    """

    log: Floats
    shift: Floats
    scale: Floats
    projection: Floats | None = None

    @property
    def width(self) -> int:
        return len(self.shift) if self.projection is None else self.projection.shape[1]

    def of(self, inputs: Integers) -> Self:
        """Return the scaling of these inputs only."""
        projection = None if self.projection is None else self.projection[inputs]
        return replace(
            self,
            log=self.log[inputs],
            shift=self.shift[inputs],
            scale=self.scale[inputs],
            projection=projection,
        )

    def apply(self, encoded: Floats) -> Floats:
        """Return the scaled inputs. This overwrites `encoded`."""
        for values, log, shift, scale in zip(encoded.T, self.log, self.shift, self.scale, strict=True):
            if log:
                values[:] = signed_log(values)
            if shift:
                values -= shift
            if scale != 1:
                values *= scale
            if not log and (shift or scale != 1):
                np.clip(values, -LIMIT, LIMIT, out=values)
        return encoded if self.projection is None else encoded @ self.projection
