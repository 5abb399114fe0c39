"""Reads CICFlowMeter's CSV, from any build of the Java tool behind CICIDS2017 or from the Python rewrite.

The two tools use the same column names with different meanings: payload against whole frames, and
microseconds against seconds. So each is a format of its own.
"""

import re

import polars as pl

from fedids.flows.format import Columns, Format, cell, ip_bytes, own
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, number, protocol, time

_SHORT = {
    "pkts": "packets",
    "pkt": "packets",
    "packet": "packets",
    "byts": "bytes",
    "tot": "total",
    "totlen": "total length",
    "len": "length",
    "var": "variance",
    "cnt": "count",
    "average": "avg",
    "segment": "seg",
    "b": "bulk",
    "blk": "bulk",
    "cwe": "cwr",
    "forward": "fwd",
    "backward": "bwd",
    "source": "src",
    "destination": "dst",
    "of": "",
}
_SPREAD = ("max", "min", "mean", "std")
_EACH_WAY = (
    "total_length_{}_packets",
    *(f"{{}}_packet_length_{statistic}" for statistic in _SPREAD),
    *(f"{{}}_iat_{statistic}" for statistic in ("total", *_SPREAD)),
    *(f"{{}}_{flag}_flags" for flag in ("psh", "urg", "rst")),
    "{}_header_length",
    "{}_packets_s",
    "{}_seg_size_avg",
    "{}_bytes_bulk_avg",
    "{}_packets_bulk_avg",
    "{}_bulk_rate_avg",
    "subflow_{}_packets",
    "subflow_{}_bytes",
    "init_{}_win_bytes",
)
_FEATURES = (
    "flow_duration",
    "flow_bytes_s",
    "flow_packets_s",
    *(
        f"{what}_{statistic}"
        for what in ("flow_iat", "packet_length", "active", "idle")
        for statistic in _SPREAD
    ),
    *(name.format(side) for name in _EACH_WAY for side in ("fwd", "bwd")),
    *(f"{flag}_flag_count" for flag in ("fin", "syn", "rst", "psh", "ack", "urg", "cwr", "ece")),
    "packet_length_variance",
    "down_up_ratio",
    "packet_size_avg",
    "fwd_act_data_packets",
    "fwd_seg_size_min",
    "icmp_type",
    "icmp_code",
    "total_tcp_flow_time",
)
# In these columns -1 means that the flow had no such value. Anywhere else a negative number is a fault.
_MAY_BE_NEGATIVE = re.compile(r"init_|icmp_")
_TIMED = re.compile(r"flow_duration|_iat_|active_|idle_")
_BARE_HOUR = r"^[0-9]{1,2}/[0-9]{1,2}/[0-9]{4} ([0-9]{1,2}):[0-9:.]+$"
_LAST_AFTERNOON_HOUR = 7


def _words(key: str) -> frozenset[str]:
    """Return a key's normalised words, which `Avg Fwd Segment Size` and `Fwd Seg Size Avg` have in common."""
    return frozenset(" ".join(_SHORT.get(word, word) for word in key.split("_")).split())


class _Columns:
    def __init__(self, header: Header) -> None:
        self._keys = {_words(key): key for key in reversed(list(header.written))}

    def __contains__(self, name: str) -> bool:
        return _words(name) in self._keys

    def __getitem__(self, name: str) -> str:
        return self._keys.get(_words(name), name)


def _recognises(header: Header) -> bool:
    return header.has("flow_duration") and all(
        name in _Columns(header) for name in ("total_fwd_packets", "total_length_fwd_packets")
    )


def _recognises_python(header: Header) -> bool:
    """Tell the Python tool from Java's 2018 build, which has the same short names.

    That build orders its columns differently, and reports packets of length zero.
    """
    if not (header.has("flow_byts_s", "tot_fwd_pkts") and _recognises(header)):
        return False
    keys = list(header.written)
    shortest = header.sample.get_column("pkt_len_min", default=pl.Series()).cast(pl.Float64, strict=False)
    return abs(keys.index("tot_fwd_pkts") - keys.index("flow_duration")) > 1 and not (shortest == 0).any()


def _shared(key: _Columns) -> Columns:
    return {
        "start": time("timestamp"),
        "src_ip": address(key["src_ip"]),
        "src_port": number(key["src_port"]),
        "dst_ip": address(key["dst_ip"]),
        "dst_port": number(key["dst_port"]),
        # The Java tool writes 0 for anything but TCP and UDP.
        "protocol": pl.when(protocol("protocol") > 0).then(protocol("protocol")),
        "src_packets": number(key["total_fwd_packets"]),
        "dst_packets": number(key["total_bwd_packets"]),
    }


def _features(key: _Columns) -> Columns:
    values = {name: number(key[name]) for name in _FEATURES}
    return {n: v if _MAY_BE_NEGATIVE.match(n) else pl.when(v >= 0).then(v) for n, v in values.items()}


