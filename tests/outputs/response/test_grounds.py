"""An action's life among its grounds, its verdicts and its approvals."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.response import open_responder
from fedids.intelligence.allowlist import allow
from tests.outputs.made_up import by_name, incident

GUESSER = "203.0.113.13"


def guessing(server, **changes):
    return incident(GUESSER, server, "brute-force", **changes)


def approved(rig, *found, hours=None):
    rig.add(*found)
    return rig.responder.approve(rig.action(GUESSER).id, "ana", hours=hours)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_block_ends_only_with_its_last_ground(order, rig):
    found = [guessing("10.0.0.1"), guessing("10.0.0.2", severity="critical")]
    block = approved(rig, *found)
    assert (block.incident, [one.incident for one in block.grounds]) == (
        found[1].id,
        [found[1].id, found[0].id],
    )
    first, last = (found[n] for n in order)
    rig.store.set_verdict(first.id, "false")
    (block,) = rig.responder.actions(incident=first.id)
    assert (block.state, block.incident, block.reason) == ("active", last.id, last.summary)
    assert [one.lost for one in block.grounds] == [None, "its incident was marked false"]
    rig.store.set_verdict(last.id, "false")
    assert rig.responder.actions("active") == []


def test_a_ground_returns_when_its_verdict_is_taken_back(rig):
    first, second = guessing("10.0.0.1"), guessing("10.0.0.2")
    approved(rig, first, second)
    for one, verdict in ((first, "false"), (first, None), (second, "false")):
        rig.store.set_verdict(one.id, verdict)
        assert rig.states() == {GUESSER: "active"}


def test_a_new_ground_is_taken_in_before_the_old_one_is_lost(rig):
    approved(rig, first := guessing("10.0.0.1"))
    rig.store.set_verdict(first.id, "false")
    assert rig.add(guessing("10.0.0.2")) == {GUESSER: "active"}


def test_an_action_with_many_grounds_shows_twenty_and_counts_the_rest(rig):
    found = [guessing(f"10.0.0.{n}") for n in range(1, 31)]
    block = approved(rig, *found)
    assert (len(block.grounds), block.more_grounds) == (20, 10)
    assert json.loads(json.dumps(block.to_dict()))["grounds"][0]["incident"] == block.incident
    for one in found[:-1]:
        rig.store.set_verdict(one.id, "false")
    assert [one.incident for one in rig.responder.actions("active")] == [found[-1].id]


def test_an_allowed_name_takes_only_the_grounds_that_rest_on_it(rig):
    approved(rig, by_name("10.0.7.7", "agent.example"), other := guessing("10.0.0.1"))
    allow(rig.folder, "agent.example")
    assert (rig.states()[GUESSER], rig.action(GUESSER).incident) == ("active", other.id)


def test_an_attacker_that_is_crowded_out_of_its_incident_stays_blocked(rig):
    approved(rig, bot := incident("10.0.7.7"))
    assert rig.add(replace(incident("10.0.7.7", "203.0.113.14"), id=bot.id))[GUESSER] == "active"


def test_an_incidents_actions_follow_false_undo_and_true_without_a_refresh(rig):
    approved(rig, found := guessing("10.0.0.1"))
    states = []
    for verdict in ("false", None, "true"):
        rig.store.set_verdict(found.id, verdict)
        states.append([one.state for one in rig.responder.actions(incident=found.id)])
    assert states == [["ended"], ["proposed", "ended"], ["proposed", "ended"]]


def test_a_true_verdict_proposes_what_a_model_found_and_taking_it_back_withdraws_that(rig):
    found = guessing("10.0.0.1")
    found = replace(found, evidence=(replace(found.evidence[0], detector="classifier"),))
    states = [rig.add(found)]
    for verdict in ("true", None):
        rig.store.set_verdict(found.id, verdict)
        states.append(rig.states())
    assert states == [{}, {GUESSER: "proposed"}, {GUESSER: "ended"}]


def test_a_second_approval_changes_the_length_unless_it_repeats_the_first(rig):
    block = approved(rig, guessing("10.0.0.1"), hours=1)
    assert rig.responder.approve(block.id, "ana", hours=1) == block
    with pytest.raises(FedidsError, match="give its hours"):
        rig.responder.approve(block.id, "ben")
    longer = rig.responder.approve(block.id, "ana", hours=168)
    assert longer.expires - longer.history[-1].time == timedelta(days=7)
    assert [one.event for one in longer.history] == ["proposed", "approved", "changed"]


@pytest.mark.parametrize(
    "read",
    [
        lambda responder, _: responder.actions()[0].state,
        lambda responder, id: responder.action(id).state,
        lambda responder, _: next(state for state, count in responder.counts().items() if count),
    ],
)
def test_an_action_that_ran_out_with_nothing_running_reads_as_ended(read, rig):
    rig.wait(hours=-2)
    block = approved(rig, guessing("10.0.0.1"), hours=1)
    with open_responder(rig.folder) as later:
        assert read(later, block.id) == "ended"
