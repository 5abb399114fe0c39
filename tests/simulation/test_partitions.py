import numpy as np
import polars as pl
import pytest

from fedids.simulation.partitions import PARTITIONS, deal

LABELS = pl.Series(["normal"] * 600 + ["neptune"] * 200 + ["smurf"] * 100 + ["satan"] * 90 + ["perl"] * 10)


def counts(partition, sites, alpha=0.5):
    owner = deal(LABELS, partition, sites, alpha, 0)
    return [dict(LABELS.filter(owner == site).value_counts().iter_rows()) for site in range(sites)]


@pytest.mark.parametrize("partition", PARTITIONS)
def test_every_row_goes_to_one_site_by_the_seed(partition):
    assert sum(sum(site.values()) for site in counts(partition, 7)) == len(LABELS)
    first, again, other = (deal(LABELS, partition, 7, 0.5, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_iid_is_stratified():
    assert {(site["normal"], site["satan"], site["perl"]) for site in counts("iid", 5)} == {(120, 18, 2)}


def test_label_gives_benign_and_one_family_or_more_where_sites_are_few():
    assert [set(site) - {"normal"} for site in counts("label", 4)] == [
        {"neptune", "smurf"},
        {"satan"},
        {"perl"},
        {"neptune", "smurf"},
    ]
    assert [set(site) for site in counts("label", 2)] == [
        {"normal", "neptune", "smurf", "perl"},
        {"normal", "satan"},
    ]


def test_a_smaller_alpha_skews_more():
    def spread(alpha):
        return np.std([site.get("normal", 0) for site in counts("dirichlet", 10, alpha)])

    assert spread(0.1) > 5 * spread(100)
