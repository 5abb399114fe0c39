"""The keepers' PRF: what it hides, its quota, and an exchange while one keeper lies or is gone."""

import hashlib

import pytest
from nacl import bindings as sodium

from fedids.core.records import Refused
from fedids.intelligence.exchange import evaluator, messages, oprf, tokens
from fedids.intelligence.exchange.evaluator import QUOTA_FILE
from fedids.intelligence.exchange.messages import (
    AskSightings,
    Blinded,
    Evaluate,
    Evaluated,
    Evaluation,
    day_of,
)
from fedids.intelligence.exchange.subjects import token_of
from fedids.secagg.signed import Signed
from tests.intelligence.support import (
    HOUR,
    NOON,
    SCANNER,
    SITES,
    attack,
    files_in,
    leaked,
    refusal,
    spellings,
    world_in,
)

CORE, EDGE, CABLE = "keeper-core", "keeper-edge", "keeper-cable"
# The point of order two, whose product would show a bit of the key.
SMALL = bytes([0xEC, *[0xFF] * 30, 0x7F])


def output(key, secret, subject):
    (result,), _ = oprf.evaluate(key, [oprf.blind(secret, subject)])
    return oprf.finalize(secret, subject, result)


def test_the_output_depends_on_the_key_and_the_subject_and_not_on_the_blinding():
    key, other = oprf.new_key(), oprf.new_key()
    assert oprf.blind(b"north", SCANNER) != oprf.blind(b"east", SCANNER)
    assert output(key, b"north", SCANNER) == output(key, b"east", SCANNER)
    assert len({output(k, b"", subject) for k in (key, other) for subject in (SCANNER, "::1")}) == 4


def test_the_proof_fails_for_any_other_key_result_or_proof():
    key, points = oprf.new_key(), [oprf.blind(b"", str(number)) for number in range(3)]
    public, (results, proof) = oprf.public_key(key), oprf.evaluate(key, points)
    oprf.verify(public, points, results, proof)
    first, second, third = results
    # Errors that cancel in a plain sum.
    moved = (
        sodium.crypto_core_ed25519_add(first, public),
        sodium.crypto_core_ed25519_sub(second, public),
        third,
    )
    spoilt = [proof[:at] + bytes([proof[at] ^ 1]) + proof[at + 1 :] for at in range(0, 64, 9)]
    for false in (
        oprf.evaluate(oprf.new_key(), points),
        *((wrong, proof) for wrong in (moved, results[::-1], results[:2], (SMALL, second, third))),
        *((results, wrong) for wrong in (*spoilt, bytes(64), hashlib.sha512().digest())),
    ):
        with pytest.raises(Refused):
            oprf.verify(public, points, *false)
    with pytest.raises(Refused, match="outside the group"):
        oprf.evaluate(key, [SMALL])


def guess(world, *subjects, signer="south", day=None):
    """The coordinator and south go round the exchange, straight to a keeper. Its answer, or its reason."""
    federation, day = world.federation, day_of(world.now) if day is None else day
    coordinator, identity = federation.coordinator, federation.sites[signer].identity
    blinded = Blinded(day=day, points=tuple(oprf.blind(b"", subject) for subject in subjects))
    signed = Signed.make(identity, federation.charter.id, "coordinator", 0, blinded)
    request = Evaluate(
        note=coordinator.ledger.note, day=day, asked=(signed.model_copy(update={"sender": "south"}),)
    )
    answers = coordinator.keeper_client.poll(request, 30, [CORE])
    if CORE in answers.refusals:
        return answers.refusals[CORE].reason
    answer = answers.of(Evaluated)[CORE]
    return answer.refused.get("south") or answer.given["south"].read(Evaluation).results


@pytest.fixture
def small_quota(monkeypatch):
    for module in (evaluator, tokens):
        monkeypatch.setattr(module, "QUOTA", 3)


def test_a_member_cannot_work_out_a_token_and_no_keeper_sees_an_address(world):
    world.see("north")
    world.exchange()
    opening = world.openings("north")[SCANNER]
    assert opening.token != token_of(world.key("south").secret, SCANNER)
    others = [name for name in world.taps if name != "north"]
    seen = [message for name in others for message in (*world.taps[name].heard, *world.taps[name].said)]
    seen += [
        *world.taps["north"].said,
        *files_in(world.centre, *(world.folder / "run/parties" / n for n in others)),
    ]
    assert leaked([SCANNER], seen) == []
    assert not any(form in b"".join(seen) for form in spellings(opening.key))


@pytest.mark.slow
@pytest.mark.parametrize("name", [CORE, EDGE, CABLE])
def test_every_keepers_key_is_in_the_token(world, name):
    world.see("north east")
    (before,) = world.exchange()
    (world.federation.keepers[name].folder / QUOTA_FILE).unlink()
    (after,) = world.exchange()
    assert (after.token != before.token, after.sites, len(world.listed())) == (True, before.sites, 1)


