"""Files that format version 1 wrote for the demo's synthetic traffic still open, and newer ones do not."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.core.versioned import read_if_present
from fedids.intelligence.exchange import correlator, reporter
from fedids.intelligence.exchange.campaigns import Campaigns, read_campaigns
from fedids.intelligence.indicators import Matches, StoredIndicators, read_indicators
from fedids.intelligence.verdicts import with_verdicts
from fedids.intelligence.watchlist import Watchlist
from tests.intelligence.support import SCANNER, attack
from tests.paths import ROOT

STORED = ROOT / "tests/stored/intelligence-1"
KINDS = {
    "campaigns.json": Campaigns,
    "indicators.json": StoredIndicators,
    "matches.json": Matches,
    "notices.json": correlator._Notices,
    "sightings.json": correlator._Period,
    "sightings.key": reporter._SiteState,
}


def test_the_files_still_tell_of_the_scanner():
    (campaign,) = read_campaigns(STORED)
    (listed,) = read_indicators(STORED, campaign.last.timestamp())
    assert (listed.address, listed.token, listed.sites) == (SCANNER, campaign.token, tuple(campaign.sites))
    rows = with_verdicts(pl.DataFrame(schema={"label": pl.String}), STORED)
    assert set(rows.select("src_ip", "label").iter_rows()) == {(SCANNER, "scan")}


def test_a_token_whose_address_the_site_had_not_met_still_matches(tmp_path):
    held = json.loads((STORED / "indicators.json").read_text())
    (tmp_path / "indicators.json").write_text(json.dumps(held | {"met": []}))
    now = read_campaigns(STORED)[0].last.timestamp()
    assert [one.address for one in read_indicators(tmp_path, now)] == [None]
    assert list(Watchlist(tmp_path, lambda: now).lookup(pl.Series([SCANNER, "203.0.113.1"]))) == [SCANNER]


def test_an_exchange_goes_on_from_them(world):
    shutil.copytree(STORED, world.centre)
    shutil.copytree(STORED, world.state("west"))
    world.see("north east", attack("203.0.113.1"))
    assert len(world.exchange()) == 2
    assert [one.address for one in world.listed()] == ["203.0.113.1"]


@pytest.mark.parametrize("name", KINDS)
def test_each_opens_and_a_newer_one_is_refused(tmp_path, name):
    path = Path(shutil.copy(STORED / name, tmp_path))
    assert read_if_present(path, KINDS[name]).version == 1
    path.write_text(path.read_text().replace('"version":1', '"version":99', 1))
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        read_if_present(path, KINDS[name])
