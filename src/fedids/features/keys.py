"""Turns addresses and names into 64-bit keys. Keys are stored, so they must be the same in every version."""

from ipaddress import IPv6Address
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.addresses import IPV4, pseudonym_of
from fedids.core.arrays import GOLDEN
from fedids.core.compiled import compiled, inlined, subroutine

Keys = NDArray[np.uint64]
_Bytes = NDArray[np.uint8]
_Lengths = NDArray[np.uint32]

NULL_KEY = 0

_MIXER = np.uint64(0xD6E8FEB86659FD93)
_DOT, _COLON, _PERCENT, _ZERO = b".:%0"
_HEX = np.array([int(chr(b), 16) if b in b"0123456789abcdefABCDEF" else -1 for b in range(256)], np.int8)
# Digits are looked up, because the compiler would turn a comparison into a branch.
_IS_DIGIT = (np.arange(256) < 10).astype(np.uint8)
# The loops read a little past the end of a text.
_PADDING = 24


def address_keys(addresses: pl.Series) -> tuple[Keys, Keys]:
    """Return each address's key, and the high half of its 128-bit number.

    The key is `top * 0x9E3779B97F4A7C15 + bottom`, which for IPv4 is the mapped address itself.
    Text that is no address is a pseudonym, and null is the pseudonym of the empty text.
    """
    texts = _filled(addresses)
    keys, tops = np.empty((2, len(texts)), np.uint64)
    unparsed = np.empty(len(texts), np.int64)
    if count := _parse_addresses(*joined_bytes(texts), keys, tops, unparsed):
        rows = unparsed[:count]
        distinct, places = distinct_values(texts.gather(rows))
        top, bottom = np.frombuffer(b"".join(map(pseudonym_of, distinct.to_list())), ">u8").reshape(-1, 2).T
        keys[rows], tops[rows] = (top * GOLDEN + bottom)[places], top[places]
    return keys, tops


def address_of_key(key: int, top: int) -> str:
    """Return the address that has this key and this high half, whether or not they are signed."""
    address = IPv6Address(top % 2**64 << 64 | (key - top * int(GOLDEN)) % 2**64)
    return str(address.ipv4_mapped or address)


def text_keys(texts: pl.Series) -> Keys:
    """Return a well-mixed key for each text, and `NULL_KEY` for null. Upper and lower case differ."""
    content, lengths = joined_bytes(_filled(texts))
    words = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    keys = np.empty(len(texts), np.uint64)
    _hash_texts(words, lengths, keys)
    if texts.has_nulls():
        keys[texts.is_null().to_numpy()] = NULL_KEY
    return keys


def row_keys(table: pl.DataFrame) -> Keys:
    """Return a well-mixed key for each row of a table of texts, integers and times."""
    keys = np.ones(table.height, np.uint64)
    for column in table:
        if column.dtype.is_integer() or column.dtype.is_temporal():
            _mix_in(keys, column.to_physical().fill_null(0).to_numpy().astype(np.uint64))
        else:
            _mix_in(keys, text_keys(column))
    return keys


def distinct_values(column: pl.Series) -> tuple[pl.Series, NDArray[np.int32]]:
    """Return a column's distinct values, null included, as they first appear, and each row's place."""
    # Polars' hash only tells the values apart here, so the result is the same in every version.
    hashes = read_only(column.hash())
    places, firsts = np.empty((2, len(column)), np.int32)
    slots = 4096
    while (count := _number_hashes(hashes, np.full(slots, -1, np.int32), places, firsts)) < 0:
        slots *= 8
    return column.gather(firsts[:count]), places


def read_only(column: pl.Series) -> NDArray[Any]:
    """Return a column as a read-only array. Polars gives either kind, and a loop is compiled for each."""
    array = column.to_numpy()
    array.flags.writeable = False
    return array


@inlined
def mix(first: np.uint64, second: np.uint64) -> np.uint64:
    """Return a well-mixed key for two numbers. Only compiled functions can call this."""
    mixed = (np.uint64(first) * _MIXER + np.uint64(second)) * GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _MIXER
    return mixed ^ (mixed >> np.uint64(32))


def _filled(texts: pl.Series) -> pl.Series:
    if texts.dtype != pl.String:
        texts = texts.cast(pl.String)
    return texts.fill_null("") if texts.has_nulls() else texts


def joined_bytes(texts: pl.Series) -> tuple[_Bytes, _Lengths]:
    """Return the texts' bytes with a space after each text, and their lengths."""
    padded = pl.concat([texts, pl.Series([" " * _PADDING])], rechunk=False)
    content = padded.str.join(" ").cast(pl.Binary).cast(pl.List(pl.UInt8)).item()
    return read_only(content), read_only(texts.str.len_bytes())


