"""Finds the names in Zeek's dns.log, ssl.log, quic.log, http.log and dhcp.log."""

import polars as pl

from fedids.flows.format import Columns, NameRecords
from fedids.flows.names.handshakes import self_signed
from fedids.flows.names.requests import request
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import mac, number, text, truth

FIELDS = (
    "query qtype_name rcode_name answers "
    "server_name version established ssl_history ja3 ja4 subject issuer validation_status sni_matches_cert "
    "method host uri status_code request_body_len response_body_len orig_mime_types resp_mime_types "
    "mac host_name client_fqdn assigned_addr server_addr msg_types"
)


def logs_in(header: Header) -> set[str]:
    """Return which of Zeek's logs with names the first records come from, judging by their fields."""
    has_ends = header.has("id_orig_h")
    is_request = header.shows("method", "response_body_len") and header.shows("host", "uri", "trans_depth")
    is_quic = header.shows("client_initial_dcid")
    is_tls = header.shows("established", "resumed", "cipher", "ssl_history")
    shown = {
        "dns": has_ends and header.shows("trans_id", "qtype_name"),
        "ssl": has_ends and (is_tls or (header.shows("server_name") and not is_quic)),
        "quic": has_ends and is_quic,
        # sip.log has methods and URIs too.
        "http": has_ends and is_request and not header.shows("call_id", "request_from"),
        "dhcp": header.shows("mac")
        and header.has("ts")
        and header.shows("assigned_addr", "assigned_ip", "requested_addr", "client_addr", "msg_types"),
    }
    return {log for log, is_shown in shown.items() if is_shown}


def names(header: Header, start: pl.Expr) -> list[NameRecords]:
    if header.title.startswith("open_"):
        return []
    shown = logs_in(header)

    def of(log: str, field: str) -> pl.Expr:
        """Select the records of one log. A stream of several logs names each record's log in `_path`."""
        if header.has("path"):
            return text("path").is_in([log, f"{log}_red"])
        is_alone = shown == {log} and not header.shows("conn_state")
        return text("id_orig_h" if is_alone and log != "dhcp" else field).is_not_null()

    ends = {
        "start": start,
        "src_ip": text("id_orig_h"),
        "client_port": number("id_orig_p"),
        "dst_ip": text("id_resp_h"),
        "dst_port": number("id_resp_p"),
        "sensor": text("system_name"),
    }
    found = []
    if header.has("query"):
        found.append(_lookups(of("dns", "query"), ends))
    if header.has("server_name") and (header.has("path") or shown != {"quic"}):
        found.append(_handshakes(header, of("ssl", "server_name"), ends))
    if header.has("server_name") and (header.has("path") or shown == {"quic"}):
        found.append(_quic_handshakes(header, of("quic", "server_name"), ends))
    if header.has("path", "uri") or header.has("path", "host") or "http" in shown:
        found.append(_requests(header, of("http", "method"), ends))
    if header.has("path", "mac") or "dhcp" in shown:
        found.append(_leases(header, of("dhcp", "mac"), start))
    return found


def _set(key: str) -> pl.Expr:
    return pl.when(text(key) != "(empty)").then(text(key))


def _lookups(where: pl.Expr, ends: Columns) -> NameRecords:
    columns = {
        "name": _set("query"),
        "query_type": text("qtype_name"),
        "response": text("rcode_name"),
        "answers": text("answers"),
    }
    return NameRecords("dns", where, ends | columns)


def _handshakes(header: Header, where: pl.Expr, ends: Columns) -> NameRecords:
    fingerprint = pl.coalesce(_set("ja4"), _set("ja3"))
    has_hello = pl.coalesce(
        text("ssl_history").str.contains("C", literal=True), fingerprint.is_not_null() | truth("established")
    )
    # The two ends of a WebRTC call use DTLS, and have no names.
    is_datagram = text("version").str.starts_with("DTLS").fill_null(False)
    columns = {
        "name": _set("server_name"),
        "nameless": has_hello & ~is_datagram,
        "fingerprint": fingerprint,
        "self_signed": self_signed(_set("subject"), _set("issuer"), text("validation_status")),
        "wrong_certificate": ~truth("sni_matches_cert"),
    }
    return NameRecords("tls", where, ends | columns, logs_names=header.shows("server_name"))


def _quic_handshakes(header: Header, where: pl.Expr, ends: Columns) -> NameRecords:
    columns = {
        "name": _set("server_name"),
        "nameless": text("history").str.contains("S", literal=True),
        "quic": pl.lit(True),
    }
    return NameRecords("tls", where, ends | columns, logs_names=header.shows("server_name"))


def _requests(header: Header, where: pl.Expr, ends: Columns) -> NameRecords:
    columns = request(
        _set("host"),
        text("uri"),
        text("method"),
        status=number("status_code"),
        sent=number("request_body_len"),
        received=number("response_body_len"),
        sent_type=text("orig_mime_types"),
        sniffed=_set("resp_mime_types"),
    )
    nameless = text("method").is_not_null() & header.has("host")
    return NameRecords("http", where, ends | columns | {"nameless": nameless}, header.shows("host"))


def _leases(header: Header, where: pl.Expr, start: pl.Expr) -> NameRecords:
    columns = {
        "start": start,
        "src_ip": text("assigned_ip" if header.has("assigned_ip") else "assigned_addr"),
        "dst_ip": text("server_addr"),
        "sensor": text("system_name"),
        "mac": mac("mac"),
        "name": pl.coalesce(_set("host_name"), _set("client_fqdn")),
        # Before version 2.6 the log had no message types, and held only acknowledged leases.
        "only": text("msg_types").str.contains("ACK", literal=True).fill_null(True),
    }
    return NameRecords("lease", where, columns)
