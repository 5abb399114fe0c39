"""What the detector remembers of synthetic traffic, against what is counted straight from its flows."""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network

import polars as pl
import pytest

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.detection.engine import Engine
from fedids.detection.incidents.assets import AssetEntry
from fedids.detection.incidents.incident import Asset
from fedids.detection.incidents.triage.coverage import coverage_of
from fedids.detection.incidents.triage.suppressions import Suppression, matching
from fedids.detection.ingest.reading import unread
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.detection.store.recovery import recover
from fedids.detection.traffic import Traffic, pages, runs
from fedids.detection.traffic.queries import Totals
from fedids.detection.traffic.selection import Question
from fedids.detection.wording import size
from fedids.flows import ReadOptions
from tests.detection import router_traffic as router
from tests.detection.detectors.test_peers import FAMOUS, PROXY, RARE, Site, hourly_poll
from tests.detection.ingest.test_tenants import BY_SENSOR, write_stream
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    browsing,
    calls,
    clock,
    hourly,
    inside,
    outside,
    stored,
    write_conns,
)
from tests.detection.state import test_devices as devices
from tests.detection.support import DAY, HOUR
from tests.paths import STORED

HOSTS = [*map(inside, range(6)), "fd00::7", "fd00:0:0:1::7"]
PEERS = [*map(outside, range(30)), "10.0.0.53", "2001:db8::1", "2001:db8::2", "2001:db8:1::1"]


def mixed_traffic():
    """Two days of outbound, inbound and internal flows, of both versions of IP."""
    dice, conns = random.Random(0), []
    while len(conns) < 2000:
        ends = [dice.choice(HOSTS), dice.choice(PEERS)][:: dice.choice([1, 1, -1])]
        if (":" in ends[0]) == (":" in ends[1]):
            sizes = dice.randrange(400, 9000), dice.randrange(400, 9000)
            conns.append(Conn(dice.randrange(48 * HOUR), *ends, dice.choice([80, 443]), *sizes))
    return conns


def counted(conns):
    totals = {}
    for conn in conns:
        start = round(DAY + conn.at, 6)
        first, last, flows, sent, received = totals.get(key := conn[1:4], (start, start, 0, 0, 0))
        figures = flows + 1, sent + conn.sent, received + conn.received
        totals[key] = min(first, start), max(last, round(start + conn.duration, 6)), *figures
    return totals


def remembered(found):
    rows = found if isinstance(found, list) else found.iter_rows(named=True)
    totals = [
        (
            (row["host"], row["peer"], row["port"]),
            (row["first"].timestamp(), row["last"].timestamp(), row["flows"], row["sent"], row["received"]),
        )
        for row in rows
    ]
    assert len(totals) == len(dict(totals))
    return dict(totals)


def everything(state, **query):
    return Traffic(state).search(**query, limit=10**6).conversations


