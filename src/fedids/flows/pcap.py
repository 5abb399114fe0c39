"""Reads packet captures, which nfstream turns into flows."""

import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError, import_extra
from fedids.flows.format import ETHERNET_HEADER
from fedids.flows.formats.nfstream import COLUMNS, SIZES

_LITTLE = (b"\xd4\xc3\xb2\xa1", b"\x4d\x3c\xb2\xa1")
_BIG = (b"\xa1\xb2\xc3\xd4", b"\xa1\xb2\x3c\x4d")
_PCAPNG = b"\x0a\x0d\x0d\x0a"
MAGIC = (*_LITTLE, *_BIG, _PCAPNG)

_BATCH_FLOWS = 20_000
_IP_LAYER = 1


def pcap_batches(path: Path) -> Iterator[pl.DataFrame]:
    """Yield the flows as nfstream's own CSV would have them for Ethernet, whatever the capture's
    link layer.
    """
    nfstream = import_extra("nfstream", "pcap")
    _check_whole(path)
    try:
        # One meter keeps the order of flows the same from run to run.
        flows = iter(
            nfstream.NFStreamer(
                source=str(path),
                accounting_mode=_IP_LAYER,
                statistical_analysis=True,
                n_dissections=0,
                n_meters=1,
            )
        )
        while rows := [[getattr(flow, name) for name in COLUMNS] for flow in islice(flows, _BATCH_FLOWS)]:
            yield _with_frames(pl.DataFrame(rows, schema=COLUMNS, orient="row", infer_schema_length=None))
    except (ValueError, OSError) as error:
        raise FedidsError(f"the capture cannot be read: {error}") from None


def _with_frames(flows: pl.DataFrame) -> pl.DataFrame:
    for side in ("src2dst", "dst2src"):
        packets = pl.col(f"{side}_packets")
        flows = flows.with_columns(
            pl.col(f"{side}_bytes") + ETHERNET_HEADER * packets,
            *(pl.col(f"{side}_{size}") + ETHERNET_HEADER * (packets > 0) for size in SIZES),
        )
    return flows


def _check_whole(path: Path) -> None:
    """Raise if the packets' lengths do not add up to the file's size. nfstream would stop there silently."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(12)
        order = "<" if start.startswith(_LITTLE) or start[8:] == b"\x4d\x3c\x2b\x1a" else ">"
        position, length_at, extra = (0, 4, 0) if start.startswith(_PCAPNG) else (24, 8, 16)
        while position + 12 <= size:
            stream.seek(position + length_at)
            step = struct.unpack(f"{order}I", stream.read(4))[0] + extra
            if step < 12:
                break
            position += step
    if position != size:
        raise FedidsError("the capture is cut off or damaged. Copy it again, or repair it with editcap.")
