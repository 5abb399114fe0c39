"""Updates and requests that must be refused. After each, the league still cannot read the victim's update."""

import random
import secrets
from dataclasses import replace

import numpy as np
import pytest

from fedids.core.records import Record, digest, join
from fedids.federation import messages
from fedids.federation.keeper_client import Stalled
from fedids.federation.messages import Message, kind_of
from fedids.ledger import entries
from fedids.ledger.audit import verify
from fedids.ledger.contracts import rounds
from fedids.ledger.entries import Commitments, Offered, Upload
from fedids.secagg import masks, ring
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed
from tests.federation.adversary import HONEST, OTHERS, VICTIM, Adversary
from tests.federation.rig import assert_moved_by, begin, finish_round, meddle, reason_of, rewrite, weights_of

ROGUE = OTHERS[-1]


@pytest.fixture
def league(tmp_path, monkeypatch):
    adversary = Adversary(tmp_path, monkeypatch, guarded=True)
    adversary.start()
    yield adversary
    adversary.stop()


def forged(league, change=lambda words: words, identity=None):
    words = np.zeros(league.coordinator.chain.run.layout.length(ROGUE), np.uint64)
    return league.forge(ROGUE, change(words), identity or league.federation.sites[ROGUE].identity)


def with_attachments(league, change):
    message = forged(league)
    return replace(message, attachments=tuple(change(list(message.attachments))))


def wrapping(league, *values):
    return forged(league, lambda words: np.concatenate([np.array(values, np.uint64), words[len(values) :]]))


def resigned(league, federation=None, round=None, **changes):
    message, identity = forged(league), league.federation.sites[ROGUE].identity
    signed, body = message.signed, message.signed.read(Upload).model_copy(update=changes)
    again = Signed.make(
        identity, federation or signed.federation, signed.recipient, round or signed.round, body
    )
    return replace(message, signed=again)


BAD_UPDATES = {
    "a stranger's": (
        "signature is not",
        lambda a: forged(a, identity=Identity(ROGUE, secrets.token_bytes(32))),
    ),
    "another site's": ("from site0", lambda a: a.forge(VICTIM, identity=a.federation.sites[VICTIM].identity)),
    "another federation's": ("another federation", lambda a: resigned(a, federation="0" * 64)),
    "another training's": ("another training", lambda a: resigned(a, training=2)),
    "another round's": ("from round 40", lambda a: resigned(a, round=40)),
    "another model's": ("not cosigned", lambda a: resigned(a, model="0" * 64)),
    "too few masks": ("number of masks", lambda a: resigned(a, seeds=())),
    "too long": ("wrong size or shape", lambda a: forged(a, lambda words: np.tile(words, 100))),
    "too short": ("wrong size or shape", lambda a: forged(a, lambda words: words[1:])),
    "a seal missing": ("wrong size or shape", lambda a: with_attachments(a, lambda parts: parts[:-1])),
    "a seal oversized": ("wrong size", lambda a: with_attachments(a, lambda p: [*p[:-1], bytes(10**6)])),
    "endless attachments": (
        "too many attachments",
        lambda a: with_attachments(a, lambda p: p + [b""] * 10**5),
    ),
    "a swapped vector": (
        "not the one that was signed",
        lambda a: with_attachments(a, lambda p: [p[0][::-1], *p[1:]]),
    ),
    "seals swapped": ("cannot open", lambda a: with_attachments(a, lambda p: [p[0], *p[:0:-1]])),
    "false seed hashes": ("do not match their hashes", lambda a: resigned(a, seeds=("0" * 64,) * 3)),
    "half the modulus": ("out of range", lambda a: wrapping(a, 2**47)),
    "two halves that cancel": ("out of range", lambda a: wrapping(a, 2**47, 2**47)),
    "wraps once weighted": ("out of range", lambda a: wrapping(a, 2**38)),
    "no update at all": ("out of range", lambda a: forged(a, lambda w: masks.expand(b"", b"", len(w)))),
}


