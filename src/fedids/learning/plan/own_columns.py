"""Blanks a format's own columns in some rows, so that what a model learns also holds at other sensors."""

from collections.abc import Sequence

import numpy as np

from fedids.features.inputs import Feature, positions
from fedids.learning.plan.examples import Examples
from fedids.models.model import can_do_without

_BLANKED_SHARE = 0.5


def blank_own_columns(features: Sequence[Feature], examples: Examples) -> None:
    """Zero the format's own inputs in half of the training rows, if the model can do without them.

    Each row's own values decide whether it is blanked, so that no row affects another, as differential
    privacy requires.
    """
    own = [feature for feature in features if feature.format and can_do_without(feature.format, features)]
    if own:
        lots = examples.inputs.view(np.uint32).sum(axis=1, dtype=np.uint32) * np.uint32(0x9E3779B1)
        rows = examples.training[lots[examples.training] < _BLANKED_SHARE * 2**32]
        examples.inputs[np.ix_(rows, positions(own, features))] = 0
