"""Deals one data set out to simulated sites."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.plugins import Registry
from fedids.models.model import BENIGN, class_names

# A partition takes the rows of each attack family (most common first), the number of sites, Dirichlet's alpha
# and a generator. It returns [1 + families, sites].
# Row 0 is each site's share of the benign rows, and the others its share of each family.
Shares = Callable[[list[int], int, float, np.random.Generator], NDArray[np.float64]]


def _iid(
    families: list[int], sites: int, alpha: float, generator: np.random.Generator
) -> NDArray[np.float64]:
    return np.ones((1 + len(families), sites))


def _label(
    families: list[int], sites: int, alpha: float, generator: np.random.Generator
) -> NDArray[np.float64]:
    """Give each site benign traffic and one family. With more families than sites, a site takes several."""
    shares = np.zeros((1 + len(families), sites))
    shares[0] = 1
    for turn in range(max(sites, len(families)) if families else 0):
        shares[1 + turn % len(families), turn % sites] = 1
    return shares


def _dirichlet(
    families: list[int], sites: int, alpha: float, generator: np.random.Generator
) -> NDArray[np.float64]:
    return generator.dirichlet(np.full(sites, alpha), 1 + len(families))


PARTITIONS: Registry[Shares] = Registry("partition", {"iid": _iid, "label": _label, "dirichlet": _dirichlet})


def deal(labels: pl.Series, partition: str, sites: int, alpha: float, seed: int) -> NDArray[np.intp]:
    """Return the site of each row. Unlabelled rows are spread like benign ones."""
    generator = np.random.default_rng(seed)
    families = class_names(labels, "family").fill_null(BENIGN)
    if families.n_unique() <= 2:  # With only one attack family, deal by the data's own labels.
        families = class_names(labels, "own").fill_null(BENIGN)
    counts = dict(families.filter(families != BENIGN).value_counts().iter_rows())
    attacks = sorted(counts, key=lambda name: (-counts[name], name))
    shares = PARTITIONS[partition]([counts[name] for name in attacks], sites, alpha, generator)
    owner = np.zeros(len(labels), np.intp)
    for name, share in zip([BENIGN, *attacks], shares, strict=True):
        rows = generator.permutation((families == name).arg_true().to_numpy())
        points = (np.arange(len(rows)) + 0.5) / len(rows) if len(rows) else np.empty(0)
        owner[rows] = np.searchsorted(np.cumsum(share) / share.sum(), points)
    return owner
