import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.detection.run import detect
from fedids.intelligence.allowlist import ALLOWLIST_FILE, allow, read_allowlist
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.indicators import INDICATORS_FILE
from fedids.intelligence.watchlist import Watchlist
from tests.detection.support import rule_model, scan, write_log
from tests.intelligence.support import HOUR, SCANNER, attack

BATCH = pl.Series([SCANNER, f"::ffff:{SCANNER}", "2001:DB8:0::1", "203.0.113.67", "10.0.0.1", "a:b", ""])
MATCHED = {SCANNER, f"::ffff:{SCANNER}", "2001:DB8:0::1"}


@pytest.fixture
def watchlist(world):
    opened = Watchlist(world.state("west"), lambda: world.now)
    assert opened.lookup(BATCH) == {}
    world.see("north east south", attack(), attack("2001:db8::1", "exploit"))
    world.exchange()
    return opened


def test_it_follows_the_list_and_says_why_until_the_expiry(world, watchlist):
    found = watchlist.lookup(BATCH)
    assert found.keys() == MATCHED
    assert found[SCANNER] == f"{SCANNER} is listed: east, north and south reported it (scan)."
    assert watchlist.lookup(BATCH[3:]) == {}
    world.now += 24 * HOUR
    assert watchlist.lookup(BATCH) == {}


@pytest.mark.slow
def test_a_listed_address_raises_an_incidents_severity(world, watchlist, tmp_path):
    log = write_log(tmp_path / "conn.log", scan(0, SCANNER, 60))
    (plain,) = detect(rule_model(), log).incidents
    (raised,) = [
        one for one in detect(rule_model(), log, watchlist=watchlist).incidents if one.family == "scan"
    ]
    assert (plain.severity, raised.severity) == ("low", "high")
    assert "east, north and south reported it" in raised.summary


def test_the_allowlist_wins_at_once(world, watchlist):
    world.see("west")
    assert watchlist.lookup(BATCH).keys() == MATCHED
    allow(world.state("west"), "203.0.113.64/26", "our auditors\n10.0.0.0/0")
    assert watchlist.lookup(BATCH).keys() == {"2001:DB8:0::1"}
    assert [one.families for one in world.listed()] == [("exploit",)]


def test_other_sites_cannot_list_this_sites_own_address(world, watchlist):
    world.sharing["west"] = Sharing(own=["2001:db8::/32"])
    world.exchange()
    assert watchlist.lookup(BATCH).keys() == MATCHED - {"2001:DB8:0::1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (INDICATORS_FILE, "{", "is damaged"),
        (INDICATORS_FILE, '{"version": 99}', "Upgrade fedids"),
    ],
)
def test_a_broken_file_stops_matching_and_not_detection(world, watchlist, caplog, name, content, cause):
    (world.state("west") / name).write_text(content)
    assert watchlist.lookup(BATCH) == {}
    assert cause in caplog.text
    with pytest.raises(FedidsError) as raised:
        world.listed()
    assert cause in str(raised.value)


def test_a_bad_line_in_the_allowlist_leaves_the_others_and_matching_at_work(world, watchlist, caplog):
    (world.state("west") / ALLOWLIST_FILE).write_text("2001:db8::1\n203.0.113.*")
    assert watchlist.lookup(BATCH).keys() == MATCHED - {"2001:DB8:0::1"}
    assert "line 2: '203.0.113.*' is not an address" in caplog.text


def test_an_allowlist_as_people_type_it(tmp_path):
    (tmp_path / ALLOWLIST_FILE).write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n 192.0.2.7/24 #cdn\r\n2001:DB8::1")
    for _ in range(2):
        allow(tmp_path, " 198.51.100.1 ")
    assert list(map(str, read_allowlist(tmp_path))) == ["192.0.2.0/24", "2001:db8::1/128", "198.51.100.1/32"]
    assert "#cdn" in (tmp_path / ALLOWLIST_FILE).read_text()
