"""Reads Argus records as `ra` prints them, and the Stratosphere Laboratory's binetflow files."""

import polars as pl

from fedids.flows.format import (
    TCP,
    Columns,
    Format,
    connection_state,
    ip_bytes,
    opened_by_syn,
    own,
    ports,
    tcp_state,
)
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, flag_mask, number, protocol, text, time

_STATES = {"RST": "reset", "FIN": "closed", "CLO": "closed", "CON": "open", "ACC": "open", "EST": "open"}
_SMALLEST_FRAME, _LARGEST_FRAME = 54, 1514
_NOT_IP = ["arp", "rarp", "llc", "lldp", "stp", "ipx/spx", "loop", "decrc", "pppoe"]


def _recognises(header: Header) -> bool:
    return header.has("srcaddr", "dstaddr", "proto") and (header.has("totpkts") or header.has("srcpkts"))


def _columns(header: Header, options: ReadOptions) -> Columns:
    sent, received = _sides(header, "pkts")
    sent_frames, received_frames = _sides(header, "bytes")
    packets = number("totpkts") if header.has("totpkts") else sent + received
    frames = number("totbytes") if header.has("totbytes") else sent_frames + received_frames
    if not header.has("srcpkts"):
        sent = _estimate_sent(packets, sent_frames, received_frames)
        received = packets - sent
    name, state = text("proto").str.to_lowercase(), text("state")
    flags = [flag_mask(state.str.extract(side)) for side in (r"^(\w*)_", r"_(\w*)$")]
    by_flags = tcp_state(*flags)
    # Argus draws a plain arrow for TCP only if it saw the handshake, and else one with a question mark.
    handshake = text("dir") == "->" if header.has("dir") else state.is_in(["REQ", "ACC"])
    syn = pl.when(state.str.contains("_", literal=True)).then(opened_by_syn(protocol("proto"), *flags))
    by_name = state.replace_strict(_STATES, default=by_flags, return_dtype=pl.String)
    # Without a count for each side, the state and the arrow still show whether anything came back.
    silent = state.str.contains(r"_$|^(INT|REQ)$") | ((protocol("proto") != TCP) & (text("dir") == "->"))
    answered = received if header.shows("srcpkts", "srcbytes") else (~silent).cast(pl.Int8)
    icmp = number("sport")
    return {
        "ignore": name == "man",
        "reject": pl.when(name.is_in(_NOT_IP) | text("srcaddr").str.contains(r"^(\w\w:){5}\w\w$")).then(
            pl.lit("not IP traffic")
        ),
        "start": time("starttime"),
        "duration": number("dur"),
        "src_ip": address("srcaddr"),
        "dst_ip": address("dstaddr"),
        **ports(protocol("proto"), number("sport"), number("dport"), icmp % 256, icmp // 256),
        "protocol": protocol("proto"),
        "src_packets": sent,
        "dst_packets": received,
        "src_bytes": ip_bytes(sent_frames, sent),
        "dst_bytes": ip_bytes(received_frames, received),
        "state": connection_state(protocol("proto"), answered, by_name),
        "syn": syn.otherwise((protocol("proto") == TCP) & handshake),
        **own(
            "argus",
            {
                "state": state,
                "direction": text("dir"),
                "packets": packets,
                "frame_bytes": frames,
                "src_frame_bytes": sent_frames,
                "src_payload": number("sappbytes"),
                "dst_payload": number("dappbytes"),
            },
        ),
    }


def _estimate_sent(packets: pl.Expr, sent_bytes: pl.Expr, received_bytes: pl.Expr) -> pl.Expr:
    """Estimate the source's packets, for CTU-13, which has bytes each way but only a total of packets.

    The estimate is half of the total, as far as the sizes allow.
    """
    fewest = [(size / _LARGEST_FRAME).ceil() for size in (sent_bytes, received_bytes)]
    most = [size // _SMALLEST_FRAME for size in (sent_bytes, received_bytes)]
    # A sensor may see several segments as one large frame, so the smallest size is the firmer bound.
    half = pl.min_horizontal(pl.max_horizontal((packets / 2).ceil(), fewest[0]), packets - fewest[1])
    half = pl.min_horizontal(pl.max_horizontal(half, packets - most[1], 1), most[0].clip(1), packets - 1)
    return (
        pl.when(received_bytes == 0)
        .then(packets)
        .when(sent_bytes == 0)
        .then(0)
        .when(sent_bytes > 0)
        .then(half)
    )


def _sides(header: Header, unit: str) -> tuple[pl.Expr, pl.Expr]:
    sent = number(f"src{unit}")
    return sent, number(f"dst{unit}") if header.has(f"dst{unit}") else number(f"tot{unit}") - sent


FORMAT = Format("argus", _recognises, _columns, categories=("state", "direction"), clock_from_zero=True)
