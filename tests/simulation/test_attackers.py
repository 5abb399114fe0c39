"""Every simulated attacker on small synthetic tables: it does harm undefended, and none when screened."""

from functools import cache

import numpy as np
import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions, frame_flows
from fedids.learning.rounds import Diverged
from fedids.simulation.attackers import ATTACKS, AttackSettings, choose, corrupt
from fedids.simulation.attacks import backdoor
from fedids.simulation.config import make_config
from fedids.simulation.simulate import simulate
from tests.defence import screener
from tests.learning.tables import prepare

pytestmark = pytest.mark.slow

SITES, ATTACKERS = 4, 1
SETTINGS = {"hidden": (48, 24), "rounds": 20, "local_steps": 15, "batch_size": 128}
FAMILIES = ("benign", "dos", "scan", "botnet")


def frame(seed, labels=FAMILIES):
    """Families that overlap a little, as real ones do."""
    centres = dict(zip(FAMILIES, np.random.default_rng(0).normal(2, 0.6, (4, 12)), strict=True))
    generator = np.random.default_rng([1, seed])
    names = generator.choice(labels, 2000)
    values = np.exp([centres[name] for name in names] + generator.normal(0, 0.6, (2000, 12)))
    return pl.DataFrame(values).with_columns(label=pl.Series(names))


def flows(seed, labels=FAMILIES):
    return frame_flows(frame(seed, labels), ReadOptions())


def train(tables, attack=None, screened=True):
    """The error rate on honest validation rows, the model, the attackers, and all sites ever excluded."""
    honest, plan, _ = prepare(tables, **SETTINGS)
    attackers = corrupt(honest, AttackSettings(name=attack, attackers=ATTACKERS), 0)
    state, _, excluded = screener.train(honest | attackers, plan, screened=screened)
    count, _, correct = sum(honest[site].validation_counts(plan, state) for site in honest)
    return 1 - correct / count, plan.model(state.weights), set(attackers), set(excluded)


@cache
def like_sites():
    return {f"s{n}": flows(n).table for n in range(SITES)}


@pytest.mark.parametrize("attack", ["sign-flip", "scale", "noise", "ipm", "label-flip", "sleeper"])
def test_an_attack_bites_and_is_stopped(attack):
    errors, _, attackers, excluded = train(like_sites(), attack)
    assert excluded
    assert excluded <= attackers
    assert errors < 0.1
    try:
        undefended = train(like_sites(), attack, screened=False)[0]
    except Diverged:
        undefended = 1
    assert undefended > errors + 0.04


def test_the_informed_attacker_stays_inside_the_checks_and_does_harm():
    errors, _, _, excluded = train(like_sites(), "informed")
    assert not excluded
    assert errors > train(like_sites())[0]


@pytest.mark.parametrize(
    "labels",
    [
        lambda n: ("benign", FAMILIES[1 + n % 3]),
        lambda n: ("benign", "dos", "scan") + ("botnet",) * (n == 0),
    ],
    ids=["one family a site", "one site alone sees a family"],
)
def test_honest_sites_that_differ_are_never_excluded(labels):
    errors, _, _, excluded = train({f"s{n}": flows(n, labels(n)).table for n in range(SITES)})
    assert not excluded
    assert errors < 0.2


@pytest.mark.parametrize("attack", ["scale", "nan"])
def test_through_the_protocol_the_model_is_that_of_the_honest_sites_alone(tmp_path, attack):
    frames, quick = {f"s{n}": frame(n) for n in range(5)}, SETTINGS | {"rounds": 4}
    settings = quick | {"baselines": False, "personalisation": "off"}
    attacked = simulate(make_config(None, settings | {"attack.name": attack}), tmp_path / "a", frames=frames)
    [attacker] = attacked.metrics["attackers"]
    alone = simulate(make_config(None, settings | {"absent": [attacker]}), tmp_path / "b", frames=frames)
    np.testing.assert_allclose(attacked.model.weights, alone.model.weights, atol=1e-3)


def test_among_three_sites_an_attack_voids_the_rounds_and_says_why(tmp_path):
    settings = SETTINGS | {"attack.name": "scale"}
    with pytest.raises(FedidsError, match=r"too few sites to exclude any.*larger than the bound"):
        simulate(make_config(None, settings), tmp_path / "run", frames={f"s{n}": frame(n) for n in range(3)})


def test_the_attackers_vary_with_the_seed():
    sites = [f"s{n}" for n in range(SITES)]
    assert len({tuple(choose(sites, 2, seed)) for seed in range(9)}) > 3
    with pytest.raises(FedidsError, match="only 4 sites"):
        choose(sites, 11, 0)
    with pytest.raises(ValueError, match=", ".join(ATTACKS)):
        AttackSettings(name="flip")


def test_a_trigger_of_one_s_own_sets_only_its_columns_and_a_mistyped_one_is_refused():
    table = flows(0).table
    added = backdoor.poisoned(table, {"table.column_5": 4242}, (0,))[table.height :]
    assert added["table.column_5"].unique().to_list() == [4242]
    assert added["table.column_0"].is_in(table["table.column_0"].to_list()).all()
    with pytest.raises(FedidsError, match=r"names column_5, but .* table\.column_5"):
        backdoor.poisoned(table, {"column_5": 4242}, (0,))


def test_only_the_whole_default_defence_trains_against_triggers(tmp_path):
    def weights(defence):
        frames = {f"s{n}": frame(n).rename({"column_0": "duration"}) for n in range(3)}
        sized = {
            s: f.with_columns(src_packets=1, dst_packets=1, src_bytes=40, dst_bytes=40)
            for s, f in frames.items()
        }
        settings = SETTINGS | {"rounds": 2, "baselines": False, "personalisation": "off", "defence": defence}
        return simulate(make_config(None, settings), tmp_path / defence, frames=sized).model.weights

    assert weights("sketch-only").tolist() == weights("none").tolist() != weights("blind").tolist()
