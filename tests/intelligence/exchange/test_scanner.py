"""A scanner sweeps three sites and guesses passwords there, and the fourth is warned before it comes."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from fedids.detection.run import detect
from fedids.federation.messages import kind_of
from fedids.federation.transports.inprocess import InProcess
from fedids.flows import read_flows
from fedids.intelligence.exchange.campaigns import read_campaigns
from fedids.intelligence.exchange.embedded import exchange_in_process
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.indicators import read_indicators
from fedids.intelligence.verdicts import give_verdict
from fedids.intelligence.watchlist import Watchlist
from fedids.simulation.synthetic.traffic import SCANNER, write_live_logs
from tests.detection.office import HOST, Conn, found_in
from tests.detection.support import HOUR, rule_model, scan, write_log
from tests.intelligence.support import SITES, files_in, leaked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    # The model judges by minutes of the clock, so another second would flag other flows.
    start = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(hours=1)
    written = write_live_logs(tmp_path_factory.mktemp("logs"), flows=400, start=start)
    return {site: written[site] for site in SITES}


def meet_the_scanner(logs, folder):
    states = {site: folder / site / "state" for site in SITES}
    for site, state in states.items():
        detect(rule_model(), logs[site].attacked, state=state)
    return states


def assert_one_campaign(centre):
    (campaign,) = (one for one in read_campaigns(centre) if one.token)
    assert campaign.title == "Brute force from one outside address at 3 sites"
    assert list(campaign.sites) == ["east", "north", "south"]
    assert campaign.listed_until > datetime.now(UTC) + timedelta(hours=21)


def first_probe(logs):
    return read_flows(logs["west"].later).table.filter(src_ip=SCANNER)["uid"][0]


def assert_no_address(logs, contents, folder):
    table = read_flows([log.attacked for log in logs.values()]).table
    addresses = pl.concat([table["src_ip"], table["dst_ip"]]).unique().to_list()
    assert leaked(addresses, contents) == []
    assert SCANNER in leaked([SCANNER], files_in(folder / "north/state")), "the search can find one"


def test_forged_packets_list_nobody(world, tmp_path):
    """The same sweep at two sites, which needs no answer and so could come from anyone."""
    log = write_log(tmp_path / "conn.log", scan(12 * HOUR, SCANNER))
    for site in ("north", "east"):
        found = detect(rule_model(), log, state=world.state(site)).incidents
        assert [(one.host, one.family) for one in found] == [(SCANNER, "scan")]
        give_verdict(world.state(site), found[0].id, "true")
    assert world.exchange() == []
    assert world.listed() == []


@pytest.mark.parametrize(("replied", "listed"), [(4 * 60, []), (4 * 60 + 1200, [SCANNER])])
def test_packets_to_an_open_port_list_their_source_only_if_the_server_sent_data(
    world, tmp_path, replied, listed
):
    """Four packets each way, as forged ones and their SYN-ACKs would be."""
    tries = [Conn(10 * HOUR + 5 * n, SCANNER, HOST, 22, 900, replied, "S1") for n in range(200)]
    for site in ("north", "east"):
        found = found_in(tmp_path, tries, hours=1, state=world.state(site))
        assert [one.family for one in found] == ["brute-force"]
    world.exchange()
    assert [one.address for one in world.listed()] == listed


def test_in_one_process(logs, tmp_path, monkeypatch):
    received, carry = [], InProcess.exchange

    def tapped(transport, requests, timeout):
        answers = carry(transport, requests, timeout)
        received.extend(answers.values())
        return answers

    monkeypatch.setattr(InProcess, "exchange", tapped)
    states, run = meet_the_scanner(logs, tmp_path), tmp_path / "run"
    for _ in range(2):
        exchange_in_process(run, states, Sharing(share=True))
        assert_one_campaign(run)

    assert detect(rule_model(), logs["west"].later).incidents == [], "three probes alone raise nothing"
    west = states["west"]
    (warned,) = detect(rule_model(), logs["west"].later, state=west, watchlist=Watchlist(west)).incidents
    assert (warned.host, warned.count, warned.samples[0].uid) == (SCANNER, 3, first_probe(logs))
    assert warned.notes == (f"{SCANNER} is listed: east, north and south reported it (brute-force).",)
    assert [one.address for one in read_indicators(west)] == [SCANNER]
    assert list(map(kind_of, received)).count("Sightings") == 8
    assert_no_address(logs, [*received, *files_in(run)], tmp_path)