def test_a_keeper_holds_a_site_to_its_quota_whatever_the_coordinator_asks(world, small_quota):
    first = guess(world, "a", "b")
    assert "rate-limited" in guess(world, "c", "d")
    assert guess(world, "a", "b", "c")[:2] == first
    assert "rate-limited" in guess(world, "d")
    today = day_of(world.now)
    assert "not this one" in guess(world, "d", day=today + 1)
    assert "key is gone" in guess(world, "d", day=today - 1)
    world.now += 24 * HOUR
    assert guess(world, "a", "b", "d")[:2] != first
    assert "key is gone" in guess(world, "d", day=today)


def test_a_lost_quota_takes_its_key_with_it(world, small_quota):
    first, path = guess(world, "a", "b", "c"), world.federation.keepers[CORE].folder / QUOTA_FILE
    assert path.stat().st_mode & 0o077 == 0
    path.unlink()
    assert not set(guess(world, "a", "b", "c")) & set(first)


def test_nobody_spends_another_sites_quota(world):
    assert "the signature is not south's" in guess(world, "a", signer="north")


def test_a_site_past_its_quota_still_reports_what_it_had(world, small_quota):
    world.see("north east")
    world.exchange()
    world.see("north", *(attack(f"203.0.113.{number}", count=900) for number in range(4)))
    assert len(world.exchange()) == 1
    assert world.notices == {"north": "rate-limited: past 2,000 addresses and services a day; left out: 2"}


def test_a_site_refuses_tokens_that_the_coordinator_and_one_keeper_could_work_out(world):
    world.exchange()
    federation, key = world.federation, oprf.new_key()
    public, points = oprf.public_key(key), (oprf.blind(b"", SCANNER),)
    results, proof = oprf.evaluate(key, points)
    evaluation = Evaluation(key=public, points=points, results=results, proof=proof)
    forged = Signed.make(federation.keepers[CORE].identity, federation.charter.id, "west", 0, evaluation)
    for reason, names, evaluations in (
        (f"keys of {messages.FEWEST_KEEPERS} keepers", [CORE], [forged]),
        ("is not a keeper's", [CORE, "coordinator"], [forged]),
        (f"the signature is not {EDGE}'s", [CORE, EDGE], [forged.model_copy(update={"sender": EDGE})]),
    ):
        keepers = dict.fromkeys(names, public)
        assert reason in refusal(
            world, AskSightings, key=world.key().id, keepers=keepers, evaluations=evaluations
        )


def other_results_for_east(keeper, honest):
    if "east" not in honest.given:
        return honest
    said = honest.given["east"].read(Evaluation)
    said = said.model_copy(update={"results": oprf.evaluate(oprf.new_key(), said.points)[0]})
    false = Signed.make(keeper.identity, keeper.charter.id, "east", 0, said)
    return honest.model_copy(update={"given": honest.given | {"east": false}})


def another_key(_, honest):
    return honest.model_copy(update={"key": oprf.public_key(oprf.new_key())})


def nothing_given(_, honest):
    return honest.model_copy(update={"given": {}})


@pytest.mark.slow
@pytest.mark.parametrize("lie", [other_results_for_east, another_key, nothing_given, None])
def test_an_address_is_listed_while_one_keeper_of_four_lies_or_is_gone(tmp_path, lie):
    with world_in(tmp_path, keepers=4) as world:
        world.lies[EDGE, Evaluated] = lie
        if lie is None:
            del world.federation.transport.parties[EDGE]
        world.see("north east")
        (campaign,) = world.exchange()
        assert [[one.address for one in world.listed(site)] for site in SITES] == [[SCANNER]] * 4
        assert list(world.notices) == [EDGE] * bool(lie)
        assert [one.token for one in world.exchange()] == [campaign.token]


def test_a_site_that_asks_nonsense_costs_only_itself(world):
    world.lies["south", Blinded] = lambda *_: Blinded(day=day_of(NOON), points=(SMALL,))
    world.see("north east south")
    assert [list(one.sites) for one in world.exchange()] == [["east", "north"]]
    assert world.notices == {"south": "the keepers refused it: a point is outside the group"}


def test_with_too_few_keepers_the_exchange_stops_and_loses_nothing(world):
    world.see("north east")
    world.exchange()
    parties = world.federation.transport.parties
    del parties[CORE], parties[EDGE]
    with pytest.raises(Refused, match="tokens need 2 keepers"):
        world.exchange()
    parties |= world.taps
    world.exchange(["west"])
    assert len(world.listed()) == 1
