"""Reads the network part of UNSW's ToN-IoT data set, which is Zeek's logs with other column names."""

from dataclasses import replace

from fedids.flows.field_map import mapped
from fedids.flows.format import Columns, own
from fedids.flows.formats.zeek import TCP_STATES
from fedids.flows.labels.tidying import most_specific
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import label, number, text

_NAME = "ton-iot"
# Host names, URLs and certificates' subjects would identify hosts, so they are left out of the inputs.
_CATEGORIES = (
    "service conn_state dns_aa dns_rd dns_ra dns_rejected ssl_version ssl_cipher ssl_resumed ssl_established "
    "http_method http_version weird_name"
)
_NUMBERS = (
    "src_bytes dst_bytes missed_bytes dns_qclass dns_qtype dns_rcode http_trans_depth http_request_body_len "
    "http_response_body_len http_status_code"
)


def _own_columns(header: Header, record: Columns) -> Columns:
    columns = {name: text(name) for name in _CATEGORIES.split()} | {
        name: number(name) for name in _NUMBERS.split()
    }
    named = most_specific(label("label"), label("type")) if header.has("label") else label("type")
    return own(_NAME, columns) | ({"label": named} if header.has("type") else {})


FORMAT = replace(
    mapped(
        _NAME,
        start="ts",
        duration="duration",
        src_ip="src_ip",
        dst_ip="dst_ip",
        src_port="src_port",
        dst_port="dst_port",
        protocol="proto",
        src_packets="src_pkts",
        dst_packets="dst_pkts",
        src_bytes="src_ip_bytes",
        dst_bytes="dst_ip_bytes",
        state="conn_state",
        states=TCP_STATES,
        refine=_own_columns,
    ),
    recognises=lambda header: header.has("src_pkts", "src_ip_bytes", "dst_pkts", "dst_ip_bytes"),
    categories=_CATEGORIES.split(),
)
