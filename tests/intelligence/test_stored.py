"""Files that format version 1 wrote for the demo's synthetic traffic still open, and newer ones do not."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.intelligence import correlator, reporter
from fedids.intelligence.campaigns import Campaigns, read_campaigns
from fedids.intelligence.files import load
from fedids.intelligence.indicators import Held, Matches, read_indicators
from fedids.intelligence.verdicts import with_verdicts
from tests.intelligence.support import SCANNER

STORED = Path(__file__).parents[1] / "stored/intelligence-1"
KINDS = {
    "campaigns.json": Campaigns,
    "indicators.json": Held,
    "matches.json": Matches,
    "notices.json": correlator._Notices,
    "sightings.json": correlator._Period,
    "sightings.key": reporter._Memory,
}


def test_the_files_still_tell_of_the_scanner():
    (campaign,) = read_campaigns(STORED)
    (listed,) = read_indicators(STORED, campaign.last.timestamp())
    assert (listed.address, listed.token, listed.sites) == (SCANNER, campaign.token, tuple(campaign.sites))
    rows = with_verdicts(pl.DataFrame(schema={"label": pl.String}), STORED)
    assert set(rows.select("src_ip", "label").iter_rows()) == {(SCANNER, "scan")}


@pytest.mark.parametrize("name", KINDS)
def test_each_opens_and_a_newer_one_is_refused(tmp_path, name):
    path = Path(shutil.copy(STORED / name, tmp_path))
    assert load(path, KINDS[name]).version == 1
    path.write_text(path.read_text().replace('"version":1', '"version":2', 1))
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        load(path, KINDS[name])