def _java_columns(header: Header, options: ReadOptions) -> Columns:
    key = _Columns(header)
    unit = 1e6 if _is_in_seconds(header, key) else 1.0
    features = {
        name: value * unit if _TIMED.search(name) else value for name, value in _features(key).items()
    }
    return {
        **_shared(key),
        **({"ignore": _is_not_ip(key)} if options.activity else {}),
        "duration": number("flow_duration") / (1e6 / unit),
        "src_bytes": _estimate_ip_bytes(key, "fwd"),
        "dst_bytes": _estimate_ip_bytes(key, "bwd"),
        **own(JAVA.name, features),
    }


def _is_not_ip(key: _Columns) -> pl.Expr:
    """Select the frames that the Java tool misreads as IP: 8.6.0.1 for ARP, and 0.x.y.z for STP."""
    source = address(key["src_ip"])
    misread = (source == "8.6.0.1") | (source.str.starts_with("0.") & (source != "0.0.0.0"))
    return (protocol("protocol") == 0) & misread


def _is_in_seconds(header: Header, key: _Columns) -> bool:
    """Return whether durations were converted to seconds. The Java tool writes whole microseconds.

    If the packet counts have fractions too, the whole table was rescaled, and the answer is no.
    """
    durations, packets = (
        header.sample[name].cast(pl.Float64, strict=False)
        for name in ("flow_duration", key["total_fwd_packets"])
    )
    return 2 * (durations % 1 > 0).sum() > (durations > 0).sum() and not (packets % 1 > 0).any()


def _has_half_day_clock(header: Header) -> bool:
    """Return whether hours run from 1 to 12 without AM or PM, as older builds write them."""
    if not header.has("timestamp"):
        return False
    hours = header.sample["timestamp"].cast(pl.String).str.strip_chars().str.extract(_BARE_HOUR).cast(pl.Int8)
    return bool(hours.count() and hours.is_between(1, 12).all())


def _afternoons(header: Header) -> Columns:
    hour = cell("timestamp").str.extract(_BARE_HOUR).cast(pl.Int8)
    afternoon = hour.is_between(1, _LAST_AFTERNOON_HOUR) & hour.is_between(1, 12).all()
    marked = pl.when(afternoon).then(cell("timestamp") + " PM").otherwise(cell("timestamp"))
    return {"timestamp": marked} if _has_half_day_clock(header) else {}


def _clock_warning(header: Header) -> str | None:
    return (
        "its times have no AM or PM, so they are taken to run from 8 in the morning to 8 in the evening, as "
        "in CIC's data sets. For other hours, add AM and PM or write dates as 2024-02-01."
        if _has_half_day_clock(header)
        else None
    )


def _variant(header: Header) -> str:
    """Name the build by its column names.

    The builds count flags, headers and the ends of flows differently.
    """
    if header.shows("total_fwd_packet", "total_bwd_packets"):
        return "CICFlowMeter 4"
    return "CICFlowMeter's 2018 build" if header.has("tot_fwd_pkts") else "CICFlowMeter's 2017 build"


def _estimate_ip_bytes(key: _Columns, side: str) -> pl.Expr:
    """Estimate IP bytes as the payload, the transport headers, and 20 bytes of IPv4 for each packet.

    The column of header lengths is used only where it is plausible.
    """
    packets, payload = number(key[f"total_{side}_packets"]), number(key[f"total_length_{side}_packets"])
    transport = 20 * packets
    if f"{side}_header_length" in key:
        counted = number(key[f"{side}_header_length"])
        transport = pl.when(counted.is_between(8 * packets, 60 * packets)).then(counted).otherwise(transport)
    return pl.when(payload >= 0).then(payload + transport + 20 * packets)


def _python_columns(header: Header, options: ReadOptions) -> Columns:
    key = _Columns(header)
    columns = _shared(key)
    sent, received = columns["src_packets"], columns["dst_packets"]
    # Early releases wrote microseconds. The packet rate is per second in all, so each row shows its unit.
    in_microseconds = number("flow_duration") * number(key["flow_packets_s"]) > 1000 * (sent + received)
    unit = pl.when(in_microseconds).then(1e-6).otherwise(1.0)
    features = {
        name: value * unit if _TIMED.search(name) else value for name, value in _features(key).items()
    }
    return {
        **columns,
        "duration": features.pop("flow_duration"),
        "src_bytes": ip_bytes(number(key["total_length_fwd_packets"]), sent),
        "dst_bytes": ip_bytes(number(key["total_length_bwd_packets"]), received),
        **own(PYTHON.name, features),
    }


JAVA = Format(
    "cicflowmeter",
    _recognises,
    _java_columns,
    derived_cells=_afternoons,
    day_first=True,
    variant=_variant,
    warning=_clock_warning,
)
PYTHON = Format("cicflowmeter-python", _recognises_python, _python_columns)
