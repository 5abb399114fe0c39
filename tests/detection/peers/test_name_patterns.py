import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.detection.peers.name_patterns import NamePattern, NameTable, patterns_for
from tests.outputs.made_up import HOSTILE_NAMES

NAMES = st.lists(st.sampled_from(["a", "b", "ab", "A"]), min_size=1, max_size=3).map(
    lambda labels: ".".join([*labels, "example"])
)


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (" *.Vendor.Example. ", "*.vendor.example"),
        (".vendor.example", "*.vendor.example"),
        ("_sip._tcp.vendor.example", "_sip._tcp.vendor.example"),
        ("*.BÜCHER\u3002example", "*.xn--bcher-kva.example"),
        ("straße.example", "xn--strae-oqa.example"),
        ("*.com", "*.com"),
        ("4.3.2.10.in-addr.arpa", "4.3.2.10.in-addr.arpa"),
    ],
)
def test_every_spelling_gives_one_pattern(text, plain):
    assert str(NamePattern.parse(text)) == plain


@pytest.mark.parametrize(
    "text",
    [
        *(
            "10.0.0.300",
            "10.0.0",
            "10.0.0.lo",
            "10.0.0.*",
            "*.0.0.1",
            "2001:db8::g",
            "printer",
            "",
            "*",
            "*.",
        ),
        *("a..example", "a.*.example", "*vendor.example", "https://vendor.example", "vendor.example:443"),
        *("a b.example", "a\u2003b.example", f"{'a' * 64}.example", f"{'a.' * 130}example"),
        *HOSTILE_NAMES.values(),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_other_text_is_no_pattern(text):
    assert NamePattern.parse(text) is None


@pytest.mark.parametrize(
    ("text", "wide"),
    [
        *((f"*.{name}", True) for name in ("com", "lan", "co.uk", "duckdns.org", "amazonaws.com", "any.ck")),
        *(
            (text, False)
            for text in ("duckdns.org", "*.mine.duckdns.org", "*.vendor.example", "*.vendor.co.uk")
        ),
    ],
)
def test_a_pattern_over_unrelated_owners_is_wide(text, wide):
    assert NamePattern.parse(text).is_wide is wide


@pytest.mark.slow
@given(st.lists(st.builds(NamePattern, NAMES.map(str.lower), st.booleans()), max_size=6), st.lists(NAMES))
def test_a_table_finds_the_most_specific_pattern_that_matches(patterns, names):
    table = NameTable.of(patterns)
    rows = table.find(pl.Series([*names, None], dtype=pl.String)).to_list()
    assert [row if row is None else table.patterns["name"][row] for row in rows] == [
        *(max((p.name for p in patterns if p.matches(name)), key=len, default=None) for name in names),
        None,
    ]


def test_a_table_matches_whole_labels_in_any_spelling_and_at_any_length():
    table = NameTable.of([NamePattern.parse("*.bücher.example")])
    names = ["A.Bücher.example.", "xn--bcher-kva.example", f"{'a.' * 9999}xn--bcher-kva.example"]
    others = ["axn--bcher-kva.example", "bücher.example.evil.example", "", "."]
    assert table.contain(pl.Series(names + others)).to_list() == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("name", "suggested"),
    [
        ("a.b.vendor.example", ["a.b.vendor.example", "*.vendor.example"]),
        ("vendor.example", ["*.vendor.example"]),
        ("mine.duckdns.org", ["*.mine.duckdns.org"]),
        ("duckdns.org", ["duckdns.org"]),
        ("*.vendor.example", []),
        ("<b>.example", []),
    ],
)
def test_no_suggested_pattern_is_wide(name, suggested):
    assert list(map(str, patterns_for(name))) == suggested
