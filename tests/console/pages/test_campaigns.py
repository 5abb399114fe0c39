"""A run's campaigns, beside the incidents that its sites have for them."""

import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from fedids.detection.store.database import Store
from fedids.intelligence.exchange.campaigns import CAMPAIGNS_FILE, Campaign, Campaigns
from tests.console.support import Page, Visitor
from tests.intelligence.support import incident, record

START = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=3)
END = START + timedelta(hours=1)


def at(minutes):
    return (START + timedelta(minutes=minutes)).timestamp()


SCAN = incident(last=at(59), hours=1 / 60)
STRAY = incident("198.51.100.3", count=3, last=at(5))
NOISE = incident(None, count=140, last=at(110), hours=1.8, role="many")


@pytest.fixture
def run(made, tmp_path):
    """North and east are scanned amid noise, and west has only the noise."""
    shutil.copy(made.coordinator / "ledger.sqlite", tmp_path)
    seen = {"north": (SCAN, STRAY, NOISE), "east": (SCAN, NOISE)}
    for name, incidents in (seen | {"west": (NOISE,)}).items():
        record(tmp_path / "sites" / name / "state", *incidents)
    sites = dict.fromkeys((*seen, "west"), 150)
    spans = dict.fromkeys(sites, (START, END))
    surge = Campaign(families=("scan",), sites=sites, first=START, last=END, spans=spans)
    Campaigns(campaigns=(surge,)).write(tmp_path / CAMPAIGNS_FILE)
    return tmp_path


def pages_of(visitor):
    first = visitor.get("federation")
    link = next(link for link in first.links if "/campaigns/" in link)
    return first.text, visitor.get("campaigns").text, Page(visitor.client.get(link)).text


@pytest.mark.slow
def test_a_surge_has_the_times_of_the_scan_and_not_of_the_noise(run):
    _, listed, text = pages_of(Visitor(run))
    times = f"{SCAN.first:%F %R} {SCAN.last:%F %R}"
    assert all(f"{name} {times}" in text for name in ("north", "east"))
    assert f"Between {SCAN.first:%F %R} and {SCAN.last:%F %R}" in text
    assert f"west {START:%F %R} {END:%F %R} whole hours" in text
    assert times in listed


def test_verdicts_show_on_the_campaign_its_list_and_the_overview(run):
    visitor = Visitor(run)
    judged = {"north": SCAN, "east": SCAN, "west": NOISE}
    said = ("1 of 3 marked false", "2 of 3 marked false", "judged a false alarm")
    for (name, one), words in zip(judged.items(), said, strict=True):
        with Store(run / "sites" / name / "state") as store:
            store.set_verdict(one.id, "false")
        texts = pages_of(visitor)
        assert all(words in text for text in texts)
        assert re.search(f"{name} .* false alarm", texts[-1])


def test_no_campaign_is_ruled_out_before_sightings_were_compared(run):
    (run / CAMPAIGNS_FILE).unlink()
    assert "No sightings have been compared yet" in Visitor(run).get("campaigns").text
