"""Names in feeds, on the allowlist and in sightings."""

import json
import time
from dataclasses import replace

import polars as pl
import pytest
import stix2

from fedids.core.errors import FedidsError
from fedids.detection.peers.lists import warning_list
from fedids.intelligence.allowlist import allow, disallow, read_allowlist
from fedids.intelligence.exchange.messages import window
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.feeds.matching import Watchlists
from fedids.intelligence.sightings import seen_in
from fedids.intelligence.verdicts import give_verdict
from fedids.intelligence.vouching import vouched_here
from tests.intelligence.support import record
from tests.outputs.made_up import by_name

LISTED = ["bad.example", "a.b.BAD.example.", "c2.xn--bcher-kva.example"]
OTHERS = ["notbad.example", "xn--bcher-kva.example", "host.example", "evil.zip", "localhost.localdomain"]
ASKED = pl.Series([*LISTED, *OTHERS, "0.0.0.0", "127.0.0.1", None])


def bundle():
    def indicator(pattern, **rest):
        return stix2.Indicator(pattern=pattern, pattern_type="stix", **rest)

    return stix2.Bundle(
        indicator("[domain-name:value = 'bad.example']"),
        stix2.DomainName(value="c2.bücher.example"),
        indicator("[url:value = 'https://host.example/a']"),
        indicator("[domain-name:value = 'host.example' AND url:value = 'https://host.example/a']"),
        indicator("[file:name = 'evil.zip']"),
        indicator("[domain-name:value = 'notbad.example']", revoked=True),
        stix2.DomainName(value="notbad.example"),
    ).serialize()


def misp():
    attributes = [
        {"type": "domain|ip", "value": "bad.example|198.51.100.77", "to_ids": True},
        {"type": "hostname", "value": "c2.bücher.example", "to_ids": True},
        {"type": "domain", "value": "notbad.example", "to_ids": False},
        {"type": "url", "value": "host.example", "to_ids": True},
        {"type": "filename", "value": "evil.zip", "to_ids": True},
    ]
    url = {"name": "url", "Attribute": [{"type": "domain", "value": "host.example", "to_ids": True}]}
    return json.dumps({"Event": {"info": "A botnet", "Attribute": attributes, "Object": [url]}})


FEEDS = {
    "list": "# notbad.example\n*.Bad.Example.\nc2.bücher.example # a bot\nhost.example/a\nhttps://host.example\n",
    "defanged": "bad[.]example:443\r\nc2.xn--bcher-kva[.]example\r\nhxxps://host[.]example/a",
    "hosts": "127.0.0.1 localhost localhost.localdomain\n::1 localhost\n"
    "0.0.0.0\tbad.example c2.bücher.example # notbad.example\n0.0.0.0 0.0.0.0\n",
    "csv": 'reporter,type,Domain Name\nhost.example,c2,"bad.example"\nhost.example,c2,c2.bücher.example\n',
    "no header": "bad.example,domain,host.example\nc2.bücher.example,domain,2026-01-01\n",
    "misp csv": "uuid,type,value,to_ids\nu,domain,bad.example,1\nu,hostname,c2.bücher.example,1\n"
    "u,filename,evil.zip,1\nu,url,host.example,1\nu,domain,notbad.example,0\n",
    "stix": bundle(),
    "misp": misp(),
}


def watching(folder, text):
    (folder / "feed").write_text(text, "utf-8")
    return Watchlists([folder / "feed"], folder)


@pytest.mark.parametrize("kind", FEEDS)
def test_each_kind_of_feed_lists_the_same_names(kind, tmp_path):
    lists = watching(tmp_path, FEEDS[kind])
    assert (list(lists.lookup(ASKED)), lists.has_names) == (LISTED, True)


def test_a_table_of_urls_lists_no_host(tmp_path):
    lists = watching(tmp_path, "url,host,ip\nhttps://host.example/a,host.example,203.0.113.5\n")
    assert (list(lists.lookup(pl.Series(["host.example", "203.0.113.5"]))), lists.has_names) == (
        ["203.0.113.5"],
        False,
    )


def test_a_public_suffix_or_a_shared_platform_lists_none_of_its_tenants(tmp_path):
    lists = watching(tmp_path, "com\n*.org\nco.uk\n*.duckdns.org\namazonaws.com\nbad.duckdns.org\n")
    asked = ["a.com", "a.org", "a.co.uk", "good.duckdns.org", "a.s3.amazonaws.com", "a.bad.duckdns.org"]
    assert lists.lookup(pl.Series(asked)) == {asked[-1]: "the domain bad.duckdns.org is listed in feed"}


def test_names_may_come_to_a_running_feed_and_the_allowlist_outranks_them(tmp_path):
    lists, asked = watching(tmp_path, "203.0.113.5\n"), pl.Series(["203.0.113.5", *LISTED[:2]])
    assert not lists.has_names
    (tmp_path / "feed").write_text("203.0.113.5\nbad.example\n")
    assert lists.has_names
    allow(tmp_path, "*.B.bad.example")
    assert list(lists.lookup(asked)) == ["203.0.113.5", "bad.example"]
    assert disallow(tmp_path, "*.b.BAD.example.")
    assert list(lists.lookup(asked)) == asked.to_list()
    with pytest.raises(FedidsError, match="a wide pattern"):
        allow(tmp_path, "*.com")


@pytest.mark.slow
def test_a_million_names_are_matched_without_a_pass_over_them(tmp_path):
    lists = watching(tmp_path, "".join(f"n{n}.example\n" for n in range(1_000_000)))
    began = time.process_time()
    found = [len(lists.lookup(pl.Series([f"a.b.n{n}.example", f"m{n}.example"]))) for n in range(100)]
    assert (found, time.process_time() - began < 10) == ([1] * 100, True)


RENTED = warning_list("cloudflare")[0].partition("/")[0]


@pytest.mark.parametrize(
    ("found", "reported"),
    [
        (by_name("10.0.0.7", "c2.example"), ["203.0.113.13"]),
        (by_name("198.51.100.7", "c2.example", tenant="acme"), ["203.0.113.13"]),
        (by_name("10.0.0.7", "c2.example", None), []),
        (by_name("10.0.0.7", "c2.example", RENTED), []),
        (by_name("10.0.0.7", "agent.vendor.example"), []),
    ],
)
def test_no_proxy_shared_address_or_allowed_name_is_reported(found, reported, tmp_path):
    allow(tmp_path, "*.vendor.example")
    found = replace(found, verdict="true")
    seen = seen_in([found], Exempt.of([]), Exempt.of([], read_allowlist(tmp_path)), window(time.time()))
    assert [address for address, _ in seen.addresses] == reported


def test_clearing_a_name_at_a_shared_address_vouches_for_no_other_name_there(tmp_path):
    record(tmp_path, *(made := [by_name("10.0.0.7", "a.example", peer) for peer in (RENTED, "203.0.113.13")]))
    for one in made:
        give_verdict(tmp_path, one.id, "false")
    assert vouched_here(tmp_path, Exempt.of([]), time.time()) == {"203.0.113.13 443": "cleared"}
