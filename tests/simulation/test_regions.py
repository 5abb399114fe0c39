"""`simulate --regions`, on small synthetic tables."""

import shutil

import pytest

from fedids.cli.deployment.ledger import verify
from fedids.core.errors import FedidsError
from fedids.reports.run_report import write_report
from tests.console.support import Visitor
from tests.console.test_parties import change
from tests.simulation.test_simulate import BARE, frame, run

pytestmark = pytest.mark.slow


def test_a_poisoning_region_is_excluded_and_reported(tmp_path, capsys):
    attack = {"attack.name": "scale", "attacking_regions": 1}
    done = run(tmp_path, **BARE, **attack, **{"data.sites": 12}, regions=4, rounds=2)
    regions, attackers = done.metrics["setup"]["regions"], done.metrics["attackers"]
    (guilty,) = (name for name, sites in regions.items() if sites == attackers)
    for entry in done.metrics["rounds"]:
        assert (guilty in entry["excluded"], entry["accepted"]) == (True, 9)
    page = write_report(tmp_path).read_text()
    assert "12 sites in 4 regions" in page
    assert f'{guilty} <span class="badge warn">excluded' in page
    assert "never excluded" not in page
    standing = Visitor(tmp_path).get(f"sites/{regions[min(regions.keys() - {guilty})][0]}/standing")
    assert "Updates accepted 2 in 2 rounds" in standing.text
    assert not [*tmp_path.rglob("identity.key"), *tmp_path.rglob("site.state")]

    verify(tmp_path)
    assert capsys.readouterr().out.count("is sound, and follows it") == 4
    region = tmp_path / "regions/region-1"
    with pytest.raises(FedidsError, match="is another's"):
        verify(region, parent=tmp_path / "regions/region-2")
    shutil.copy(tmp_path / "ledger.sqlite", region)
    with pytest.raises(FedidsError, match="is not a region's"):
        verify(tmp_path)
    change(region, "UPDATE blocks SET entry = '{}' WHERE number = 2")
    assert "The ledger of region-1 is damaged at block 2" in Visitor(tmp_path).first.text


def test_regions_in_processes_train_the_same_model(tmp_path):
    """With weights that stay at the sites, which have to come back."""
    settings = {"data.sites": 6, "regions": 2, "rounds": 2, "baselines": False, "personalisation": "fedper"}
    here, apart = (
        run(tmp_path / str(count), **settings, defence="none", processes=count) for count in (1, 2)
    )
    assert (here.model.weights == apart.model.weights).all()
    assert (here.site_models["site-4"].weights == apart.site_models["site-4"].weights).all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"regions": 3}, "region-1 is too small"),
        ({"regions": 1}, "greater than or equal to 2"),
        ({"regions": 2, "buffer": 3}, "cannot have a buffer"),
        ({"regions": 2, "secure": False, "defence": "median"}, "needs at least 3 regions"),
        ({"regions": 2, "cut_off.region-3": [1, 2]}, "neither a site nor a region"),
    ],
)
def test_what_regions_cannot_do_is_refused_before_anything_is_written(tmp_path, settings, reason):
    with pytest.raises(FedidsError, match=reason):
        run(tmp_path / "run", {None: frame(rows=600)}, **{"data.sites": 6}, **settings)
    assert not (tmp_path / "run").exists()
