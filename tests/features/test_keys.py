import hashlib
import random
from ipaddress import IPv4Address, IPv6Address

import numpy as np
import polars as pl
import pytest

from fedids.features.keys import NULL_KEY, address_keys, distinct_values, row_keys, text_keys


def number_of(text):
    text = text or ""
    try:
        return (
            int(IPv6Address(text.partition("%")[0])) if ":" in text else 0xFFFF << 32 | int(IPv4Address(text))
        )
    except ValueError:
        return 1 << 120 | int.from_bytes(hashlib.sha256(text.encode()).digest()[:15])


def assert_as_the_standard_library(texts, series=None):
    keys, tops = address_keys(pl.Series(texts, dtype=pl.String) if series is None else series)
    assert keys.dtype == tops.dtype == np.uint64
    for text, key, top in zip(texts, keys.tolist(), tops.tolist(), strict=True):
        high, low = divmod(number_of(text), 1 << 64)
        assert (key, top) == ((high * 0x9E3779B97F4A7C15 + low) % (1 << 64), high), text


def spellings(draw):
    four = IPv4Address(bytes(draw.choice([0, 9, 10, 99, 100, 255, draw.randrange(256)]) for _ in range(4)))
    groups = [f"{draw.choice([0, 0, draw.getrandbits(draw.randint(1, 16))]):x}" for _ in range(8)]
    six = IPv6Address(":".join(groups))
    first, last = sorted(draw.choices(range(9), k=2))
    return [
        *(
            str(four),
            f"::ffff:{four}",
            f"{':'.join(groups[:6])}:{four}",
            f"{':'.join(groups[:first])}::{four}",
        ),
        *(str(six), six.exploded.upper(), f"{six}%eth0", ":".join(groups)),
        f"{':'.join(groups[:first])}::{':'.join(groups[last:])}",
    ]


def damaged(text, draw):
    for _ in range(draw.randint(1, 2)):
        at = draw.randint(0, len(text))
        text = text[:at] + draw.choice(["", "", *"0129:::..%fg /\0é٤", "::"]) + text[at + draw.randrange(4) :]
    return text


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_addresses_and_near_misses_have_the_standard_librarys_numbers(seed):
    draw = random.Random(seed)
    texts = [text for _ in range(1000) for text in spellings(draw)]
    texts += [damaged(text, draw) for text in texts * 3]
    texts += ["".join(draw.choices("01:.%", k=draw.randrange(10))) for _ in range(5000)]
    draw.shuffle(texts)
    assert_as_the_standard_library(texts)


@pytest.mark.parametrize("texts", [[], [None], [""], ["1.2.3", "4"], [":", ":"], ["::", None, "host-7", ""]])
def test_short_columns_and_missing_addresses(texts):
    assert_as_the_standard_library(texts)


def test_slices_chunks_and_other_types_of_column():
    texts = ["10.0.0.1", "2001:db8::1", None, "a pseudonym of some length", "10.0.0.1"]
    series = pl.Series(texts)
    assert_as_the_standard_library(texts[1:] + texts, pl.concat([series[1:], series], rechunk=False))
    assert_as_the_standard_library(texts, series.cast(pl.Categorical))
    assert_as_the_standard_library([None, None], pl.Series([None, None]))


def mixed(first, second):
    key = first * 0xD6E8FEB86659FD93 + second
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        key = key * factor % (1 << 64)
        key ^= key >> 32
    return key


def key_of(text):
    if text is None:
        return NULL_KEY
    content = text.encode()
    key = len(content) + 1
    for at in range(0, len(content) + 1, 8):
        key = mixed(key, int.from_bytes(content[at : at + 8], "little"))
    return key


def test_a_texts_key_is_fixed_by_its_own_bytes():
    draw = random.Random(0)
    texts = [None, "", "\0", *("".join(draw.choices("ab. \0é", k=draw.randrange(70))) for _ in range(3000))]
    assert text_keys(pl.Series(texts)).tolist() == [key_of(text) for text in texts]
    assert len(set(map(key_of, texts))) == len(set(texts))
    assert len(text_keys(pl.Series([], dtype=pl.String))) == 0


def test_similar_names_have_keys_that_differ_in_half_their_bits():
    keys = text_keys(pl.Series([f"host{number}.example.org" for number in range(20_000)]))
    changed = np.unpackbits((keys[1:] ^ keys[:-1]).view(np.uint8)).reshape(-1, 64).mean(axis=0)
    assert np.abs(changed - 0.5).max() < 0.02


@pytest.mark.parametrize("kinds", [0, 5, 30_000])
def test_distinct_values_are_numbered_as_they_first_appear(kinds):
    texts = random.Random(0).choices([None, "", *map(str, range(kinds))], k=3 * kinds)
    values, places = distinct_values(pl.Series(texts, dtype=pl.String))
    assert values.to_list() == list(dict.fromkeys(texts))
    assert values.gather(places).to_list() == texts


def test_a_rows_key_is_fixed_by_its_values_and_their_order():
    table = pl.DataFrame({"a": [1, 2, 1, 1], "b": [2, 1, 2, 2], "text": ["x", "x", "x", None]})
    keys = row_keys(table).tolist()
    assert keys[0] == keys[2] == mixed(mixed(mixed(1, 1), 2), key_of("x"))
    assert len(set(keys)) == 3
