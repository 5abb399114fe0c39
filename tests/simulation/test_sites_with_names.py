"""Sites that label themselves train together, whether or not each of them logs names."""

import pytest

import fedids
from fedids.features.context import DOUBTFUL_PEER
from fedids.features.inputs import spans
from fedids.simulation.config import make_config
from fedids.simulation.scenario import load_scenario
from tests.detection.office import HOST, SERVER, browsing, calls, clock, write_conns, write_lookups

pytestmark = pytest.mark.slow


def sites_in(folder, with_names):
    """Four sites with a bot each, of which the first few log its lookup."""
    for n in range(4):
        write_conns(folder / f"s{n}/conn.log", [*browsing(6, n), *calls(clock(60, 6, 0.3, 1))])
        if n < with_names:
            write_lookups(folder / f"s{n}/dns.log", [(0, HOST, "c2.rare.example", "NOERROR", SERVER)])
    return {f"s{n}": [folder / f"s{n}"] for n in range(4)}


@pytest.mark.parametrize(("with_names", "learned"), [(2, False), (3, True)])
def test_the_doubt_is_shared_by_three_sites_or_else_has_no_effect(tmp_path, with_names, learned):
    run = fedids.train(out=tmp_path / "run", sites=sites_in(tmp_path, with_names), rounds=3)
    model = fedids.load(run.folder / "sites/s3/model.safetensors")
    weights = model.architecture.unflatten(model.weights)["input.weight"]
    assert weights[spans(model.features)[DOUBTFUL_PEER]].any() == learned


def test_principal_components_leave_the_doubt_out(tmp_path):
    run = fedids.train(out=tmp_path / "run", sites=sites_in(tmp_path, 2), rounds=3, pca=8, scaling="standard")
    assert not fedids.load(run.folder / "model.safetensors").reads_peers


def test_a_test_set_has_the_doubt_too(tmp_path):
    sites = sites_in(tmp_path, 4)
    log = sites["s3"][0] / "conn.log"
    header, fields, rest = log.read_text().partition("resp_ip_bytes\n")
    log.write_text(f"{header}{fields[:-1]}\tlabel\n" + rest.replace("\n", "\tbenign\n"))
    scenario = load_scenario(make_config(None, {"data.test": sites.pop("s3"), "data.site": sites}))
    (test,) = scenario.tests[None]
    assert test.table.filter(dst_ip=SERVER)[DOUBTFUL_PEER].min() == 1