def after(folder, conns, **options):
    detect(None, write_conns(folder / "conn.log", conns), state=folder / "state", **options)
    return folder / "state"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Pages and runs are small here, so that rows are spread over many of them and are merged again."""
    folder = tmp_path_factory.mktemp("mixed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "PAGE_ROWS", 20)
        patch.setattr(runs, "_MOST_RECENT", 250)
        patch.setattr(runs, "_MOST_RUNS", 2)
        hourly(folder, mixed_traffic(), hours=3)
    return folder / "state"


@pytest.mark.slow
@pytest.mark.parametrize(
    "query",
    [
        {},
        {"host": HOSTS[0]},
        {"host": outside(3)},
        {"host": "10.1.0.0/30"},
        {"host": "fd00::/64"},
        {"peer": outside(7)},
        {"peer": "100.128.0.0/13"},
        {"peer": "2001:DB8:0::2"},
        {"peer": "2001:db8::/48"},
        {"peer": "::/0"},
        {"peer": "0.0.0.0/0", "host": "10.0.0.53"},
        {"peer": [outside(1), outside(22), "2001:db8::1"]},
    ],
)
def test_a_query_gives_the_totals_of_the_flows_that_match(mixed, query):
    def holds(end, address):
        networks = [end] if isinstance(end, str) else end
        return end is None or any(ip_address(address) in ip_network(one) for one in networks)

    conns = [
        c for c in mixed_traffic() if holds(query.get("host"), c.src) and holds(query.get("peer"), c.dst)
    ]
    assert conns
    with Store(mixed) as store:
        assert remembered(Traffic(store).conversations(**query)) == counted(conns)
    assert remembered([vars(one) for one in everything(mixed, **query)]) == counted(conns)
    answer = Traffic(mixed).search(**query, limit=1)
    assert answer.total == len(counted(conns))
    assert answer.hosts == (len({conn.src for conn in conns}) if "peer" in query else None)


@pytest.mark.parametrize("ends", [{"port": 80}, {"host": "10.1.0.0/30"}, {"peer": outside(7), "port": 443}])
def test_a_suppressions_preview_counts_the_flows_that_the_rule_matches(mixed, ends):
    rule = Suppression("a trial", datetime.now(UTC) + timedelta(1), **ends)
    flows = pl.DataFrame(
        [c[1:5] for c in mixed_traffic()], ["src_ip", "dst_ip", "dst_port", "sent"], orient="row"
    )
    flows = flows.filter(matching(flows, [rule]).is_not_null())
    hosts, peers = flows["src_ip"].n_unique(), flows["dst_ip"].n_unique()
    with Store(mixed) as store:
        said = coverage_of([rule], store).traffic
    assert f"that is {flows.height:,} flows from {hosts} hosts to {peers} peer" in said
    assert said.endswith(f"with {size(flows['sent'].sum())} sent.")


def test_one_file_gives_the_same_answer_as_many_runs(mixed, tmp_path):
    whole = after(tmp_path, mixed_traffic())

    def shown(state):
        return [vars(one) | {"sensor": None} for one in everything(state)]

    assert shown(whole) == shown(mixed)
    assert Traffic(whole).reach == Traffic(mixed).reach
    assert Traffic(whole).since.timestamp() == DAY + min(conn.at for conn in mixed_traffic())


@pytest.mark.parametrize("order", ["reported", "last", "first", "flows", "sent", "received"])
def test_pages_of_a_list_follow_one_another_in_its_order(mixed, order):
    every = everything(mixed, order=order)
    values = [getattr(one, "last" if order == "reported" else order) for one in every]
    assert values == sorted(values, reverse=order != "first")
    assert Traffic(mixed).search(order=order, limit=7, offset=14).conversations == every[14:21]


def test_each_conversation_says_why_it_was_or_was_not_reported(tmp_path):
    conns = [
        *calls(clock(290, 12, 0.2), port=4444),
        *calls(clock(290, 12, 0.2), outside(1), inside(1), port=4444),
        *calls(clock(290, 12, 0.2), outside(2), inside(2), port=4444),
        *(Conn(at, HOST, outside(3), sent=500 + 90 * n) for n, at in enumerate(at_random(900))),
        *calls([5, 900], outside(4)),
        *calls([5], outside(5), state="S0"),
        *calls(clock(600), outside(6), port=123, proto="udp", sent=76, received=76),
        *calls([5], "224.0.0.251", port=5353, proto="udp"),
        *calls(clock(60, 1), "10.0.0.80"),
        *calls([7], HOST, outside(7)),
        *(Conn(at, HOST, outside(8), sent=500 * 2 ** (n % 5)) for n, at in enumerate(clock(600, 2))),
        *(Conn(at, inside(3), outside(100 + at), 23, state="S0") for at in range(300)),
    ]
    with Store(state := tmp_path / "state", create=True) as store:
        rule = store.suppress(Suppression("our agent", datetime.now(UTC) + timedelta(1), peer=outside(2)))
    after(tmp_path, [*browsing(), *conns])
    ids = {one.host: one.id for one in stored(state)}
    with Store(state) as store:
        store.set_verdict(ids[inside(1)], "false")
    found = {one.peer if one.direction != "inbound" else one.host: one for one in everything(state)}
    expected = {
        SERVER: ("reported: beacon", ids[HOST]),
        outside(1): ("judged false: beacon", ids[inside(1)]),
        outside(2): (f"suppressed by rule {rule}: our agent", None),
        outside(3): ("not regular", None),
        outside(4): ("too few calls to show a rhythm", None),
        outside(5): ("never answered, without a finding", None),
        outside(6): ("a routine service, whose timing is not judged", None),
        "224.0.0.251": ("broadcast or multicast, which no behaviour judges", None),
        "10.0.0.80": ("between home hosts, without a finding", None),
        outside(7): ("inbound, without a finding", None),
        outside(8): ("regular, but with too little else against it", None),
        outside(100): ("not flagged itself, but at the time of a finding: sweep", ids[inside(3)]),
        outside(399): ("reported: sweep", ids[inside(3)]),
    }
    assert {peer: (found[peer].why, found[peer].incident) for peer in expected} == expected
    assert everything(state, host=HOST)[0].peer == SERVER
    for limit in (1, 3, 300):
        assert Traffic(state).search(limit=limit).conversations == everything(state)[:limit]
    assert [len(Traffic(state).search(inside(3), all_within=n).conversations) for n in (299, 300)] == [
        50,
        300,
    ]


@pytest.mark.slow
def test_the_connections_of_a_flood_that_a_router_saw_lead_to_its_incident(tmp_path):
    lines = router.ipfix([router.background(), router.syns(at=1010, seconds=20)])
    (incident,) = router.incidents_in(tmp_path, lines, state=tmp_path / "state")
    found = everything(tmp_path / "state", peer=router.VICTIM)
    assert len(found) > 3000
    assert {(one.why, one.incident) for one in found} == {
        ("reported: SYN flood", incident.id),
        ("not flagged itself, but at the time of a finding: SYN flood", incident.id),
    }


@pytest.mark.slow
def test_a_low_finding_says_what_lowered_it(tmp_path):
    site = Site().call(hourly_poll(), server_name=FAMOUS, resolved=FAMOUS)
    detect(None, list(site.write(tmp_path).values()), state=tmp_path / "named")
    (famous,) = everything(tmp_path / "named", peer=SERVER)
    assert (famous.reason, famous.why) == ("low", "reported as low: beacon; a well-known name")
    users = [conn for n in range(15) for conn in calls([n], src=f"10.0.0.{21 + n}")]
    (popular,) = everything(
        after(tmp_path, [*browsing(), *users, *calls(clock(600))]), host=HOST, peer=SERVER
    )
    assert popular.why == "reported as low: beacon; popular here"


def test_a_name_is_found_at_every_address_with_its_lookups(tmp_path):
    site = Site().call(hourly_poll(), [outside(1), outside(2)], server_name=RARE, resolved=RARE)
    site.call([50], outside(3), inside(1), server_name="notrare.example", resolved="notrare.example")
    site.lookups.append((60, inside(2), "gone.rare.example", "NXDOMAIN"))
    detect(None, list(site.write(tmp_path).values()), state=(state := tmp_path / "state"))

    def found(**query):
        return {(one.host, one.peer, one.name, one.flows, one.lookups) for one in everything(state, **query)}

    own = {(HOST, outside(1), RARE, 24, 0), (HOST, outside(2), RARE, 24, 0), (HOST, None, RARE, 0, 48)}
    gone = (inside(2), None, "gone.rare.example", 0, 1)
    assert found(peer="CDN.rare.example.") == own
    assert found(peer="*.rare.example") == found(peer="rare.example") == own | {gone}
    assert found(host=inside(2)) == set()
    assert Traffic(state).conversations(peer="rare.example").is_empty()
    with pytest.raises(FedidsError, match="not by resolver"):
        found(peer="10.0.0.53", lookups=True)
    with Store(state) as store:
        rule = Suppression("a trial", datetime.now(UTC) + timedelta(1), peer="gone.rare.example")
        assert coverage_of([rule], store).traffic.endswith("that is 1 lookup from 1 host, of 1 name.")
    assert found(host=inside(2), lookups=True) == {gone}
    by_name, nameless = Question(peer="*.rare.example"), Question(peer=outside(3), nameless=True)
    assert Traffic(state).totals([by_name, Question(peer=outside(1)), nameless]) == Totals(
        48, 49, 48 * 900, 2, 2
    )
    # The first calls came before the finding, which covers them all the same.
    assert {one.reason for one in everything(state, peer=RARE, lookups=False)} == {"reported"}


def test_a_name_that_is_read_after_its_flows_is_still_found(tmp_path):
    logs = Site().call([100, 900], server_name=RARE).write(tmp_path)
    for name in ("conn", "ssl"):
        detect(None, logs[name], state=tmp_path / "state")
    assert [(one.host, one.reason) for one in everything(tmp_path / "state", peer=RARE)] == [
        (HOST, "late-name")
    ]
    assert [one.flows for one in everything(tmp_path / "state", peer=SERVER)] == [2]


def test_behind_a_proxy_the_client_has_the_conversation(tmp_path):
    site = Site(looks_up=False)
    for peer, times in ((RARE, hourly_poll()), (outside(9), [77])):
        site.call(times, PROXY, conn={"port": 3128}, method="CONNECT", host=peer, uri=f"{peer}:443")
    site.call([at + 0.1 for at in hourly_poll()], src=PROXY, server_name=RARE, resolved=RARE)
    detect(None, list(site.write(tmp_path).values()), state=(state := tmp_path / "state"))
    found = [
        (one.host, one.peer, one.proxied, one.reason) for one in everything(state, peer=RARE, lookups=False)
    ]
    assert found == [(HOST, PROXY, True, "reported"), (PROXY, SERVER, False, "relayed")]
    assert [(one.host, one.proxied) for one in everything(state, peer="100.137.0.0/16")] == [(HOST, True)]


def test_a_device_is_followed_from_address_to_address(tmp_path):
    first, second = "10.0.0.31", "10.0.0.32"
    conns = [*devices.roaming([first, second], 3), Conn(5 * HOUR, first, outside(1))]
    leases = [(0, first, devices.LAPTOP, "Laptop"), (3 * HOUR, second, devices.LAPTOP, "Laptop")]
    devices.write(tmp_path, devices.frames(None, conns), [*leases, (4 * HOUR, first, devices.PHONE, "phone")])
    detect(None, tmp_path, state=(state := tmp_path.with_name("devices-state")))

    def found(host):
        return {(one.host, one.mac, one.peer, one.reason) for one in everything(state, host=host)}

    laptop = {(address, devices.LAPTOP, SERVER, "reported") for address in (first, second)}
    assert found(second) == found("laptop") == found(devices.LAPTOP.upper()) == laptop
    assert found(first) == {min(laptop), (first, devices.PHONE, outside(1), "too-few-calls")}


def test_one_address_in_two_tenants_is_two_hosts_and_a_repeat_counts_once(tmp_path):
    flows = calls([1, 100, 900], src_port=40000)
    log = write_stream(tmp_path / "conn.log", {"east-1": flows[:2], "west-1": flows, "west-2": flows})
    detect(None, log, state=(state := tmp_path / "state"), settings=BY_SENSOR)
    assert {(one.tenant, one.flows) for one in everything(state, host=HOST)} == {("east", 2), ("west", 3)}
    assert Traffic(state).conversations(peer=SERVER, tenant="west")["flows"].to_list() == [3]
    assert everything(state, tenant="") == everything(state, tenant="north") == []


def test_an_assets_name_stands_for_its_addresses(tmp_path):
    state = after(tmp_path, [Conn(n, inside(n), HOST) for n in range(9)])
    assets = [("Till", "10.1.0.1"), ("Till", "10.1.0.9"), ("Till", "10.1.0.4/31"), ("files", HOST)]
    with Store(state) as store:
        store.assets.replace(AssetEntry(text, (ip_network(text),), Asset(name)) for name, text in assets)
    assert {one.host for one in everything(state, host="till", peer="files")} == {
        f"10.1.0.{n}" for n in (1, 4, 5, 9)
    }


def test_a_pseudonym_stands_for_an_address(tmp_path):
    state = after(tmp_path, [Conn(1, "client-7", "server-9"), Conn(2, "client-8", SERVER)])
    assert [(one.host, one.peer) for one in everything(state, host="client-7")] == [("client-7", "server-9")]
    assert Traffic(state).conversations(peer="server-9")["host"].to_list() == ["client-7"]


@pytest.mark.slow
def test_a_sweep_and_a_forged_flood_erase_no_other_history(tmp_path, monkeypatch):
    monkeypatch.setattr(BOUNDS, "remembered_conversations", 32 * 200)
    ordinary = [*browsing(6), *calls([9], outside(1), inside(0))]
    sweep = [
        Conn(7 * HOUR + n / 10, inside(0), f"198.19.{n // 250}.{n % 250}", 23, state="S0")
        for n in range(2000)
    ]
    forged = [Conn(8 * HOUR + n / 10, inside(1 + n), outside(n % 900), state="S0") for n in range(12_000)]
    state = after(tmp_path, [*ordinary, *sweep, *forged])
    found, reach = remembered(Traffic(state).conversations()), Traffic(state).reach
    assert counted(ordinary).items() <= found.items()
    assert len(found) <= 32 * 200
    assert reach.dropped == len(counted([*ordinary, *sweep, *forged])) - len(found)
    assert f"dropped {reach.dropped:,} daily summaries" in str(reach)


def test_a_week_is_remembered_and_a_wrong_date_changes_nothing(tmp_path):
    wrong = [Conn(10**9 + n, inside(1), outside(2)) for n in range(20)]
    days = [Conn(30, HOST, outside(1)), *calls(clock(590, 24 * 10))]
    hourly(tmp_path, days, hours=120)
    state = after(tmp_path, wrong)
    assert Traffic(state).since.timestamp() == DAY + 48 * HOUR
    kept = [conn for conn in days if conn.at >= 48 * HOUR]
    assert remembered(Traffic(state).conversations()) == counted([*kept, *wrong])
    with Store(state) as store:
        assert sum(run.rows for run in runs.Runs(store).manifest.runs) <= 10


def test_only_a_commit_counts_and_the_next_run_removes_what_was_written_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(BOUNDS, "pending_conversations", 1)
    state, later = after(tmp_path, calls([1])), write_conns(tmp_path / "later.log", calls([99]))
    with Store(state) as store:
        engine = Engine(None, store)
        for group in unread([later], ReadOptions(activity=True), None, {}):
            engine.observe([flows for flows, _ in group])
        assert store.run("SELECT count(*) FROM conversations") == [(2,)]
        assert [one.flows for one in everything(state)] == [1]
    detect(None, later, state=state)
    assert [one.flows for one in everything(state)] == [2]


def test_a_damaged_page_is_refused_until_the_state_is_recovered(tmp_path):
    state = after(tmp_path, browsing(1))
    with (
        closing(sqlite3.connect(state / "state.sqlite")) as db,
        db.blobopen("conversations", "content", 1) as page,
    ):
        page[len(page) // 2 : len(page) // 2 + 8] = b"damaged!"
    for reading in (Traffic(state).check, Traffic(state).search):
        with pytest.raises(FedidsError, match="fedids recover"):
            reading()
    assert recover(state).incomplete == ["conversations"]
    assert (everything(state), Traffic(state).since) == ([], None)
    assert [one.flows for one in everything(after(tmp_path, calls([2 * HOUR])))] == [1]


def test_the_command_prints_a_table_or_json_and_starts_without_heavy_imports(fedids, mixed):
    done = fedids("traffic", mixed, "--host", HOSTS[0], "--limit", 3)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["host", *[HOSTS[0]] * 3]
    assert "These are 3 of" in done.stderr
    assert "remembers traffic since 2023-11-15 00:0" in done.stderr
    script = (
        "import sys, fedids.cli.main as cli\ntry: cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    arguments = ["traffic", mixed, "--peer", f"{outside(7)}:443".replace(".", "[.]"), "--json"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    assert sum(one["flows"] for one in json.loads(done.stdout)) == sum(
        c.dst == outside(7) for c in mixed_traffic()
    )
    assert not {"numba", "polars", "pydantic"} & set(done.stderr.split())
    assert "is not an address" in fedids("traffic", mixed, "--host", "10.0.0.300", status=2).stderr


@pytest.mark.parametrize("name", ["state-1", "state-4"])
def test_a_state_of_an_earlier_release_says_that_it_remembers_nothing_yet(fedids, name, tmp_path):
    state = shutil.copytree(STORED / name, tmp_path / "state")
    done = fedids("traffic", state, "--json")
    assert (json.loads(done.stdout), "remembers no traffic yet" in done.stderr) == ([], True)
    assert Traffic(state).conversations(peer=SERVER).is_empty()
