"""What each side refuses, when one site or the coordinator does not keep to the protocol."""

import secrets
from ipaddress import ip_address

import pytest

from fedids.core.records import digest
from fedids.federation.messages import Done
from fedids.intelligence import messages
from fedids.intelligence.addresses import token_of
from fedids.intelligence.files import load
from fedids.intelligence.indicators import INDICATORS_FILE, Held
from fedids.intelligence.messages import (
    MOST_TOKENS,
    MOST_TOKENS_A_KEY,
    AskSightings,
    DrawKey,
    Grant,
    Indicator,
    IndicatorFeed,
    KeyDeal,
    Publish,
    Sighting,
    Sightings,
    Witness,
    hour_of,
)
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed
from tests.federation.rig import approved
from tests.federation.toy import Toy, training
from tests.intelligence.support import HOUR, NOON, SCANNER, SITES, incident, world_in

NOW = hour_of(NOON)


def held(world, site="west"):
    return load(world.state(site) / INDICATORS_FILE, Held)


def witness(world, site, token, signer=None, hour=NOW):
    said = messages.testimony(world.federation.charter.id, held(world).feed.key, site, token, "scan", hour)
    signer = signer or world.federation.sites[site].identity
    return Witness(site=site, family="scan", hour=hour, signature=signer.sign(said))


def refusal(world, kind, credential=None, **fields):
    """West's reason for refusing a request, or None if it answers with Done."""
    coordinator = world.federation.coordinator
    request = kind(credential=credential or coordinator.credential("west"), **fields)
    answers = coordinator.ask({"west": request})
    return None if answers.of(Done) else answers.refusals["west"].reason


def publishing(world, token, *witnesses, **options):
    indicator = Indicator.model_construct(token=token, witnesses=witnesses)
    feed = IndicatorFeed.model_construct(key=held(world).feed.key, indicators=(indicator,))
    return refusal(world, Publish, feed=feed, **options)


def test_the_coordinator_cannot_list_an_address_alone_or_with_one_site(world):
    world.exchange()
    token, coordinator = token_of(held(world).secret, SCANNER), world.federation.coordinator.identity
    north, east = (witness(world, site, token) for site in ("north", "east"))
    forgeries = {
        "at least 2 items": [north],
        "counts one site twice": [north, witness(world, "north", token, hour=NOW - 1)],
        "the signature is not east's": [north, witness(world, "east", token, coordinator)],
        "the signature is not south's": [north, witness(world, "south", "0" * 32)],
        "the signature is not north's": [north.model_copy(update={"hour": NOW + 1}), east],
        "coordinator, which is not a member": [north, witness(world, "coordinator", token, coordinator)],
        "lies in the future": [north, witness(world, "east", token, hour=NOW + 1000)],
    }
    for reason, witnesses in forgeries.items():
        assert reason in publishing(world, token, *witnesses)
        assert world.listed() == []
    assert publishing(world, token, north, east) is None
    assert len(world.listed()) == 1


def test_the_coordinator_cannot_choose_the_key_or_have_it_sealed_to_itself(world, tmp_path):
    federation, secret = world.federation, secrets.token_bytes(32)
    parties, members = (
        tuple(federation.coordinator.chain.members.sites.values()),
        federation.coordinator.chain.members,
    )
    context = f"fedids sighting key {federation.charter.id} west".encode()
    sealed = {"west": members.keys_of("west").seal(secret, context)}
    deal = KeyDeal(key=digest(secret), members=members.tree.root().hex(), made=NOON, sealed=sealed)
    impostor = Identity.create(tmp_path / "impostor", "north")
    swapped = tuple(impostor.public if party.name == "north" else party for party in parties)
    for reason, dealer, listed in (
        ("coordinator, which is not a member", federation.coordinator.identity, parties),
        ("the signature is not north's", impostor, parties),
        ("not the ledger's", impostor, swapped),
    ):
        grant = Grant(deal=Signed.make(dealer, federation.charter.id, "coordinator", 0, deal), members=listed)
        assert reason in refusal(world, AskSightings, key=deal.key, grant=grant)
    assert "not the ledger's" in refusal(
        world, DrawKey, members=(*parties, federation.charter.coordinator), made=NOON
    )


