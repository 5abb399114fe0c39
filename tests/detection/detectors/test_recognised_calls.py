"""A model's findings count only when they repeat, and are weighed by what is known of the peer."""

from dataclasses import replace
from ipaddress import ip_network

import numpy as np
import pytest

from fedids.detection.run import detect
from fedids.features.families import FAMILIES
from fedids.features.inputs import spans
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import proposals_of
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    calls,
    inside,
    outside,
    vendor_address,
    write_claims,
    write_conns,
    write_lookups,
)
from tests.detection.support import HOUR, always, rule_model

MINUTES_APART = [HOUR + at for at in (0, 70, 200, 290, 500, 580)]


def severity(folder, model, conns):
    incidents = detect(model, write_conns(folder / "conn.log", conns)).incidents
    return next((one.severity for one in incidents if one.host == HOST), None)


@pytest.mark.slow
@pytest.mark.parametrize(("service", "port"), [("https", 443), ("irc", 6667)])
@pytest.mark.parametrize(
    ("times", "state", "expected"),
    [
        pytest.param(MINUTES_APART, "SF", "medium", id="minutes apart"),
        pytest.param([n / 25 for n in range(6)], "SF", "low", id="one burst"),
        pytest.param(MINUTES_APART, "S0", "low", id="unanswered"),
    ],
)
def test_calls_count_only_if_they_are_answered_at_several_times(
    tmp_path, service, port, times, state, expected
):
    assert severity(tmp_path, rule_model(botnet=service), calls(times, port=port, state=state)) == expected


def likely(odds):
    """A model that gives these odds that any flow is a botnet's."""
    model = always("botnet")
    bias = model.architecture.unflatten(model.weights)["output.bias"]
    bias[0] = bias[FAMILIES.index("botnet")] - np.log(odds)
    return model


@pytest.mark.parametrize(
    ("odds", "port", "expected"), [(5, 4444, "medium"), (2, 4444, "low"), (5, 443, "low")]
)
def test_likely_is_enough_only_on_an_unusual_port(tmp_path, odds, port, expected):
    assert severity(tmp_path, likely(odds), calls(MINUTES_APART, port=port)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("self_signed", "expected"), [(True, "medium"), (False, "low")])
def test_two_likely_calls_are_enough_for_an_unfamiliar_peer_without_an_identity(
    tmp_path, self_signed, expected
):
    conns = [Conn(HOUR + 70 * n, HOST, SERVER, src_port=50_000 + n) for n in range(2)]
    fields = {"server_name": "c2.rare.example", "validation_status": "self signed certificate"}
    write_conns(tmp_path / "conn.log", conns)
    write_lookups(tmp_path / "dns.log", [(HOUR - 1, HOST, "c2.rare.example", "NOERROR", SERVER)])
    write_claims(
        tmp_path / "ssl.log",
        [(one, fields | ({} if self_signed else {"validation_status": "ok"})) for one in conns],
    )
    assert not [one for one in detect(None, tmp_path).incidents if one.severity != "low"]
    assert [one.severity for one in detect(likely(5), tmp_path).incidents] == [expected]


@pytest.mark.parametrize(("others", "expected"), [(7, "medium"), (8, "low")])
def test_a_model_that_is_confident_of_many_of_a_hosts_web_peers_is_not_believed(tmp_path, others, expected):
    visits = [Conn(HOUR - 100 + n, HOST, outside(300 * n)) for n in range(others)]
    assert severity(tmp_path, rule_model(botnet="https"), [*visits, *calls(MINUTES_APART)]) == expected


@pytest.mark.parametrize(("state", "named"), [("SF", True), ("S0", False)])
def test_failed_calls_between_outside_hosts_are_no_botnets(tmp_path, state, named):
    conns = calls(MINUTES_APART, SERVER, "192.0.2.9", port=6667, state=state)
    found = detect(rule_model(), write_conns(tmp_path / "conn.log", conns)).incidents
    assert any(one.severity != "low" for one in found) == named


