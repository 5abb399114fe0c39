"""Suppressions, verdicts, outbreaks, search and ranking, where peers have names and hosts have tenants."""

import io
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from rich.console import Console

from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection.incidents.hosts import Ranking, ranked_hosts
from fedids.detection.incidents.outbreaks import OWN_ALERTS
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.reopening import compare
from fedids.detection.incidents.triage.suppressions import Suppression, matching
from fedids.detection.store.database import Store
from fedids.reports.terminal.hosts import print_hosts
from tests.command import command
from tests.detection.incidents.test_outbreaks import address, record, send
from tests.outputs.made_up import DEVICE, HOSTILE_NAMES, by_name, incident

HOST, NAME = "10.0.0.7", "agent.vendor.example"
LATER = datetime.now(UTC) + timedelta(days=1)
FLAGGED = pl.DataFrame(
    {
        "name": [NAME, "vendor.example", f"a.{NAME}", "evilvendor.example", "vendor.example.net", None],
        "dst_ip": ["203.0.113.1", None, "203.0.113.2", "203.0.113.1", "203.0.113.1", "203.0.113.1"],
        "tenant": ["acme", "acme", None, "other", "other", "other"],
    }
).with_columns(src_ip=pl.lit(HOST), dst_port=443, family=pl.lit("botnet"))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, create=True) as store:
        yield store


@pytest.mark.parametrize(
    ("rule", "taken"),
    [
        ({"peer": "*.Vendor.Example."}, 3),
        ({"peer": NAME}, 1),
        ({"peer": "*.vendor.example", "port": 80}, 0),
        ({"peer": "203.0.113.1"}, 4),
        ({"host": HOST, "tenant": "acme"}, 2),
    ],
)
def test_a_rule_takes_just_the_flows_that_it_names(rule, taken):
    assert matching(FLAGGED, [Suppression("ours", LATER, id=7, **rule)]).drop_nulls().to_list() == [7] * taken


@pytest.mark.parametrize("flagged", [FLAGGED.drop("name"), FLAGGED.with_columns(name=None)])
def test_a_rule_by_name_takes_no_flow_without_a_name(flagged):
    assert matching(flagged, [Suppression("ours", LATER, peer="*.vendor.example")]).count() == 0


def test_the_command_stores_a_plain_pattern_and_questions_a_wide_one(store):
    add = ("suppress", "add", store.folder, "--reason", "ours", "--peer")
    command(*add, "*.Bücher.Example.", "--tenant", "acme")
    for peer, refusal in {"*.duckdns.org": "a wide pattern.*--yes", "10.0.0.300": "not an address"}.items():
        with pytest.raises(FedidsError, match=refusal):
            command(*add, peer)
    command(*add, "*.duckdns.org", "--yes")
    assert [rule.peer for rule in store.suppressions()] == ["*.xn--bcher-kva.example", "*.duckdns.org"]
    assert "peer *.xn--bcher-kva.example, tenant acme" in command("suppress", "list", store.folder)


def test_a_rule_covers_narrower_names_and_no_address():
    peers = ("*.vendor.example", NAME, "203.0.113.0/24")
    rules = [Suppression("ours", LATER, peer=peer) for peer in peers]
    assert [[one.covers(other) for other in rules] for one in rules] == [
        [True, True, False],
        [False, True, False],
        [False, False, True],
    ]


@pytest.mark.parametrize(
    ("judged", "now", "holds"),
    [
        (
            by_name(HOST, NAME),
            by_name(HOST, NAME, "192.0.2.1", peers={"192.0.2.1": 60, "192.0.2.2": 63}),
            True,
        ),
        (by_name(HOST, NAME, None), by_name(HOST, NAME), True),
        (by_name(HOST, "vendor.example"), by_name(HOST, NAME, "192.0.2.1"), True),
        (incident(HOST), by_name(HOST, NAME), True),
        (by_name(HOST, NAME), incident(HOST), True),
        (by_name(HOST, NAME), by_name(HOST, "c2.example"), False),
        (by_name(HOST, NAME, None), by_name(HOST, "c2.example", None), False),
        (by_name(HOST, "duckdns.org"), by_name(HOST, "c2.duckdns.org"), False),
        (by_name(HOST, NAME), incident(HOST, "192.0.2.1"), False),
    ],
)
def test_a_false_verdict_follows_the_name_and_not_the_address(judged, now, holds):
    assert (compare(now, [judged]).change is None) is holds


