"""Keeping what a model knows in the common record, so that it holds at every sensor."""

from collections.abc import Sequence

import numpy as np

from fedids.features.inputs import Feature, positions
from fedids.learning.plan.examples import Examples
from fedids.models.model import can_do_without

_BLANKED_SHARE = 0.5


def blank_own_columns(features: Sequence[Feature], examples: Examples) -> None:
    """Where the model may score other sensors' flows, half of the training rows look as those will.

    A row's own values decide, so that no row affects another, as differential privacy requires.
    """
    own = [feature for feature in features if feature.format and can_do_without(feature.format, features)]
    if own:
        lots = examples.inputs.view(np.uint32).sum(axis=1, dtype=np.uint32) * np.uint32(0x9E3779B1)
        rows = examples.training[lots[examples.training] < _BLANKED_SHARE * 2**32]
        examples.inputs[np.ix_(rows, positions(own, features))] = 0
