"""Feeds as servers really send them: errors, withdrawn indicators, and forms beside the usual ones."""

import json
import time
from datetime import UTC, datetime
from ipaddress import IPv4Address

import polars as pl
import pytest
import stix2
from hypothesis import given, settings
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.intelligence.feeds.matching import Watchlists

BAD, OTHER = "203.0.113.9", "192.0.2.53"
ASKED = pl.Series([BAD, OTHER, "c2.example"])
ERRORS = [
    '{"name": "Authentication failed.", "message": "Authentication failed.", "url": "/attributes"}',
    "<html><body>429 Too Many Requests</body></html>\n",
    f"<!DOCTYPE html>\n<p>Your address:\n{OTHER}\n</p>\nstatus.example\n",
    '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    f"HTTP/1.1 503 Service Unavailable\r\nX-Client: {OTHER}\r\n\r\n",
    "error code: 1020",
    "Forbidden\n",
    f"Rate limit exceeded for {OTHER}\n",
    f"{OTHER} has been blocked. Write to us.\n",
    f'{{"error": "quota", "ip": "{OTHER}"}}',
    f'[{{"error": "quota", "ip": "{OTHER}"}}]',
    '{"errors": [{"detail": "no key"}], "response": []}',
    '{"query_status": "unknown_auth_key", "data": []}',
    '{"title": "Not found", "http_status": "404"}',
    f"Your IP {OTHER} is not whitelisted",
    f"dial tcp {OTHER}:443: connect: connection refused\n",
    "".join(f"dial tcp [2001:db8::{n}]:443: no route to host\n" for n in range(1, 4)),
    f"Gateway Timeout: no answer from {OTHER}",
    f"Adresse {OTHER} ist gesperrt\n",
    f"{OTHER} is unknown to us\n",
    "# Error: come back in an hour\n",
    "; You have exceeded the query limit\n",
    '{"success": false, "response": []}',
    '{"message": "Log in first", "response": []}',
    f'{{"code": 403, "data": [{{"ip": "{OTHER}"}}]}}',
    '["no access"]',
    "{}",
]


@pytest.fixture
def feed(tmp_path):
    return tmp_path / "feed"


def listed(feed, text):
    feed.write_text(text)
    return list(Watchlists([feed]).lookup(ASKED))


def indicator(pattern=f"[ipv4-addr:value = '{BAD}']", valid_from="2020-01-01T00:00:00Z", **rest):
    return stix2.Indicator(pattern=pattern, pattern_type="stix", valid_from=valid_from, **rest)


def bundle(*objects):
    return stix2.Bundle(*objects).serialize()


@pytest.mark.parametrize("page", ERRORS)
def test_an_error_page_is_refused(feed, page):
    with pytest.raises(FedidsError, match="A feed is a list"):
        listed(feed, page)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*ERRORS, "", "\n"])
def test_a_live_feed_keeps_its_entries_after_a_failed_download(feed, page, caplog):
    feed.write_text(f"{BAD}\n")
    lists = Watchlists([feed])
    feed.write_text(page)
    assert (list(lists.lookup(ASKED)), "stay in use" in caplog.text) == ([BAD], True)


@pytest.mark.parametrize(
    "text",
    [
        "# 0 entries\n",
        "first_seen,ip\n",
        "[]",
        '{"response": {"Attribute": []}}',
        pytest.param(bundle(), id="STIX"),
    ],
)
def test_a_feed_that_lists_nothing_replaces_the_old_entries(feed, text, caplog):
    feed.write_text(f"{BAD}\n")
    lists = Watchlists([feed])
    feed.write_text(text)
    assert (lists.lookup(ASKED), "now lists nothing" in caplog.text) == ({}, True)


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_newest_version_of_an_indicator_counts(feed, order):
    first = indicator()
    assert listed(feed, bundle(*[first, first.revoke()][::order])) == []
    changed = first.new_version(pattern=f"[ipv4-addr:value = '{OTHER}']")
    assert listed(feed, bundle(*[first, changed][::order])) == [OTHER]