@pytest.mark.slow
def test_a_bad_update_is_left_out_and_the_round_goes_on(league):
    federation, sending = league.federation, []
    begin(federation, rounds=len(BAD_UPDATES))
    meddle(federation, ROGUE, lambda *_: sending[-1].to_bytes())
    for name, (reason, make) in BAD_UPDATES.items():
        sending.append(make(league))
        before, record = weights_of(federation), finish_round(federation)
        assert reason in {**record.refused, **record.excluded}[ROGUE], name
        assert record.accepted == (VICTIM, *OTHERS[:-1]), name
        assert_moved_by(
            before, weights_of(federation), [league.learners[s].updates[-1] for s in record.accepted]
        )
    assert league.error() > 0.5
    verify(league.folder / "live")


def test_without_the_range_check_a_wrapping_update_reaches_the_model(league, monkeypatch):
    monkeypatch.setattr(rounds, "in_range", lambda _: True)
    begin(league.federation)
    update = wrapping(league, 2**38).to_bytes()
    meddle(league.federation, ROGUE, lambda *_: update)
    assert ROGUE in finish_round(league.federation).accepted
    assert weights_of(league.federation)[0] < -1000  # it sent a positive number


def test_a_replayed_update_is_left_out(league):
    begin(league.federation)
    old = league.gather()[ROGUE].to_bytes()
    finish_round(league.federation)
    meddle(league.federation, ROGUE, lambda *_: old)
    assert "from round 1, which has closed" in finish_round(league.federation).refused[ROGUE]
    assert league.error() > 0.5


def test_keepers_refuse_what_the_coordinator_lets_through(league):
    coordinator, keeper = league.coordinator, HONEST[0]
    begin(league.federation)
    old = league.gather()
    finish_round(league.federation)
    new, note = league.gather(), coordinator.ledger.note
    commitments, _ = coordinator.keeper_client.deliver(new)
    good = [new[site] for site in (VICTIM, *OTHERS[:2])]

    def refusal(request, *attachments):
        return league.ask(keeper, request, *attachments).refusals[keeper].reason

    def committing(uploads, **changes):
        fields = {"uploads": [upload.signed for upload in uploads], "commitments": commitments, "waited": 0}
        entry = Commitments(**fields | changes, refused={})
        signature = (
            coordinator.ledger.draft(entry, b"").checkpoint.sign(coordinator.identity) if changes else ""
        )
        proposal = messages.Propose(note=note, kind="Commitments", signature=signature, shares=())
        return refusal(proposal, entry.to_bytes(), b"")

    assert "stranger is not a member" in committing([*good, league.forge("stranger")])
    assert "which has closed" in committing([*good, old[ROGUE]])
    assert "one update in a round" in committing([new[VICTIM]] * 3)
    assert "too few" in committing(good[:2])
    assert "commitment is not this keeper's" in committing(
        good, commitments=commitments | {keeper: digest(b"chosen")}
    )
    for change in (lambda words: words[1:], lambda words: np.tile(words, 100)):
        answers = league.ask(keeper, messages.Deliver(note=note), forged(league, change).to_bytes())
        assert "wrong size or shape" in answers.of(messages.Receipt)[keeper].refused[ROGUE]

    assert "follows agreed commitments" in refusal(messages.Reveal(note=note))
    assert "only agreed commitments" in refusal(messages.Measure(note=note, reveals={}))
    coordinator.step()
    assert "a set that a quorum has signed" in refusal(messages.Release(note=coordinator.ledger.note))
    assert "is not this keeper's" in refusal(messages.Release(note=note))

    class Release(Record):
        note: str
        weights: dict[str, int]

    total, _ = league.release()
    assert "malformed Release" in refusal(Release(note=coordinator.ledger.note, weights={VICTIM: 1}))
    assert league.release()[0] == total
    assert league.error() > 0.5


def test_sketches_cannot_be_doctored_to_choose_who_is_summed(league):
    coordinator = league.coordinator
    begin(league.federation)
    coordinator.step()
    reveals = coordinator.keeper_client.reveals(coordinator.chain.progress.entry.commitments)
    length = 5 * coordinator.chain.run.layout.sketch_length(coordinator.chain.probes)
    sketches, shares = coordinator.keeper_client.unmask(
        messages.Measure(note=coordinator.ledger.note, reveals=reveals), length
    )
    doctored = ring.unpack(sketches)
    doctored[0] = 2**40
    with pytest.raises(Stalled, match="does not follow from the uploads"):
        coordinator.keeper_client.agree(entries.Verdicts(reveals=reveals), ring.pack(doctored), shares)


