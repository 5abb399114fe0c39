"""Each attack runs twice: the guards stop it, and without them it reads a site's update."""

import secrets
from dataclasses import replace

import numpy as np
import pytest

from fedids.federation import messages
from fedids.federation.keeper import Keeper
from fedids.federation.messages import Message
from fedids.federation.site import Site
from fedids.learning.state import State
from fedids.ledger import entries
from fedids.ledger.chain import Chain
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import weights
from fedids.secagg import ring, sketches
from fedids.secagg.identity import Identity
from fedids.secagg.layout import Layout
from tests.federation.adversary import CORRUPT, HONEST, OTHERS, VICTIM, Adversary, Secretive
from tests.federation.rig import approved, begin, finish_round, meddle, weights_of

pytestmark = pytest.mark.slow

ASYNCHRONOUS = Schedule(buffer=5)
LATEST_MODEL = "may go on only from this federation's latest model"


@pytest.fixture(params=[True, False], ids=["guarded", "guard removed"])
def league(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sketches, "inflation", lambda *_: 1.0)  # as for a model of ordinary size
    adversary = Adversary(tmp_path, monkeypatch, guarded=request.param)
    yield adversary
    adversary.stop()


def ignore_the_cohort(league):
    needed = Chain.needed.func
    league.monkeypatch.setattr(Chain, "needed", property(lambda c: 1 if league.lawless() else needed(c)))
    league.swap(Layout, "weight_totals", lambda _, given: [sum(given.values())] * 2)


def close(league):
    """End the training, and return the weights that it ended with as a model."""
    while league.coordinator.under_way:
        league.coordinator.step()
    return league.coordinator.chain.run.plan.model(weights_of(league.federation))


def test_one_keeper_unmasks_nothing_and_two_unmask_everything(league):
    begin(league.start())
    finish_round(league.federation)
    if league.guarded:
        assert 0.5 < league.error() < 1  # the sum and the sketch do say something
    else:
        league.league.append(HONEST[0])
        assert league.error() < 0.01


def test_a_strangers_updates_cannot_fill_the_cohort(league):
    begin(league.start())
    league.ignore("the signature is not site")
    with league.attack("the signature is not site"):
        league.commit([league.gather()[VICTIM], *map(league.forge, OTHERS[:2])])
        finish_round(league.federation)


def test_the_league_cannot_invent_sites(league, tmp_path):
    federation = league.start()
    begin(federation, rounds=1)
    close(league)
    league.ignore("takes the approval")
    with league.attack("takes the approval of 3 keepers, and has 1"):
        for name in (f"ghost{number}" for number in range(len(OTHERS) + 1)):
            party, charter = Identity.create(tmp_path / name, name).public, federation.charter
            federation.transport.parties[name] = Site(tmp_path / name, charter, Secretive(name, scale=0))
            league.watch(name, honest=False)
            league.coordinator.amend(approved(federation, "enrol", party, [federation.keepers[CORRUPT]] * 3))
        league.drop(*OTHERS)
        begin(federation)
        finish_round(federation)


def test_updates_cannot_be_replayed_into_a_later_buffer(league):
    begin(league.start(), ASYNCHRONOUS)
    uploads = league.gather()
    league.commit(uploads.values())
    finish_round(league.federation)
    league.ignore("already has an update|update was summed")
    with league.attack("already has an update"):
        league.commit(uploads[site] for site in OTHERS)
        finish_round(league.federation)


def test_one_sites_mask_is_not_released(league):
    begin(league.start())
    ignore_the_cohort(league)
    with league.attack("1 updates are too few"):
        league.commit([league.gather()[VICTIM]])
        finish_round(league.federation)


def test_a_round_has_no_second_sum(league):
    begin(league.start())
    uploads = league.gather()
    league.release()
    league.ignore("no round is open|already has an update")
    with league.attack("no round is open"):
        league.commit(uploads[site] for site in OTHERS)
        league.release()


def test_weights_cannot_single_a_site_out(league):
    begin(league.start())
    league.swap(weights, "round_weights", lambda *_: {VICTIM: 1000} | dict.fromkeys(OTHERS, 1))
    # Keepers work out the weights for themselves, so the block that the coordinator signed is not theirs.
    with league.attack("the signature is not coordinator's"):
        finish_round(league.federation)


