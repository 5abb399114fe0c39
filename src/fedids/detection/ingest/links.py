"""Reading what logs say of a source's link, for `state.devices`: DHCP leases, and the MAC address
of frames.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedids.core.addresses import IPV4
from fedids.core.arrays import GOLDEN
from fedids.detection.ingest import events
from fedids.detection.ingest.pieces import Piece
from fedids.detection.state.devices import IPV6, LINK, LOCAL, NAME_BYTES, PROVEN, TEMPORARY
from fedids.features.keys import address_keys, distinct_values

_LINK_LOCAL, _LINK_MULTICAST = 0xFE80, 0xFF02
_GROUP, _UNIVERSAL = 1 << 40, 1 << 41


def has_links(piece: Piece) -> bool:
    return piece.kind == events.LEASE or (
        {"src_mac", "src_ip", "dst_ip"} <= set(piece.table.columns) and piece.table["src_mac"].count() > 0
    )


def links_of(pieces: Sequence[Piece], batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of `LINK` for each event of the batch, and the bytes of the host names that they
    refer to.
    """
    links, names = np.zeros(len(batch), LINK), [b""]
    for piece in filter(has_links, pieces):
        own = np.zeros(piece.table.height, LINK)
        own["mac"], own["tenant"] = _numbers_of(piece.table["src_mac"]), piece.tenancy.salt
        own["address"], own["top"] = keys, tops = address_keys(piece.table["src_ip"])
        bottoms = keys - tops * GOLDEN
        own["subnet"] = np.where(tops == 0, bottoms >> 8, tops)
        own["traits"] = _traits(tops, bottoms, own["mac"].astype(np.uint64))
        if piece.kind == events.LEASE:
            own["name"] = len(names) + np.arange(len(own))
            names += [(name or "").encode()[:NAME_BYTES] for name in piece.table["name"]]
            batch["flags"][piece.rows[own["mac"] == 0]] &= ~events.PLACED
        else:
            own["traits"][_stay_on_the_link(piece.table["dst_ip"])] |= PROVEN
        links[piece.rows] = own
    return links, np.array(names, f"S{NAME_BYTES}").view(np.uint8).reshape(-1, NAME_BYTES)


def _numbers_of(macs: pl.Series) -> np.ndarray:
    """Return each MAC address as a number. A missing one is zero, and so is a multicast one."""
    distinct, places = distinct_values(macs.cast(pl.String))
    numbers = distinct.str.replace_all(":", "").str.to_integer(base=16, strict=False).fill_null(0).to_numpy()
    return np.asarray(np.where((numbers & _GROUP > 0) | (numbers >> 48 != 0), 0, numbers)[places])


def _is_local(tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    return np.asarray((tops >> 48 == _LINK_LOCAL) | ((tops == 0) & (bottoms >> 16 == IPV4 >> 16 | 0xA9FE)))


def _traits(tops: np.ndarray, bottoms: np.ndarray, macs: np.ndarray) -> np.ndarray:
    is_ipv6 = tops != 0
    # An address in the form EUI-64 holds its MAC address, with FFFE in the middle and one bit turned over.
    holds_a_mac = is_ipv6 & (bottoms >> 24 & 0xFFFF == 0xFFFE)
    holds_its_mac = holds_a_mac & ((bottoms >> 40 << 24 | bottoms & 0xFFFFFF) ^ _UNIVERSAL == macs)
    is_random = is_ipv6 & ~holds_a_mac & (bottoms >> 32 != 0)
    return np.asarray(
        IPV6 * is_ipv6 | LOCAL * _is_local(tops, bottoms) | PROVEN * holds_its_mac | TEMPORARY * is_random
    )


def _stay_on_the_link(targets: pl.Series) -> np.ndarray:
    """Tell which destinations no router forwards to. A cloud's metadata service has a routed IPv4 one."""
    keys, tops = address_keys(targets)
    of_ipv4 = (keys >> 8 == IPV4 >> 8 | 0xE00000) | (keys == IPV4 | 0xFFFFFFFF)
    return np.asarray(np.where(tops == 0, of_ipv4, np.isin(tops >> 48, (_LINK_LOCAL, _LINK_MULTICAST))))
