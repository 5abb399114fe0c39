"""Keeping what a model knows in the common record, so that it holds at every sensor."""

from collections.abc import Sequence

import numpy as np

from fedids.features.inputs import Feature, positions
from fedids.learning.examples import Examples
from fedids.models.scoring import LEAST_SHARE

_BLANKED_EVERY = 6


def blank_own_columns(features: Sequence[Feature], examples: Examples) -> None:
    """Where the model may score other sensors' flows, some training rows look as those will."""
    own = [feature for feature in features if feature.format]
    if len(features) - len(own) >= LEAST_SHARE * len(features):
        examples.inputs[np.ix_(examples.training[::_BLANKED_EVERY], positions(own, features))] = 0