@compiled
def _hash_texts(words: Keys, lengths: _Lengths, keys: Keys) -> None:
    """`words` has the eight bytes that begin at each byte of the joined texts."""
    at = 0
    for row in range(len(lengths)):
        end = at + lengths[row]
        key = np.uint64(lengths[row] + 1)
        while end - at >= 8:
            key = mix(key, words[np.uint64(at)])
            at += 8
        keys[row] = mix(key, words[np.uint64(at)] & np.uint64((1 << 8 * (end - at)) - 1))
        at = end + 1


@compiled
def _mix_in(keys: Keys, values: Keys) -> None:
    for row in range(len(keys)):
        keys[row] = mix(keys[row], values[row])


@compiled
def _number_hashes(
    hashes: Keys, slots: NDArray[np.int32], places: NDArray[np.int32], firsts: NDArray[np.int32]
) -> int:
    """Fill `places` and each place's first row. Return the count of places, or -1 if `slots` is too small."""
    count, mask = 0, np.uint64(len(slots) - 1)
    for row in range(len(hashes)):
        slot = (hashes[row] * GOLDEN >> np.uint64(32)) & mask
        while slots[slot] >= 0 and hashes[np.uint64(firsts[np.uint64(slots[slot])])] != hashes[row]:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            if 2 * count >= len(slots):
                return -1
            slots[slot], firsts[count] = count, row
            count += 1
        places[row] = slots[slot]
    return count


@compiled
def _parse_addresses(
    content: _Bytes, lengths: _Lengths, keys: Keys, tops: Keys, unparsed: NDArray[np.int64]
) -> int:
    """Fill `keys` and `tops`. The rows that are no address go in `unparsed`, and their count is returned."""
    at = count = 0
    for row in range(len(lengths)):
        end = at + lengths[row]
        number, stop = _ipv4(content, at)
        if stop == end:
            keys[row], tops[row] = IPV4 + number, 0
        else:
            valid, top, bottom = _ipv6(content, at, end)
            keys[row], tops[row] = top * GOLDEN + bottom, top
            if not valid:
                unparsed[count] = row
                count += 1
        at = end + 1
    return count


@inlined
def _byte(content: _Bytes, at: int) -> int:
    """An unsigned index spares the test for a negative one."""
    return np.int64(content[np.uint64(at)])  # type: ignore[return-value]


@inlined
def _ipv4(content: _Bytes, at: int) -> tuple[int, int]:
    """Return the dotted address that begins at `at` and where it stops, which is -1 if there is none.

    It has no branches, because the processor cannot predict how many digits an octet has.
    """
    number, valid = 0, True
    for place in range(4):
        first = (_byte(content, at) - _ZERO) & 255
        second = (_byte(content, at + 1) - _ZERO) & 255
        third = (_byte(content, at + 2) - _ZERO) & 255
        two = _IS_DIGIT[second] & (first != 0)
        three = two & _IS_DIGIT[third]
        octet = first + two * (9 * first + second)
        octet += three * (9 * octet + third)
        at += 2 + two + three
        valid &= (first < 10) & (octet < 256) & ((place == 3) | (_byte(content, at - 1) == _DOT))
        number = number << 8 | octet
    return number, at - 1 if valid else -1


@subroutine
def _ipv6(content: _Bytes, at: int, end: int) -> tuple[bool, np.uint64, np.uint64]:
    """Return whether the text is an IPv6 address, with or without a zone, and the halves of its number."""
    zero = np.uint64(0)
    # The groups before a double colon are placed from the left, and those after it are shifted in.
    left_top = left_bottom = top = bottom = zero
    groups, shortened = 0, _byte(content, at) == _COLON and _byte(content, at + 1) == _COLON
    at += 2 * shortened
    may_end = shortened
    while not (may_end and _ends(content, at, end)):
        first, value = at, 0
        while at < first + 4 and _HEX[_byte(content, at)] >= 0:
            value = value << 4 | _HEX[_byte(content, at)]
            at += 1
        width = 1
        if _byte(content, at) == _DOT:
            width = 2
            value, at = _ipv4(content, first)
        groups += width
        if at <= first or at > end or groups + shortened > 8:
            return False, zero, zero
        if shortened:
            bits = np.uint64(16 * width)
            top = top << bits | bottom >> (np.uint64(64) - bits)
            bottom = bottom << bits | np.uint64(value)
        elif groups <= 4:
            left_top |= np.uint64(value) << np.uint64(64 - 16 * groups)
        else:
            left_bottom |= np.uint64(value) << np.uint64(128 - 16 * groups)
        if _ends(content, at, end):
            break
        may_end = _byte(content, at + 1) == _COLON
        if width == 2 or _byte(content, at) != _COLON or (may_end and shortened):
            return False, zero, zero
        shortened |= may_end
        at += 1 + may_end
    return groups < 8 if shortened else groups == 8, left_top | top, left_bottom | bottom


@inlined
def _ends(content: _Bytes, at: int, end: int) -> bool:
    return at == end or _byte(content, at) == _PERCENT
