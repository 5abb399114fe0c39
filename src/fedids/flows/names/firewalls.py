"""Finds the names in FortiGate's traffic, web filter and DNS logs, and in the URL logs of PAN-OS."""

import polars as pl

from fedids.flows.format import Columns, NameRecords
from fedids.flows.names.requests import is_encrypted, request
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import text, time

FORTIGATE_FIELDS = "subtype eventtype hostname url httpmethod service qname qtype xid ipaddr rcode"
PAN_OS_URL = ("misc", "url_filename", "url")
"""The keys under which PAN-OS writes a URL."""

_RESPONSES = {"0": "NOERROR", "2": "SERVFAIL", "3": "NXDOMAIN", "5": "REFUSED"}
_HOST_AND_PATH = r"^(?:[A-Za-z]+://)?([^/?#]*)(.*)"


def fortigate(header: Header, ends: Columns) -> list[NameRecords]:
    """Return FortiGate's kinds of record with names. `dstname` is left out, since it is a reverse lookup."""
    is_filter = text("subtype").is_in(["webfilter", "app-ctrl"])
    where = text("hostname").is_not_null() & ((text("type") == "traffic") | is_filter)
    method = text("httpmethod").str.to_uppercase()
    in_handshake = is_encrypted(ends["dst_port"], method, text("service"))
    columns = request(text("hostname"), _split(text("url"))[1], method)
    columns["program"] &= ~text("action").is_in(["blocked", "block", "deny"]).fill_null(False)
    return [_fortigate_lookups(ends), *_either(where, in_handshake, ends, columns)]


def _fortigate_lookups(ends: Columns) -> NameRecords:
    is_answer = text("eventtype").ne_missing("dns-query")
    answered = pl.when(text("ipaddr").is_not_null()).then(pl.lit("NOERROR"))
    columns = {
        "name": text("qname"),
        "query_type": text("qtype"),
        "response": pl.when(is_answer).then(pl.coalesce(text("rcode").replace(_RESPONSES), answered)),
        "answers": text("ipaddr"),
        "transaction": pl.concat_str(ends["src_ip"], text("xid"), separator=" ", ignore_nulls=True),
        "is_answer": is_answer,
    }
    return NameRecords("dns", text("qname").is_not_null(), ends | columns)


def pan_os(header: Header, ends: Columns) -> list[NameRecords]:
    subtype = text(header.first("subtype", "threat_content_type", "sub_type"))
    where = (subtype == "url") | (text("type") == "URL")
    application = text(header.first("app", "application"))
    method = text("http_method").str.to_uppercase().replace("UNKNOWN", None)
    host, path = _split(text(header.first(*PAN_OS_URL)))
    columns = request(host, path, method, declared=text(header.first("contenttype", "content_type")))
    columns["proxied"] |= application.eq_missing("http-proxy")
    columns["program"] &= ~text("action").str.contains("^(block|deny|drop|reset)").fill_null(False)
    # A URL log has the device's name in another place than a traffic log, and no time for the start.
    device = text(header.first("threat_device_name", "device_name"))
    own = {
        "start": time(header.first("time_generated", "generate_time", "generated_time", "receive_time")),
        "sensor": pl.coalesce(device, text("serial")),
    }
    return _either(where, is_encrypted(ends["dst_port"], method, application), ends | own, columns)


def _split(url: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """Return the host and the path of a URL that a firewall has put together, with or without its scheme."""
    return url.str.extract(_HOST_AND_PATH, 1).replace("", None), url.str.extract(_HOST_AND_PATH, 2)


def _either(where: pl.Expr, in_handshake: pl.Expr, ends: Columns, columns: Columns) -> list[NameRecords]:
    return [
        NameRecords("tls", where & in_handshake, ends | {"name": columns["name"]}),
        NameRecords("http", where & ~in_handshake, ends | columns),
    ]
