"""What the lists say of a name, with the `publicsuffixlist` package as the judge of registered domains."""

import random
from importlib.resources import files

import polars as pl
import pytest
from publicsuffixlist import PublicSuffixList

from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.peers.lists import warning_list

KNOWLEDGE = Knowledge()
RENTED = signs.TENANT | signs.HOSTED | signs.OPEN_SITE


def signs_of(names, knowledge=KNOWLEDGE):
    return knowledge.facts(pl.Series(names, dtype=pl.String))["signs"]


def test_registered_domains_are_those_of_the_public_suffix_list():
    lines = files("publicsuffixlist").joinpath("public_suffix_list.dat").read_text("utf-8").splitlines()
    rules = [line.lstrip("!").replace("*", "any") for line in lines if line and line[:2] != "//"]
    names = [f"{labels}.{rule}" for rule in rules for labels in ("q7z", "a.b.q7z")]
    names += [name.encode("idna").decode() for name in names if name.endswith(".公司.cn")]
    oracle = PublicSuffixList()
    # Other lists name further platforms, under which a registered domain is longer.
    platforms = tuple(
        f".{one.strip('.')}" for name in ("dynamic-dns", "lots-project") for one in warning_list(name)
    )
    differing = [
        name
        for name, domain in zip(names, KNOWLEDGE.domains(names), strict=True)
        if domain != (oracle.privatesuffix(name) or name) and not name.endswith(platforms)
    ]
    assert (len(names) > 15_000, differing) == (True, [])


def test_names_of_one_domain_share_its_key():
    names = ["a.rare.example", "b.c.rare.example", "rare.example", "a.other.example"]
    facts = KNOWLEDGE.facts(pl.Series(names))
    assert len(set(facts["name"])) == 4
    assert list(facts["domain"] == facts["name"][2]) == [True, True, True, False]


def test_popular_domains_are_well_known_and_their_lookalikes_are_not():
    popular = random.Random(0).sample(warning_list("tranco10k"), 500)
    known = signs_of(popular) & signs.WELL_KNOWN > 0
    assert known.all()
    for lookalike in ("{}.rare.example", "q7z-{}", "{}q7z"):
        forged = [lookalike.format(domain) for domain in popular if domain.count(".") == 1]
        assert not (signs_of(forged) & signs.WELL_KNOWN).any()


def test_a_platforms_tenant_is_never_well_known():
    platforms = [
        one for name in ("dynamic-dns", "lots-project") for one in warning_list(name) if one[0] == "."
    ]
    found = signs_of([f"q7z{platform}" for platform in platforms])
    assert not (found & signs.WELL_KNOWN).any()
    assert (found & signs.TENANT > 0).mean() > 0.99


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("q7z.duckdns.org", signs.UNKNOWN | signs.TENANT | signs.OPEN_SITE),
        ("q7z.cloudfront.net", signs.UNKNOWN | RENTED),
        ("q7z.execute-api.eu-west-1.amazonaws.com", signs.UNKNOWN | RENTED),
        ("q7z.sharepoint.com", RENTED),
        ("q7z.googleapis.com", signs.TENANT | signs.HOSTED),
        ("192.0.2.1", signs.UNKNOWN),
        ("printer.local", signs.NOT_PUBLIC),
        ("wpad", signs.NOT_PUBLIC),
        ("local.rare.example", signs.UNKNOWN),
    ],
)
def test_kinds_of_name(name, expected):
    assert signs_of([name])[0] == signs.NAMED | expected


def test_the_rest_of_the_first_million_is_not_unknown():
    ranked = random.Random(0).sample(warning_list("tranco"), 2000)
    found = signs_of([f"www.{domain}" for domain in ranked])
    assert not (found[found & signs.TENANT == 0] & signs.UNKNOWN).any()
    assert (found & signs.WELL_KNOWN > 0).mean() < 0.05


def test_a_sites_own_lists():
    own = Knowledge(["*.Vendor.example", "192.0.2.0/24"], ["host.example"])
    names = ["eu.agent.vendor.example", "a.one.host.example", "notvendor.example"]
    assert [one & (signs.WELL_KNOWN | signs.TENANT) for one in signs_of(names, own)] == [
        signs.WELL_KNOWN,
        signs.TENANT,
        0,
    ]
    assert own.domains(names[1:2]) == ["one.host.example"]
    assert (bool(own.vendor_of("192.0.2.9")), own.vendor_of("192.0.3.9")) == (True, None)


@pytest.mark.parametrize("seed", range(3))
def test_any_text_has_a_domain_that_is_its_end(seed):
    dice = random.Random(seed)
    pieces = [".", ".", "com", "co.uk", "é", "\0", " ", "*", "\n", "x" * 70, "😀", "ck"]
    names = ["".join(dice.choices(pieces, k=dice.randrange(9))) for _ in range(3000)]
    assert all(name.endswith(domain) for name, domain in zip(names, KNOWLEDGE.domains(names), strict=True))