@pytest.mark.slow
@pytest.mark.parametrize(
    ("period", "port", "unfamiliar", "named"),
    [(900, 443, False, True), (1800, 443, False, False), (1800, 443, True, True), (1800, 4444, False, True)],
)
def test_sporadic_calls_to_a_web_service_count_only_if_unfamiliar(tmp_path, period, port, unfamiliar, named):
    write_conns(tmp_path / "conn.log", calls([HOUR + period * n + 9 * n * n for n in range(6)], port=port))
    if unfamiliar:
        write_lookups(tmp_path / "dns.log", [(HOUR - 1, HOST, "c2.rare.example", "NOERROR", SERVER)])
    assert any(one.severity != "low" for one in detect(always("botnet"), tmp_path).incidents) == named


@pytest.mark.parametrize(("port", "expected"), [(443, "low"), (4444, "medium")])
def test_one_other_user_speaks_for_a_web_service(tmp_path, port, expected):
    conns = [Conn(60, inside(1), SERVER, port), *calls(MINUTES_APART, port=port)]
    assert severity(tmp_path, always("botnet"), conns) == expected


def test_two_bots_do_not_speak_for_their_web_server(tmp_path):
    conns = [one for host in (HOST, inside(1)) for one in calls(MINUTES_APART, src=host)]
    found = detect(always("botnet"), write_conns(tmp_path / "conn.log", conns)).incidents
    assert {one.host for one in found if one.severity != "low"} == {HOST, inside(1)}


def test_the_evidence_and_the_drivers_are_those_of_their_own_flows(tmp_path):
    model = rule_model()
    weights, (service,) = model.weights.copy(), (one for one in model.features if one.name == "service")
    web = spans(model.features)["service"].start + service.values.index("https")
    model.architecture.unflatten(weights)["input.weight"][web, 1] = 2
    conns = [*calls(at_random(200, hours=1), port=6667), *calls([9], "192.0.2.60")]
    (found,) = detect(replace(model, weights=weights), write_conns(tmp_path / "conn.log", conns)).incidents
    assert [driver.observed for driver in found.drivers] == ["irc"]
    (suspected,) = (item for item in found.evidence if item.detector == "weak-classifier")
    assert suspected.ends == {SERVER: len(conns) - 1, "192.0.2.60": 1}


def test_calls_to_several_servers_in_turn_add_up(tmp_path):
    conns = [Conn(100 * n, HOST, outside(n), 6667) for n in range(3)]
    assert severity(tmp_path, rule_model(), conns[:2]) == "low"
    assert severity(tmp_path, rule_model(), conns) == "medium"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "usual", "lower"), [("botnet", "medium", "low"), ("exploit", "high", "medium")]
)
def test_a_models_finding_is_lowered_as_a_behaviours_is(tmp_path, family, usual, lower):
    def found(server, others=()):
        return severity(tmp_path, always(family), [*others, *calls(MINUTES_APART, server, port=4444)])

    assert found(SERVER) == usual
    assert found(SERVER, [Conn(n, inside(n), SERVER, 4444) for n in range(8)]) == lower
    assert found(vendor_address()) == "low"


def test_a_models_finding_proposes_no_action_until_an_analyst_confirms_it(tmp_path):
    log, site = (
        write_conns(tmp_path / "conn.log", calls(MINUTES_APART)),
        SiteAddresses([ip_network("10.0.0.0/8")]),
    )
    (incident,) = detect(always("infiltration"), log).incidents
    assert (incident.severity, list(proposals_of(incident, site))) == ("high", [])
    confirmed = proposals_of(replace(incident, verdict="true"), site)
    assert {(one.kind, one.address) for one in confirmed} == {("isolate", HOST), ("block", SERVER)}


def test_only_a_few_hosts_a_day_get_an_incident_for_a_suspicion_and_a_later_bot_loses_nothing(tmp_path):
    suspects = [
        Conn(day * 30 * HOUR + n, inside(50 * day + n), outside(n), 6667) for day in (0, 1) for n in range(40)
    ]
    log = write_conns(tmp_path / "conn.log", [*suspects, *calls(MINUTES_APART, port=6667)])
    bot, *others = detect(rule_model(), log).incidents
    assert (bot.host, bot.severity != "low", bot.count, len(bot.drivers)) == (HOST, True, 6, 1)
    assert {one.host for one in others} == {inside(first + n) for first in (0, 50) for n in range(10)}