def test_a_benign_indicator_lists_nothing(feed):
    assert listed(feed, bundle(indicator(indicator_types=["benign"]))) == []
    old = stix2.v20.Indicator(pattern=f"[ipv4-addr:value = '{BAD}']", labels=["benign"])
    assert listed(feed, stix2.v20.Bundle(old).serialize()) == []


def test_a_domain_that_was_only_observed_is_not_listed(feed):
    domain, time = stix2.DomainName(value="c2.example"), "2020-01-01T00:00:00Z"
    seen = stix2.ObservedData(
        first_observed=time, last_observed=time, number_observed=1, object_refs=[domain]
    )
    assert listed(feed, bundle(seen, domain)) == []
    assert listed(feed, bundle(seen, domain, indicator("[domain-name:value = 'c2.example']"))) == [
        "c2.example"
    ]


def test_an_indicator_counts_from_the_time_that_it_becomes_valid(feed, monkeypatch):
    feed.write_text(bundle(indicator(valid_from="2099-01-01T00:00:00Z")))
    lists = Watchlists([feed])
    assert lists.lookup(ASKED) == {}
    monkeypatch.setattr(time, "time", datetime(2099, 1, 2, tzinfo=UTC).timestamp)
    assert list(lists.lookup(ASKED)) == [BAD]


def test_the_address_that_a_listed_domain_resolves_to_is_listed(feed):
    pattern = f"[domain-name:value = 'c2.example' AND domain-name:resolves_to_refs[*].value = '{BAD}']"
    assert listed(feed, bundle(indicator(pattern))) == [BAD, "c2.example"]


@pytest.mark.parametrize("comment", ['"a resolver, for context"', "resolver #2"])
def test_misps_table_lists_only_what_is_marked_for_detection(feed, comment):
    rows = f'"a",1,"Network activity","ip-dst","{BAD}","C2",1,9\nb,1,Other,ip-dst,{OTHER},{comment},0,9\n'
    assert listed(feed, f"uuid,event_id,category,type,value,comment,to_ids,date\n{rows}") == [BAD]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"ip_address": BAD, "port": 443, "hostname": "c2.example"}]),
        json.dumps({"meta": {}, "data": [{"ipAddress": BAD}]}),
        json.dumps({"data": [{"ioc": f"{BAD}:443"}, {"ioc": "c2.example", "ioc_type": "file"}]}),
        '{"cidr": "203.0.113.0/24"}\n{"type": "metadata"}\n',
        f"{BAD} # blocked on Monday\n",
        f"{BAD} SSH scanner from Monday\n",
        f"Cobalt Strike beacon,{BAD},first seen on Monday\n",
        f"Cobalt Strike\t{BAD}\tactive server\n",
        f"deny from {BAD}\n",
        json.dumps({"success": True, "status": 200, "message": "OK", "data": [{"ip": BAD, "status": 404}]}),
    ],
)
def test_other_forms_are_read(feed, text):
    assert listed(feed, text) == [BAD]


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(0, 300), st.sampled_from(["-", " - "]))
def test_a_range_lists_exactly_its_addresses(tmp_path_factory, first, more, dash):
    feed = tmp_path_factory.getbasetemp() / "range"
    addresses = [str(IPv4Address("198.18.0.0") + n) for n in range(602)]
    feed.write_text(f"{addresses[first]}{dash}{addresses[first + more]}\n{OTHER}\n")
    assert list(Watchlists([feed]).lookup(pl.Series(addresses))) == addresses[first : first + more + 1]


@pytest.mark.parametrize(
    "text",
    [
        f"{BAD}\n192.0.2.0-255\n1.0.0.0-223.0.0.0\n",
        json.dumps([{"ip": BAD}, {"where": OTHER}, {"sha256": "00"}]),
        bundle(indicator(), indicator("[file:name = 'a']"), indicator("[domain-name:value LIKE 'c2.%']")),
    ],
)
def test_entries_that_are_not_read_are_counted(feed, text, caplog):
    assert listed(feed, text) == [BAD]
    assert "a usable address or domain: 2" in caplog.text
