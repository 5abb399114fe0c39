"""From logs with names to suppressions, feeds, verdicts, alerts and proposed actions."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from fedids.core.text import printable
from fedids.deployment.response import open_responder
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store
from fedids.intelligence.exchange.listings import hour_of
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.feeds.matching import Watchlists
from fedids.intelligence.sightings import seen_in
from fedids.intelligence.verdicts import give_verdict
from fedids.outputs.alerts import FORMATS
from tests.detection.office import HOST, SERVER, Conn, clock, found_in, write_claims
from tests.detection.support import DAY, HOUR
from tests.outputs.made_up import HOSTILE_NAMES, PROXY

NAME, MOVED, HOURS = "agent.vendor.example", "198.51.100.44", 4


def calling(folder, name, address=SERVER, *, day=0, host=HOST, **options):
    """The incidents of a host that calls a name by the clock, directly or through `PROXY`."""
    times, logs = clock(47, HOURS, start=day * 24 * HOUR), folder / f"day-{day}"
    port = 3128 if address == PROXY else 443
    calls = [Conn(at, host, address, port, src_port=40_000 + n) for n, at in enumerate(times)]
    claim = (
        {"method": "CONNECT", "host": name, "uri": f"{name}:443"} if port == 3128 else {"server_name": name}
    )
    logs.mkdir()
    write_claims(logs / "claims.log", [(call, claim) for call in calls])
    # A server outside counts as a proxy only if the host has looked it up.
    lookups = [(calls[0].at - 1, host, "proxy.example", "NOERROR", PROXY)] if address == PROXY else []
    return found_in(logs, calls, lookups, hours=0 if day else HOURS, state=folder / "state", **options)


def watching(folder, name):
    (folder / "feed").write_text(name)
    return Watchlists([folder / "feed"])


def actions(folder):
    with open_responder(folder / "state") as responder:
        responder.refresh()
        return {action.title: action for action in responder.actions()}


def suppress(folder, peer):
    with Store(folder / "state", create=True) as store:
        store.suppress(Suppression("ours", datetime.now(UTC) + timedelta(days=1), peer=peer))


@pytest.mark.slow
@pytest.mark.parametrize("address", [MOVED, PROXY])
def test_a_suppression_by_domain_holds_at_any_address_and_for_no_other_name(tmp_path, address):
    suppress(tmp_path, "*.vendor.example")
    assert calling(tmp_path, NAME, address) == []
    (other,) = calling(tmp_path, "agent.other.example", address, day=1)
    assert other.evidence[0].name == "agent.other.example"


def test_a_suppression_by_domain_quiets_its_lookups(tmp_path):
    suppress(tmp_path, "*.vendor.example")
    lookups = [
        (n * 20, host, f"{n * 7919**9:x}.{domain}", "NOERROR")
        for n in range(1, 400)
        for host, domain in ((HOST, "vendor.example"), ("10.0.0.8", "other.example"))
    ]
    found = found_in(tmp_path / "logs", [], lookups, hours=HOURS, state=tmp_path / "state")
    assert {(one.host, one.evidence[0].name) for one in found} == {("10.0.0.8", "other.example")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "address", "verdict"), [(NAME, MOVED, "false"), ("c2.example", SERVER, None)]
)
def test_a_false_verdict_follows_the_name(tmp_path, name, address, verdict):
    (first,) = calling(tmp_path, NAME)
    give_verdict(tmp_path / "state", first.id, "false")
    calling(tmp_path, name, address, day=1)
    with Store(tmp_path / "state") as store:
        (second,) = store.incidents(Filter(since=datetime.fromtimestamp(DAY + 24 * HOUR, UTC)))
    assert (second.id != first.id, second.verdict) == (True, verdict)


def test_a_listed_name_raises_its_beacon_and_its_address_waits_for_a_person(tmp_path):
    found = calling(tmp_path, NAME, watchlist=watching(tmp_path, "vendor.example"))
    (beacon,) = (one for one in found if one.family == "botnet")
    assert (beacon.severity, beacon.notes) == ("high", ("the domain vendor.example is listed in feed",))
    assert "other names may share its address" in " ".join(actions(tmp_path)[f"Block {SERVER}"].cautions)


def test_a_proxy_outside_is_never_the_destination_a_sighting_or_blocked(tmp_path):
    found = calling(tmp_path, NAME, PROXY, watchlist=watching(tmp_path, "vendor.example"))
    destinations = [json.loads(FORMATS["ecs"](one))["destination"] for one in found]
    assert {(one.get("ip"), one.get("domain")) for one in destinations} == {(None, NAME)}
    assert list(actions(tmp_path)) == [f"Isolate {HOST}"]
    confirmed, hours = [replace(one, verdict="true") for one in found], range(hour_of(DAY), hour_of(DAY) + 24)
    assert seen_in(confirmed, Exempt.of([]), Exempt.of([]), hours).addresses == {}


def test_lookups_of_a_listed_name_are_an_incident_and_propose_nothing(tmp_path):
    lookups = [(n**1.5, HOST, NAME, "NXDOMAIN") for n in range(400)]
    options = {"state": tmp_path / "state", "watchlist": watching(tmp_path, "vendor.example")}
    (found,) = found_in(tmp_path / "logs", [], lookups, hours=HOURS, **options)
    assert (found.host, found.family, found.severity) == (HOST, "indicator", "high")
    assert actions(tmp_path) == {}
    assert found.notes == ("the domain vendor.example is listed in feed",)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ansi", "newline", "html", "formula", "cef", "sql", "braces", "markup"])
def test_a_hostile_server_name_reaches_every_format_as_text(tmp_path, kind):
    name = f"a{HOSTILE_NAMES[kind]}.bad.example".lower().replace(":", "")  # a colon would begin a port
    (found,) = calling(tmp_path, name)
    assert printable(json.loads(FORMATS["ecs"](found))["destination"]["domain"]) == printable(name)
    assert all(render(found).isprintable() for render in FORMATS.values())