def test_one_name_at_many_addresses_is_one_outbreak_in_each_tenant(store):
    record(store, [by_name(address(n), NAME, f"203.0.113.{n}", tenant="acme") for n in range(30)])
    record(
        store, [by_name(address(29), NAME, tenant="other"), by_name(address(31), "b.example", tenant="acme")]
    )
    own, (shared,) = send(store)
    assert (len(own), shared.hosts) == (OWN_ALERTS + 2, tuple(map(address, range(OWN_ALERTS, 30))))
    assert (shared.evidence[0].name, shared.evidence[0].peer, shared.tenant) == (NAME, None, "acme")
    assert "different peers" not in shared.summary


def test_two_tenants_hosts_with_one_address_are_two_hosts(store):
    made = [by_name(HOST, NAME, tenant=tenant) for tenant in (None, "acme", "other")]
    record(store, made)
    assert [host.incidents for host in Ranking(store).hosts(9)] == [(one,) for one in made]
    assert [host.incidents for host in ranked_hosts(made)] == [(one,) for one in made]
    assert Ranking(store).counts()["high"] == 3
    assert [store.of_host(HOST, one.first, one.tenant) for one in made] == [[one] for one in made]
    assert [store.incidents(Filter(tenant=one.tenant or "")) for one in made] == [[one] for one in made]
    assert compare(made[2], [made[1]]).change
    (rule,) = Suppression.of(made[1], "ours", LATER)
    assert rule.scope == f"beacon from {HOST} to *.{NAME} port 443 in tenant acme"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "found"),
    [
        *(
            (text, 1)
            for text in (
                "*.Bücher.example",
                "a.xn--bcher-kva.example.",
                "Anna-PC",
                "02:00:5E:00:53:0A",
                "anna",
            )
        ),
        *((text, 0) for text in ("*.cher.example", "b.bücher.example", "annb")),
    ],
)
def test_the_command_finds_a_name_a_domain_or_a_device(store, text, found):
    record(store, [by_name(HOST, "a.xn--bcher-kva.example", None, **DEVICE), incident("10.0.0.8")])
    assert len(json.loads(command("incidents", "list", store.folder, "--host", text, "--json"))) == found


def shown(store):
    """The terminal report, and the commands' lists of hosts and incidents."""
    print_hosts(store.incidents(), Console(file=(report := io.StringIO()), width=20_000))
    return [report.getvalue(), *(command("incidents", what, store.folder) for what in ("hosts", "list"))]


def test_the_terminal_shows_the_device_the_name_the_network_and_the_parts(store):
    record(store, [by_name(HOST, NAME, network="AS64500", parts={"rhythm": 1, "new name": 0.5}, **DEVICE)])
    *timelines, _ = outputs = shown(store)
    assert all(f"{HOST} (anna-pc, 02:00:5e:00:53:0a, tenant acme)" in text for text in outputs)
    assert all(f"(name: {NAME}; network: AS64500; score: rhythm +1, new name +0.5)" in t for t in timelines)


@pytest.mark.slow
@pytest.mark.parametrize("text", HOSTILE_NAMES.values(), ids=HOSTILE_NAMES)
def test_a_hostile_name_is_stored_found_and_printed_as_text(store, text):
    made = replace(by_name(HOST, text, None, network=text), host_name=text)
    record(store, [made, incident("10.0.0.8", severity="low")])
    assert store.incidents(Filter(host=text)) == [made]
    for output in shown(store):
        assert printable(text) in output
        assert output.replace("\n", "").isprintable()
