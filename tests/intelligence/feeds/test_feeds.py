import json

import polars as pl
import pytest
import stix2
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.intelligence.allowlist import ALLOWLIST_FILE
from fedids.intelligence.feeds.feed_files import read_feed
from fedids.intelligence.feeds.matching import Watchlists
from tests.detection.support import flow, write_log

LISTED = ["203.0.113.5", "198.51.100.77", "2001:db8::5"]
ASKED = pl.Series([*LISTED, "203.0.113.6", "192.0.2.1", "10.0.0.1", "2001:db8:1::5"])


def bundle():
    def indicator(pattern, **rest):
        return stix2.Indicator(
            pattern=pattern, pattern_type="stix", valid_from="2020-01-01T00:00:00Z", **rest
        )

    return stix2.Bundle(
        indicator("[ipv4-addr:value = '203.0.113.5' OR ipv6-addr:value IN ('2001:db8::4', '2001:db8::5')]"),
        indicator("[network-traffic:dst_ref.value ISSUBSET '198.51.100.0/24']", name="a botnet"),
        indicator("[ipv4-addr:value = '192.0.2.1']", revoked=True),
        indicator("[ipv4-addr:value = '203.0.113.6']", valid_until="2021-01-01T00:00:00Z"),
        indicator("[ipv4-addr:value != '192.0.2.1']"),
    ).serialize()


def misp():
    attributes = [
        {"type": "ip-dst|port", "value": "203.0.113.5|443", "to_ids": True},
        {"type": "domain|ip", "value": "bad.example|198.51.100.77", "to_ids": True},
        {"type": "ip-dst", "value": "192.0.2.1", "to_ids": False},
        {"type": "ip-src", "value": "203.0.113.6", "to_ids": True, "deleted": True},
    ]
    within = [{"Attribute": [{"type": "ip-src", "value": "2001:db8::5", "to_ids": True}]}]
    return json.dumps(
        {"response": [{"Event": {"info": "A botnet", "Attribute": attributes, "Object": within}}]}
    )


FEEDS = {
    "list": "# 192.0.2.1 is ours\n203.0.113.5\n\n198.51.100.0/24 ; SBL1 192.0.2.1\n"
    "2001:DB8::5\n0.0.0.0/0\nbad.example\n",
    "defanged": "203.0.113[.]5:443\r\n198.51.100[.]77\r\n[2001:db8::5]:80",
    "csv": 'Our list\n# "seen","note","dst_ip"\n'
    + "".join(f'"2026-01-01 10:00:00","by 192.0.2.1, twice","{address}"\n' for address in LISTED),
    "semicolons": "Reporter;IP Address\n" + "".join(f"192.0.2.1;{address}\n" for address in LISTED),
    "dotted header": "reporter.ip,ip\n" + "".join(f"192.0.2.1,{address}\n" for address in LISTED),
    "typed rows": "".join(f"{address},ip\n" for address in LISTED),
    "no header": "".join(f"2026-01-01 10:00:00\t{address}\tbotnet\n" for address in LISTED),
    "stix": bundle(),
    "misp": misp(),
    "misp csv": "uuid,event_id,category,type,value,comment,to_ids\n"
    + "".join(f"u,1,Network activity,ip-dst,{address},,1\n" for address in LISTED),
}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", FEEDS)
def test_each_kind_of_feed_lists_the_same_addresses(kind, encoding, tmp_path):
    (tmp_path / "feed").write_text(FEEDS[kind], encoding)
    assert list(Watchlists([tmp_path / "feed"]).lookup(ASKED)) == LISTED


@given(st.binary(max_size=200) | st.text('0123456789.:/[]{}",; \n#abf', max_size=200).map(str.encode))
def test_any_bytes_are_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any-feed"
    path.write_bytes(content)
    try:
        entries = read_feed(path)
    except FedidsError:
        return
    assert (entries["low"] <= entries["high"]).all()


def test_a_feed_may_change_or_break_under_a_running_detector_and_the_allowlist_outranks_it(tmp_path, caplog):
    feed = tmp_path / "feed.json"
    feed.write_text(bundle())
    lists = Watchlists([feed], tmp_path)
    assert lists.lookup(ASKED)["198.51.100.77"] == "198.51.100.77 is listed in feed.json: a botnet"
    feed.write_text(bundle()[:300])
    assert (list(lists.lookup(ASKED)), "stay in use" in caplog.text) == (LISTED, True)
    feed.write_text("192.0.2.1\n203.0.113.0/24\n")
    (tmp_path / ALLOWLIST_FILE).write_text("203.0.113.6\n")
    assert list(lists.lookup(ASKED)) == ["203.0.113.5", "192.0.2.1"]


def test_the_command_alerts_on_a_listed_peer_and_never_on_home(fedids, tmp_path):
    (tmp_path / "bad.txt").write_text("203.0.113.0/24\n10.0.0.0/8\n")
    log = write_log(tmp_path / "conn.log", [flow(0), flow(1, "10.0.0.2", "203.0.113.5")])
    done = fedids("detect", log, "--indicators", tmp_path / "bad.txt", "--format", "text")
    assert (done.stdout.count("\n"), "203.0.113.5 is listed in bad.txt" in done.stdout) == (1, True)
    (tmp_path / "notes.txt").write_text("Dear all,\nnothing today.\n")
    assert (
        "has no IP address" in fedids("detect", log, "--indicators", tmp_path / "notes.txt", status=2).stderr
    )
