"""The settings are not the coordinator's to choose, and no approval takes a site past its own bounds."""

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.federation.embedded import federate
from fedids.federation.policy import Policy
from fedids.federation.site import Site
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.learning.privacy import bounds
from fedids.ledger import entries
from fedids.ledger.charter import Schedule, Terms
from fedids.ledger.contracts import openings
from fedids.secagg import ring
from tests.federation.rig import UNSCREENED, begin, finish_round
from tests.federation.toy import Toy, toys, training
from tests.learning.tables import table

pytestmark = pytest.mark.slow

ONE_ROW = {"batch_size": 1, "local_steps": 1, "hidden": (512,), "learning_rate": 1, "server_rate": 1e-9}


def rows_read(folder):
    """How many sites' raw rows are in the first sum, as its input weights over its input biases."""
    learners = {f"s{n}": LocalLearner(SiteData(f"s{n}", table(seed=n), 0)) for n in range(3)}
    with federate(learners, folder, UNSCREENED, seed=0) as federation:
        begin(federation, optimiser="sgd", **ONE_ROW)
        finish_round(federation)
        ledger, plan = federation.coordinator.ledger, federation.coordinator.chain.run.plan
        total = ring.signed(ring.unpack(ledger.agreed_block(len(ledger) - 1).data))[: plan.size]
    tensors = plan.architecture.unflatten(total.astype(float))
    live = tensors["input.bias"] != 0
    guesses = (tensors["input.weight"][:, live] / tensors["input.bias"][live]).T
    inputs = (learner.examples(plan).inputs for learner in learners.values())
    return sum(np.abs(rows[:, None] - guesses).max(axis=2).min() < 1e-3 for rows in inputs)


def test_one_row_a_round_gives_the_rows_away_unless_keepers_or_sites_refuse(tmp_path, monkeypatch):
    with pytest.raises(FedidsError, match="batch_size must be from 16"):
        rows_read(tmp_path / "guarded")
    monkeypatch.setattr(Schedule, "check", lambda *_: None)
    with pytest.raises(FedidsError, match="s0, s1, s2: batch_size must be from 16"):
        rows_read(tmp_path / "sites alone")
    monkeypatch.setattr(bounds, "check_settings", lambda _: None)
    monkeypatch.setattr(bounds, "check_round", lambda *_: None)
    assert rows_read(tmp_path / "unguarded") == 3


@pytest.mark.parametrize(
    "hostile",
    [
        {"epsilon": 2, "row_clip": 1e-34},
        {"epsilon": 2, "learning_rate": 1e19},
        {"gradient_clip": 1e-20},
        {"server_rate": 1e-50},
        {"learning_rate": 1e-9},
        {"batch_size": 16, "local_steps": 2},
        {"batch_size": 16, "fewest_steps": 1},
        {"learning_rate": 1, "weight_decay": 1},
        {"hidden": (2048,)},
        {"rounds": 100_000},
    ],
    ids=str,
)
def test_settings_out_of_bounds_are_refused_by_the_contract_and_by_a_site(tmp_path, hostile):
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:
        opening = entries.Opening(
            settings=training(**hostile), schedule=Schedule(), offers=(), warm_start=None
        )
        with pytest.raises(FedidsError, match="to keep a site's rows hidden"):
            federation.coordinator.ledger.draft(opening, b"")
        with pytest.raises(FedidsError, match="to keep a site's rows hidden"):
            Policy().check(federation.charter, opening.settings)


def test_a_round_in_epochs_must_draw_enough_rows(tmp_path):
    with federate(toys(3, rows=5000), tmp_path, UNSCREENED, seed=0) as federation:
        assert "must draw 128 rows" in federation.run(training(local_epochs=1e-6, batch_size=16)).message


def test_keepers_take_only_the_pinned_settings_and_an_approval_counts_once(tmp_path, monkeypatch):
    first, second = training(rounds=1), training(rounds=1, learning_rate=0.5)
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:
        coordinator = federation.coordinator
        coordinator.train(first, Schedule())
        used = coordinator.approvals(coordinator.chain.proposal(Terms(training=second, schedule=Schedule())))
        for settings in (second, first):
            coordinator.train(settings, Schedule())
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:
        coordinator, operators = federation.coordinator, federation.coordinator.approvals
        coordinator.approvals = lambda _: ()
        assert coordinator.train(first, Schedule()).usable
        with pytest.raises(FedidsError, match="approval of 3 keepers, and has 0"):
            coordinator.begin(first, Schedule(sample=0.9))
        coordinator.approvals = lambda _: used
        with pytest.raises(FedidsError, match="approved something else"):
            coordinator.begin(second, Schedule())

        # A coordinator that skips its own check meets the keepers'.
        def at_keepers_only(chain, *given, check=openings.check_terms):
            if chain is not coordinator.chain:
                check(chain, *given)

        coordinator.approvals = lambda wanted: operators(wanted)[:1] * 3
        monkeypatch.setattr(openings, "check_terms", at_keepers_only)
        with pytest.raises(FedidsError, match=r"Propose needs 3 keepers.*approval of 3 keepers, and has 1"):
            coordinator.begin(second, Schedule())


def test_a_site_with_a_handful_of_rows_only_receives_the_model(tmp_path):
    with federate(toys(3) | {"tiny": Toy("tiny", rows=31)}, tmp_path, UNSCREENED, seed=0) as federation:
        assert "tiny" not in federation.run(training(rounds=1)).plan.sites
        assert federation.coordinator.deliver() == []


def test_a_site_trains_only_so_often(tmp_path, monkeypatch):
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:

        def takes_part():
            site = Site(
                tmp_path / "parties/site0", federation.charter, Toy("site0"), Policy(trainings_per_day=2)
            )
            federation.transport.parties["site0"] = site
            return "site0" in federation.coordinator.train(training(rounds=1), Schedule()).plan.sites

        assert [takes_part() for _ in range(3)] == [True, True, False]
        monkeypatch.setattr("fedids.federation.site.DAY", 0)
        assert takes_part()
