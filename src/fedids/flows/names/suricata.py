"""Finds the names in Suricata's events of the types dns, tls, quic, http, fileinfo and dhcp."""

import polars as pl

from fedids.flows.format import NO_TEXT, Columns, NameRecords, swapped
from fedids.flows.names.handshakes import is_not_among, self_signed
from fedids.flows.names.requests import SENDING_METHODS, request
from fedids.flows.values.cells import address, mac, number, text, time

FIELDS = (
    "dns.type dns.id dns.rrname dns.rrtype dns.rcode dns.rdata dns.queries dns.answers "
    "dns.grouped.A dns.grouped.AAAA "
    "tls.sni tls.version tls.subject tls.issuerdn tls.subjectaltname tls.ja3.hash tls.ja3s.hash tls.ja4 "
    "quic.sni quic.ja3.hash quic.ja4 "
    "http.hostname http.url http.http_method http.status http.length http.http_content_type http.version "
    "fileinfo.magic fileinfo.mimetype direction "
    "dhcp.dhcp_type dhcp.assigned_ip dhcp.client_mac dhcp.hostname"
)
_FIRST_UNPRIVILEGED_PORT = 1024
# This matches all of a list of answers but the data of its A and AAAA records.
_NO_ADDRESS = r'"rrname":\s*"[^"]*"|"rrtype":\s*"([^A]|A[^A"])[^{}]*|"rdata":|[{}]'


def names(sensor: pl.Expr) -> list[NameRecords]:
    event = {"start": time("timestamp"), "sensor": sensor}
    return [make(event) for make in (_lookups, _handshakes, _quic_handshakes, _requests, _programs, _leases)]


def _of_type(event_type: str) -> pl.Expr:
    return text("event_type") == event_type


def _ends() -> Columns:
    return {
        "src_ip": address("src_ip"),
        "client_port": number("src_port"),
        "dst_ip": address("dest_ip"),
        "dst_port": number("dest_port"),
    }


def _lookups(event: Columns) -> NameRecords:
    is_answer = text("dns_type").is_in(["answer", "response"])
    # Some versions write an answer from the server to the client, and others as its flow runs.
    backwards = is_answer & (number("src_port") < number("dest_port"))

    def asked(field: str) -> pl.Expr:
        """Return a field of the query.

        Version 3 lists the queries, and version 2 has one at the top level.
        """
        return pl.coalesce(text(f"dns_{field}"), text("dns_queries").str.json_path_match(f"$[0].{field}"))

    groups = text("dns_grouped_a"), text("dns_grouped_aaaa")
    answers = (
        pl.when(pl.coalesce(groups).is_not_null())
        .then(pl.concat_str(groups, separator=",", ignore_nulls=True))
        .otherwise(pl.coalesce(text("dns_answers").str.replace_all(_NO_ADDRESS, ""), text("dns_rdata")))
    )
    columns = {
        "name": asked("rrname"),
        "query_type": asked("rrtype"),
        "response": pl.when(is_answer).then(text("dns_rcode")),
        "answers": answers,
        "transaction": pl.concat_str(text("flow_id").fill_null(""), text("dns_id"), separator=" "),
        "is_answer": is_answer,
    }
    return NameRecords("dns", _of_type("dns"), event | swapped(_ends(), backwards) | columns)


def _fingerprint(protocol: str) -> pl.Expr:
    """Return the client's JA4, or else its JA3. Some builds write JA4 as an object that holds the hash."""
    ja4 = text(f"{protocol}_ja4")
    ja4 = pl.when(ja4.str.starts_with("{")).then(ja4.str.json_path_match("$.hash")).otherwise(ja4)
    return pl.coalesce(ja4, text(f"{protocol}_ja4_hash"), text(f"{protocol}_ja3_hash"))


def _handshakes(event: Columns) -> NameRecords:
    # Only the extended log has versions and names. A server's fingerprint alone shows a missed ClientHello.
    is_whole = (text("tls_version") != "UNDETERMINED") & text("tls_ja3s_hash").is_null()
    columns = {
        "name": text("tls_sni"),
        "nameless": _fingerprint("tls").is_not_null() | is_whole,
        "fingerprint": _fingerprint("tls"),
        "self_signed": self_signed(text("tls_subject"), text("tls_issuerdn")),
        "wrong_certificate": is_not_among(text("tls_sni"), text("tls_subjectaltname")),
    }
    return NameRecords("tls", _of_type("tls"), event | _ends() | columns)


def _quic_handshakes(event: Columns) -> NameRecords:
    columns = {
        "name": text("quic_sni"),
        "nameless": _fingerprint("quic").is_not_null(),
        "fingerprint": _fingerprint("quic"),
        "quic": pl.lit(True),
    }
    return NameRecords("tls", _of_type("quic"), event | _ends() | columns)


def _request(sniffed: pl.Expr = NO_TEXT) -> Columns:
    columns = request(
        text("http_hostname"),
        text("http_url"),
        text("http_http_method"),
        status=number("http_status"),
        received=number("http_length"),
        declared=text("http_http_content_type"),
        sniffed=sniffed,
    )
    # For HTTP/2, the host is logged only among the headers.
    has_request = ~text("http_url").str.contains("request_uri_not_seen", literal=True)
    return columns | {"nameless": has_request & text("http_version").ne_missing("2")}


def _requests(event: Columns) -> NameRecords:
    return NameRecords("http", _of_type("http"), event | _ends() | _request())


def _programs(event: Columns) -> NameRecords:
    """Find downloads of programs in fileinfo events, whose source is the file's sender and so the server."""
    sniffed = pl.coalesce(text("fileinfo_magic"), text("fileinfo_mimetype"))
    may_upload = text("http_http_method").is_in(SENDING_METHODS).fill_null(False)
    from_server = pl.coalesce(
        text("direction") == "to_client",
        pl.when(may_upload)
        .then(number("src_port") < number("dest_port"))
        .otherwise(number("dest_port") >= _FIRST_UNPRIVILEGED_PORT),
    )
    columns = _request(sniffed)
    # Without the file's first bytes, the event shows no more than that of its request.
    columns["only"] = columns["program"] & sniffed.is_not_null() & (from_server | ~may_upload)
    return NameRecords("http", _of_type("fileinfo"), event | swapped(_ends(), from_server) | columns)


def _leases(event: Columns) -> NameRecords:
    is_answer = text("dhcp_dhcp_type") == "ack"
    columns = {
        "src_ip": pl.when(is_answer).then(address("dhcp_assigned_ip")),
        "mac": mac("dhcp_client_mac"),
        "name": text("dhcp_hostname"),
        "only": text("dhcp_dhcp_type").is_in(["request", "ack"]),
    }
    return NameRecords("lease", _of_type("dhcp"), event | columns)
