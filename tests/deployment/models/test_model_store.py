import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.detection.model.gain import Gain
from fedids.features.inputs import Feature
from fedids.learning.plan.planning import Schema, make_plan
from fedids.learning.settings import Training
from fedids.models.file import load_model, save_model

NOTHING_KNOWN = Comparison(candidate=Figures())


def model_of(value):
    plan = make_plan(Training(hidden=(2,)), {"a": Schema(features=(Feature("duration"),), rows=9)}, 1)
    return plan.model(np.full(plan.size, value, np.float32))


@pytest.fixture
def store(tmp_path):
    store = ModelStore(tmp_path)
    for number in (1, 2, 3):
        store.add(model_of(number), 10 * number, NOTHING_KNOWN)
    return store


def active_weight(store):
    return load_model(store.active_path).weights[0]


def test_a_model_is_only_a_candidate_until_it_is_promoted(store):
    assert [entry.standing for entry in store.entries()] == ["earlier", "earlier", "candidate"]
    assert not store.active_path.exists()
    store.promote()
    assert (active_weight(store), store.candidate()) == (3, None)


def test_rollbacks_retrace_the_promotions(store):
    for number in (2, 1, 3, 1):
        store.promote(number)
    assert store.previous().number == 3
    assert [store.rollback().number for _ in range(3)] == [3, 1, 2]
    assert (active_weight(store), store.previous()) == (2, None)
    with pytest.raises(FedidsError, match="none to go back to"):
        store.rollback()


def test_a_promotion_that_was_cut_short_did_not_happen(store, monkeypatch):
    store.promote(1)
    store.promote(2)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.symlink_to", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.promote(3)
    assert store.active().number == 2
    assert store.rollback().number == 1


def test_an_older_model_is_not_added(store):
    with pytest.raises(FedidsError, match="no newer"):
        store.add(model_of(4), 20, NOTHING_KNOWN)


def test_a_changed_file_is_not_promoted(store):
    save_model(replace(model_of(3), weights=model_of(9).weights), store.path(3))
    with pytest.raises(FedidsError, match="is not the model that arrived"):
        store.promote()


def test_an_operators_own_file_is_not_overwritten(store):
    save_model(model_of(7), store.active_path)
    with pytest.raises(FedidsError, match="put there by hand"):
        store.promote()
    assert active_weight(store) == 7


@pytest.mark.parametrize(
    ("candidate", "active", "no_worse"),
    [
        (Figures(), None, True),
        (Figures(f1=0.9, incidents_per_day=18), Figures(f1=0.8, incidents_per_day=9), True),
        (Figures(f1=1, incidents_per_day=2016), Figures(f1=1, incidents_per_day=144), False),
        (Figures(f1=0.7, incidents_per_day=9), Figures(f1=0.8, incidents_per_day=9), False),
        (Figures(f1=0.8), Figures(f1=0.8), True),
        (Figures(f1=0.7), Figures(f1=0.8), False),
        (Figures(incidents_per_day=8), Figures(incidents_per_day=10), True),
        (Figures(incidents_per_day=11), Figures(incidents_per_day=10), False),
        (Figures(incidents_per_day=0), Figures(incidents_per_day=10), False),
        (Figures(f1=0.9), Figures(), False),
    ],
)
def test_when_a_candidate_counts_as_no_worse(candidate, active, no_worse):
    assert Comparison(candidate=candidate, active=active).no_worse == no_worse


def test_list_promote_and_rollback_are_one_command_each(store, tmp_path, fedids):
    store.promote(1)
    assert "Model 3 is active" in fedids("model", "promote", tmp_path).stdout
    assert "Model 1 is active again" in fedids("model", "rollback", tmp_path).stdout
    listed = json.loads(fedids("model", "list", tmp_path, "--json").stdout)
    assert [entry["standing"] for entry in listed] == ["active", "earlier", "candidate"]


def test_the_list_says_what_a_model_gained(store, fedids, tmp_path):
    gain = asdict(Gain(only=[("10.0.0.7", "Botnet")], sooner=[], hosts_alone=2))
    store.add(model_of(4), 40, Comparison(candidate=Figures(), gain=gain))
    assert (
        fedids("model", "list", tmp_path).stdout.count("Only the shared model names 10.0.0.7 (botnet)") == 1
    )