def test_a_site_answers_only_the_coordinator_and_only_for_the_newest_cosigned_round(league):
    federation, requests = league.federation, []
    site = federation.sites[VICTIM]
    meddle(federation, VICTIM, lambda request, handle: requests.append(request) or handle(request))
    begin(federation)
    finish_round(federation)
    finish_round(federation)
    first, last = (Message.from_bytes(request) for request in requests[-2:])
    train = last.signed.read(messages.Train)

    def ask(body, sender=league.coordinator.identity, recipient=VICTIM):
        signed = Signed.make(sender, federation.charter.id, recipient, 2, body)
        return reason_of(site.handle(replace(last, signed=signed).to_bytes()))

    def with_proof(**changes):
        return train.model_copy(update={"proof": train.proof.model_copy(update=changes)})

    assert "older than the ledger seen before" in reason_of(site.handle(first.to_bytes()))
    assert "signature is not" in ask(train, sender=Identity("coordinator", secrets.token_bytes(32)))
    assert "is for site1" in ask(train, recipient="site1")
    assert "a quorum is 3" in ask(with_proof(note="".join(train.proof.note.splitlines(True)[:-1])))
    assert "inclusion fails" in ask(with_proof(head=train.proof.head.replace('"round":2', '"round":3')))
    richer = train.assignment.model_copy(update={"credit": 2.0})
    assert "inclusion fails" in ask(train.model_copy(update={"assignment": richer}))
    assert site.handle(last.to_bytes()) == site.handle(last.to_bytes())
    assert len(league.learners[VICTIM].updates) == 2


def test_an_offer_for_another_training_keeps_only_its_own_site_out(league):
    rewrite(league.federation, ROGUE, Offered, lambda body, _: (body.model_copy(update={"training": 9}), []))
    begin(league.federation)
    assert league.coordinator.chain.run.plan.sites == (VICTIM, *OTHERS[:-1])


def test_a_sites_words_cannot_steer_a_terminal(league):
    begin(league.federation)
    declined = messages.Declined.model_construct(reason="no\x1b[2J\nRound 1: fine", cause="refused")
    rewrite(league.federation, ROGUE, Upload, lambda *_: (declined, []))
    assert finish_round(league.federation).refused[ROGUE] == "no?[2J?Round 1: fine"


def test_damaged_requests_are_answered_and_change_nothing(league):
    """Each party meets cut and altered copies of every request, just before the real one."""
    federation, kinds = league.federation, set()

    def damaged_first(party):
        chance = random.Random(party.identity.name)

        def how(request, handle):
            message = Message.from_bytes(request)
            end, kind = len(Message(message.signed).to_bytes()), message.signed.kind
            at = chance.randrange(end - 8)  # before the signature's last letter, which has spare bits
            flipped = request[:at] + bytes([request[at] ^ 1]) + request[at + 1 :]
            for content in (b"", request[:at], flipped, join([b"fedids/2"]), chance.randbytes(50)):
                assert kind_of(party.handle(content)) == "Declined"
            for attachments in ((), (b"",), (b"\xff" * 9,) * 2):
                if message.attachments:
                    answer = party.handle(replace(message, attachments=attachments).to_bytes())
                    assert kind_of(answer) in ("Declined", "Receipt")
            kinds.add(kind)
            return handle(request)

        return how

    for party in (federation.sites[VICTIM], federation.keepers[HONEST[0]]):
        meddle(federation, party.identity.name, damaged_first(party))
    begin(federation, rounds=1)
    assert len(finish_round(federation).accepted) == 5
    league.coordinator.step()
    assert league.coordinator.deliver() == []
    assert len(kinds) == 12


def test_another_version_of_the_protocol_is_named(league):
    answer = league.federation.sites[VICTIM].handle(join([b"fedids/1", b"{}"]))
    assert "speaks protocol 1 and this one 3" in reason_of(answer)
