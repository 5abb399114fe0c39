"""A partition: each site's share of the benign rows, and then of each attack family's."""

import numpy as np


def halving(families, sites, alpha, generator):
    """Each site has half as much traffic as the one before."""
    return np.tile(0.5 ** np.arange(sites), (1 + len(families), 1))
