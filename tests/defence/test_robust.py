import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.defence.robust import RULES
from fedids.ledger.charter import Rules


def by_flower(name, updates, attackers):
    flower = pytest.importorskip("flwr.server.strategy.aggregate")
    results = [([row], 1) for row in updates]
    return {
        "median": lambda: flower.aggregate_median(results),
        "trimmed-mean": lambda: flower.aggregate_trimmed_avg(results, (attackers + 0.1) / len(updates)),
        "krum": lambda: flower.aggregate_krum(results, attackers, 0),
        "multi-krum": lambda: flower.aggregate_krum(results, attackers, len(updates) - attackers),
        "bulyan": lambda: flower.aggregate_bulyan(results, attackers, flower.aggregate_krum, to_keep=0),
    }[name]()[0]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("sites", "attackers"), [(3, 0), (7, 1), (10, 1), (12, 2), (15, 3)])
def test_each_rule_agrees_with_flower(name, sites, attackers):
    updates = np.random.default_rng(sites).normal(size=(sites, 50))
    np.testing.assert_allclose(RULES[name](updates, attackers), by_flower(name, updates, attackers))


@pytest.mark.parametrize("name", RULES)
def test_at_its_fewest_sites_a_rule_stays_among_the_honest_updates(name):
    updates = np.random.default_rng(0).uniform(1, 2, (RULES[name].fewest_sites(2), 20))
    updates[:2] = -1000
    combined = RULES[name](updates, 2)
    assert ((combined >= 1) & (combined <= 2)).all()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("sites", [1, 2, 3, 4])
def test_a_round_that_dropouts_have_thinned_still_gets_a_result(name, sites):
    np.testing.assert_allclose(RULES[name](np.full((sites, 5), 3.0), 4), np.full(5, 3.0))


@pytest.mark.parametrize(("name", "fewest"), [("trimmed-mean", 5), ("krum", 7), ("bulyan", 11)])
def test_too_few_sites_are_refused_before_training(name, fewest):
    rules = Rules(secure=False, defence=name, assumed_attackers=2)
    rules.check_site_count(fewest)
    with pytest.raises(FedidsError, match=f"at least {fewest} sites"):
        rules.check_site_count(fewest - 1)