def test_the_coordinator_cannot_keep_a_key_in_use_past_its_day_or_a_revocation(world):
    world.exchange()
    federation, key = world.federation, held(world).feed.key
    world.now += 26 * HOUR
    assert "has expired" in refusal(world, AskSightings, key=key)
    world.now = NOON
    before, party = federation.coordinator.credential("west"), federation.sites["east"].identity.public
    federation.coordinator.amend(approved(federation, "revoke", party))
    assert "members have changed" in refusal(world, AskSightings, key=key)
    assert "older than the ledger" in refusal(world, AskSightings, before, key=key)


def test_a_site_that_the_screening_has_barred_is_no_witness(tmp_path):
    learners = {name: Toy(name, scale=-30 if name == "east" else 1) for name in (*SITES, "central")}
    with world_in(tmp_path, learners) as world:
        world.see("north east")
        world.exchange()
        (indicator,) = held(world).feed.indicators
        world.federation.run(training(rounds=5))
        assert world.federation.coordinator.chain.run.barred == {"east"}
        world.exchange()
        assert world.listed() == []
        assert "not in good standing" in world.notices["east"]
        assert "east, which is not in good standing" in publishing(
            world, indicator.token, *indicator.witnesses
        )


def flooding(world, tokens):
    def lie(site, honest):
        made_up = [
            Sighting(
                token=token, family="scan", flows={NOW: 9}, signature=witness(world, "south", token).signature
            )
            for token in tokens
        ]
        return honest.model_copy(update={"sightings": tuple(made_up)})

    world.lies["south", Sightings] = lie


def test_a_site_that_floods_sightings_is_rate_limited(world):
    world.see("north east")
    world.see("north", incident("203.0.113.1"))
    world.exchange()
    guesses = [
        token_of(held(world).secret, str(ip_address("198.18.0.0") + n)) for n in range(MOST_TOKENS_A_KEY)
    ]
    flooding(world, guesses[: MOST_TOKENS + 1])
    world.exchange()
    assert world.notices == {"south": "its report was not taken: rate-limited: it has over 500 sightings"}

    for start in range(0, MOST_TOKENS_A_KEY, MOST_TOKENS):
        flooding(world, guesses[start:][:MOST_TOKENS])
        world.exchange()
        assert world.notices == {}
    flooding(world, [guesses[0], token_of(held(world).secret, "203.0.113.1")])
    assert len(world.exchange()) == 1
    assert world.notices == {
        "south": "rate-limited: past 2,000 addresses under one key; sightings dropped: 1"
    }
    assert [one.address for one in world.listed("north")] == [SCANNER]


def test_an_honest_site_under_a_flood_reports_its_busiest_within_the_limit(world):
    world.see("north east")
    world.see(
        "north", *(incident(str(ip_address("198.18.0.0") + n), count=5) for n in range(MOST_TOKENS + 50))
    )
    assert len(world.exchange()) == 1
    assert world.notices == {}


def test_one_bad_signature_costs_only_its_own_site_its_say(world):
    def lie(site, honest):
        spoilt = honest.sightings[0].model_copy(update={"signature": bytes(64)})
        return honest.model_copy(update={"sightings": (spoilt,)})

    world.lies["south", Sightings] = lie
    world.see("north east south")
    world.exchange()
    assert [world.listed(site)[0].sites for site in SITES] == [("east", "north")] * 4
    assert list(world.notices) == ["south"]


@pytest.mark.parametrize("change", [{"key": "0" * 64}, {"made": 2**40}, {"sealed": {}}], ids=str)
def test_a_bad_dealer_is_passed_over_by_the_next_exchange(world, change):
    world.lies["east", KeyDeal] = lambda _, honest: honest.model_copy(update=change)
    world.see("north south")
    world.exchange()
    world.exchange()
    assert len(world.listed()) == 1
