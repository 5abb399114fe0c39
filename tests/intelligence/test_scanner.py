"""A scanner sweeps three sites, and the fourth is warned before it comes: in one process, and on FLARE."""

import json
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from fedids.deployment.coordinating import DeployedCoordinator
from fedids.deployment.parties import DeployedParty
from fedids.detection.run import detect
from fedids.experiments.cluster import KEEPERS, Cluster, set_up
from fedids.experiments.traffic import SCANNER, write_live_logs
from fedids.federation.inprocess import InProcess
from fedids.federation.messages import kind_of
from fedids.flows import read_flows
from fedids.intelligence.campaigns import read_campaigns
from fedids.intelligence.embedded import exchange_in_process
from fedids.intelligence.indicators import read_indicators
from fedids.intelligence.reporter import Sharing
from fedids.intelligence.watchlist import Watchlist
from fedids.models.file import save_model
from tests.deployment.checks import edit
from tests.deployment.trapped import PROGRAM
from tests.detection.support import rule_model
from tests.intelligence.support import SITES, files_in, leaked


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    start = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
    written = write_live_logs(tmp_path_factory.mktemp("logs"), flows=400, start=start)
    return {site: written[site] for site in SITES}


def meet_the_scanner(logs, folder):
    states = {site: folder / site / "state" for site in SITES}
    for site, state in states.items():
        detect(rule_model(), logs[site].attacked, state=state)
    return states


def assert_one_campaign(centre):
    (campaign,) = read_campaigns(centre)
    assert campaign.title == "Scan from one outside address at 3 sites"
    assert list(campaign.sites) == ["east", "north", "south"]
    assert campaign.listed_until > datetime.now(UTC) + timedelta(hours=21)


def first_probe(logs):
    return read_flows(logs["west"].later).table.filter(src_ip=SCANNER)["uid"][0]


def assert_no_address(logs, contents, folder):
    table = read_flows([log.attacked for log in logs.values()]).table
    addresses = pl.concat([table["src_ip"], table["dst_ip"]]).unique().to_list()
    assert leaked(addresses, contents) == []
    assert SCANNER in leaked([SCANNER], files_in(folder / "north/state")), "the search can find one"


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
    assert warned.notes == (f"{SCANNER} is listed: east, north and south reported it (scan).",)
    assert list(map(kind_of, received)).count("Sightings") == 8
    assert_no_address(logs, [*received, *files_in(run)], tmp_path)


class _AllConnected(InProcess):
    def connected(self):
        return set(self.parties)


def found_ledger(folder):
    """An exchange needs no keeper, so they run here, once, and not as three more processes."""
    coordinator = DeployedCoordinator(folder / "coordinator")
    coordinator.attach(_AllConnected({name: DeployedParty(folder / name) for name in KEEPERS}))
    coordinator.attend()
    coordinator.role.close()


def test_on_flare_with_the_commands(logs, tmp_path, fedids):
    pytest.importorskip("nvflare")
    timing = {"check_seconds": 0.5, "sightings_seconds": 0.5}
    set_up(tmp_path, {site: log.quiet for site, log in logs.items()}, timing=timing)
    found_ledger(tmp_path)
    states, centre, west = meet_the_scanner(logs, tmp_path), tmp_path / "coordinator", tmp_path / "west"
    for site in SITES[:3]:
        edit(tmp_path / site / "site.toml", ("share = false", "share = true"))
    with Cluster(tmp_path, PROGRAM) as cluster:
        cluster.run("coordinator", *SITES)
        cluster.wait_for(
            "the fourth site is warned",
            lambda: [len(one.sites) for one in read_indicators(states["west"])] == [3],
        )
    assert_one_campaign(centre)
    assert "Scan from one outside address at 3 sites" in fedids("campaigns", centre).stdout

    save_model(rule_model(), tmp_path / "model.safetensors")
    detected = fedids("detect", tmp_path / "model.safetensors", logs["west"].later, "--state", states["west"])
    (alert,) = detected.stdout.splitlines()
    assert first_probe(logs) in alert
    assert "east, north and south reported it" in alert
    bundle = json.loads(fedids("indicators", "export", west).stdout)
    assert bundle["objects"][-1]["pattern"] == f"[ipv4-addr:value = '{SCANNER}']"

    received = [path.read_bytes() for path in tmp_path.glob("wire/*/*.out")]
    assert list(map(kind_of, received)).count("Sightings") >= 4
    assert_no_address(logs, [*received, *files_in(centre), cluster.log("coordinator").encode()], tmp_path)
