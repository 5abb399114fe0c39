"""What each side refuses, when one site or the coordinator does not keep to the protocol."""

import secrets
from dataclasses import replace
from ipaddress import ip_address

import pytest

from fedids.core.records import digest
from fedids.intelligence.exchange import messages
from fedids.intelligence.exchange.listings import Indicator, IndicatorFeed, Witness, hour_of
from fedids.intelligence.exchange.messages import (
    MOST_TOKENS,
    AskBlinded,
    AskSeals,
    DrawKey,
    Grant,
    KeyDeal,
    Publish,
    Seals,
    Sighting,
    Sightings,
)
from fedids.intelligence.exchange.tokens import TokenOpening
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed
from tests.federation.rig import approved
from tests.federation.toy import Toy, training
from tests.intelligence.support import HOUR, NOON, SCANNER, SITES, attack, refusal, world_in

NOW = hour_of(NOON)


def witness(world, site, opening, signer=None, hour=NOW):
    key = world.key()
    said = messages.signed_statement(
        world.federation.charter.id, key.id, site, opening.token, "scan", hour, False
    )
    signature = (signer or world.federation.sites[site].identity).sign(said)
    shown = {"proof": opening.proof(site), "sealed": opening.sealed(key)}
    return Witness(site=site, family="scan", hour=hour, signature=signature, **shown)


def feed_of(world, token, *witnesses):
    indicator = Indicator.model_construct(token=token, witnesses=witnesses)
    return IndicatorFeed.model_construct(key=world.key().id, indicators=(indicator,))


def publishing(world, opening, *witnesses):
    return refusal(world, Publish, feed=feed_of(world, opening.token, *witnesses))


def test_the_coordinator_cannot_list_an_address_alone_or_with_one_site(world):
    world.exchange()
    token, coordinator = TokenOpening(SCANNER, bytes(32)), world.federation.coordinator.identity
    north, east = (witness(world, site, token) for site in ("north", "east"))
    forgeries = {
        "at least 2 items": [north],
        "counts one site twice": [north, witness(world, "north", token, hour=NOW - 1)],
        "the signature is not east's": [north, witness(world, "east", token, coordinator)],
        "the signature is not south's": [
            north,
            witness(world, "south", TokenOpening("203.0.113.1", bytes(32))),
        ],
        "the signature is not north's": [north.model_copy(update={"hour": NOW + 1}), east],
        "coordinator, which is not a member": [north, witness(world, "coordinator", token, coordinator)],
        "lies in the future": [north, witness(world, "east", token, hour=NOW + 1000)],
    }
    for reason, witnesses in forgeries.items():
        assert reason in publishing(world, token, *witnesses)
        assert world.listed() == []
    assert publishing(world, token, north, east) is None
    assert len(world.listed()) == 1


def test_a_site_that_copies_a_token_neither_learns_the_address_nor_lists_it(world):
    """The coordinator shows south what north alone has reported, and south signs for it too."""
    world.see("north")
    world.exchange()
    opening, coordinator = world.openings("north")[SCANNER], world.federation.coordinator
    north, south, east = (witness(world, site, opening) for site in ("north", "south", "east"))
    copied = south.model_copy(update={"proof": north.proof})

    def sealed(*witnesses):
        feed = feed_of(world, opening.token, *witnesses)
        request = AskSeals(credential=coordinator.credential("north"), feed=feed)
        return list(coordinator.ask({"north": request}).of(Seals)["north"].sealed)

    assert (sealed(north, copied), sealed(south, east), sealed(north, south)) == ([], [], [opening.token])
    assert publishing(world, opening, north, copied) is None
    assert world.listed() == []


def test_a_witness_cannot_seal_another_address_in_place_of_the_listed_one(world):
    def lie(site, honest):
        other = replace(world.openings("east")[SCANNER], subject="192.0.2.53").sealed(world.key("east"))
        return Seals(sealed=dict.fromkeys(honest.sealed, other))

    world.lies["east", Seals] = lie
    world.see("north east")
    world.exchange()
    assert [one.address for one in world.listed()] == [SCANNER]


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
        assert reason in refusal(world, AskBlinded, keepers={}, key=deal.key, grant=grant)
    assert "not the ledger's" in refusal(
        world, DrawKey, members=(*parties, federation.charter.coordinator), made=NOON
    )


def test_the_coordinator_cannot_keep_a_key_in_use_past_its_day_or_a_revocation(world):
    world.exchange()
    federation, key = world.federation, world.key().id
    world.now += 26 * HOUR
    assert "has expired" in refusal(world, AskBlinded, keepers={}, key=key)
    world.now = NOON
    before, party = federation.coordinator.credential("west"), federation.sites["east"].identity.public
    federation.coordinator.amend(approved(federation, "revoke", party))
    assert "members have changed" in refusal(world, AskBlinded, keepers={}, key=key)
    assert "older than the ledger" in refusal(world, AskBlinded, before, keepers={}, key=key)


@pytest.mark.slow
def test_a_site_that_the_screening_has_barred_is_no_witness(tmp_path):
    learners = {name: Toy(name, scale=-30 if name == "east" else 1) for name in (*SITES, "central")}
    with world_in(tmp_path, learners) as world:
        world.see("north east")
        world.exchange()
        opening = world.openings("north")[SCANNER]
        world.federation.run(training(rounds=5))
        assert world.federation.coordinator.chain.run.barred == {"east"}
        world.exchange()
        assert world.listed() == []
        assert "not in good standing" in world.notices["east"]
        assert "east, which is not in good standing" in publishing(
            world, opening, *(witness(world, site, opening) for site in ("north", "east"))
        )


def test_a_report_that_is_too_long_is_not_taken(world):
    one = Sighting(token="0" * 32, family="scan", flows={NOW: 9}, signature=bytes(64))
    world.lies["south", Sightings] = lambda _, honest: honest.model_copy(
        update={"sightings": (one,) * (MOST_TOKENS + 1)}
    )
    world.see("north east")
    assert len(world.exchange()) == 1
    assert world.notices == {"south": "its report was not taken: rate-limited: it has over 500 sightings"}


@pytest.mark.slow
def test_an_honest_site_under_a_flood_reports_its_busiest_within_the_limit(world):
    world.see("north east")
    world.see("north", *(attack(str(ip_address("198.18.0.0") + n), count=5) for n in range(MOST_TOKENS + 50)))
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


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"key": "0" * 64}, {"made": 2**40}, {"sealed": {}}], ids=str)
def test_a_bad_dealer_is_passed_over_by_the_next_exchange(world, change):
    world.lies["east", KeyDeal] = lambda _, honest: honest.model_copy(update=change)
    world.see("north south")
    world.exchange()
    world.exchange()
    assert len(world.listed()) == 1