def test_sites_cannot_be_sent_different_models(league):
    def send_a_dead_model(request, handle):
        message = Message.from_bytes(request)
        state = State.from_bytes(message.attachments[0])
        dead = replace(state, weights=np.zeros_like(state.weights)).to_bytes()
        return handle(replace(message, attachments=(dead, *message.attachments[1:])).to_bytes())

    begin(league.start())
    for site in OTHERS:
        meddle(league.federation, site, send_a_dead_model)
    league.ignore("the model is not the cosigned one")
    with league.attack("the model is not the cosigned one"):
        finish_round(league.federation)


def test_a_round_cannot_be_aborted_and_rerun_without_one_site(league):
    begin(league.start())
    league.release()
    league.ignore("can only be completed|no round is open")
    with league.attack("a round with verdicts can only be completed"):
        league.coordinator.keeper_client.agree(entries.Void(reason="never mind"))
        league.drop(VICTIM)
        finish_round(league.federation)


def test_two_answers_to_one_model_cannot_both_be_summed(league):
    begin(league.start(), ASYNCHRONOUS, rounds=3)
    first = league.gather()
    league.coordinator.keeper_client.agree(entries.Void(reason="ask them all again"))
    second = league.gather()
    league.commit(first.values())
    finish_round(league.federation)
    league.ignore("update was summed")
    with league.attack("before its last update was summed"):
        league.commit(second[site] for site in OTHERS)
        finish_round(league.federation)


@pytest.mark.parametrize("good_rounds", [0, 1])
def test_a_round_that_was_made_to_diverge_cannot_be_rerun_as_a_new_training(league, good_rounds):
    federation = league.start()
    begin(federation, weight_limit=5)
    for _ in range(good_rounds):
        finish_round(federation)
    for learner in league.learners.values():
        learner.scale = 1000
    model = close(league)
    assert league.coordinator.result().stop == "diverged"
    league.ignore(LATEST_MODEL)
    with league.attack(LATEST_MODEL):
        league.drop(VICTIM)
        begin(federation, earlier=model)
        finish_round(federation)


def test_void_rounds_cannot_pile_up_sketches_of_one_update(league):
    league.rules = Rules(defence="none", void_limit=3)
    federation, model = league.start(), None
    league.ignore(LATEST_MODEL)
    with league.attack(LATEST_MODEL):
        for _ in range(4):
            begin(federation, earlier=model, rounds=5)
            while league.coordinator.chain.phase == "open":
                league.coordinator.step()
                reveals = league.coordinator.keeper_client.reveals(
                    league.coordinator.chain.progress.entry.commitments
                )
                league.ask(HONEST[0], messages.Measure(note=league.coordinator.ledger.note, reveals=reveals))
                league.coordinator.keeper_client.agree(entries.Void(reason="a keeper withheld its reveal"))
            model = close(league)


def test_a_restarted_keeper_gives_no_second_sum(league):
    begin(league.start())
    league.remember()
    league.release()
    # The guard is the honest keepers' storage.
    league.rewind([CORRUPT] if league.guarded else [CORRUPT, *HONEST])
    with league.attack("is not this keeper's"):
        league.drop(VICTIM)
        finish_round(league.federation)


def test_a_restarted_keeper_gives_no_second_sketch(league):
    federation, name = league.start(), HONEST[0]
    begin(federation)
    uploads = [upload.to_bytes() for upload in league.gather().values()]
    league.coordinator.step()
    note, folder = league.coordinator.ledger.note, federation.keepers[name].folder
    league.ignore("the reveals are not")
    with league.attack("the reveals are not the ones that the keepers committed to"):
        for _ in range(12):
            federation.transport.parties[name] = keeper = Keeper(folder, federation.charter)
            league.watch(name)
            league.ask(name, messages.Deliver(note=note), *uploads)
            league.ask(name, messages.Measure(note=note, reveals={CORRUPT: secrets.token_bytes(32)}))
            keeper.close()


def test_false_shares_cannot_hold_the_model_still_for_a_rerun(league):
    begin(league.start())
    total, shares = league.release()
    league.ignore("does not follow from the uploads")
    with league.attack("does not follow from the uploads and the keepers' shares"):
        league.coordinator.keeper_client.agree(
            entries.Aggregation(), ring.pack(ring.unpack(total) * 0), shares
        )
        league.drop(VICTIM)
        finish_round(league.federation)
