"""Finds the names in events of the Elastic Common Schema, and in Security Onion's variant of it."""

import polars as pl

from fedids.flows.format import Columns, NameRecords, swapped
from fedids.flows.names.handshakes import is_not_among, self_signed
from fedids.flows.names.requests import is_encrypted, request
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, mac, number, text, truth

ECS_FIELDS = (
    "dns.question.name dns.question.type dns.response_code dns.resolved_ip dns.type dns.id "
    "tls.client.server_name tls.client.ja3 tls.client.ja4 tls.established tls.version_protocol "
    "tls.server.subject tls.server.issuer tls.server.x509.alternative_names "
    "zeek.ssl.server.name zeek.ssl.validation.status zeek.http.orig_mime_types zeek.http.resp_mime_types "
    "url.domain url.original url.path destination.domain http.request.method http.request.body.bytes "
    "http.request.mime_type http.response.status_code http.response.body.bytes http.response.mime_type "
    "suricata.eve.http.http_content_type"
)
SECURITY_ONION_FIELDS = (
    "event.dataset dns.query.name dns.query.type dns.query.type_name dns.response.code_name dns.answers.name "
    "ssl.server_name ssl.established ssl.version ssl.certificate.subject ssl.certificate.issuer "
    "ssl.validation_status hash.ja3 hash.ja4 "
    "http.virtual_host http.method http.uri http.status_code http.request.body.length "
    "http.response.body.length file.orig_mime_types file.resp_mime_types "
    "dhcp.assigned_ip dhcp.message_types host.mac host.hostname"
)
_SERVER_NAME = ("tls_client_server_name", "zeek_ssl_server_name", "ssl_server_name")
_HOST = ("url_domain", "http_virtual_host")
# These sensors log a request as it was on the wire. Firewalls and servers put a URL together.
_FROM_PACKETS = r"^(zeek|corelight|suricata|network_traffic)\.|^(http|ssl|tls)$"
# Such an event repeats the names of a request, and may run from the server to the client.
_REPEATS = r"^(suricata\.)?(alert|file|fileinfo|anomaly|drop)$"


def names(header: Header, ends: Columns) -> list[NameRecords]:
    # A firewall logs the server name of a connection that it does not decrypt as a URL's domain.
    in_handshake = is_encrypted(ends["dst_port"], _method())
    return [
        _lookups(ends),
        _handshakes(header, ends, pl.when(in_handshake).then(text("url_domain"))),
        _requests(header, ends, in_handshake),
        _leases(ends),
    ]


def _text(*keys: str) -> pl.Expr:
    return pl.coalesce(map(text, keys))


def _number(*keys: str) -> pl.Expr:
    return pl.coalesce(map(number, keys))


def _method() -> pl.Expr:
    return _text("http_request_method", "http_method").str.to_uppercase()


def _is_from_packets() -> pl.Expr:
    return _text("event_dataset", "data_stream_dataset").str.contains(_FROM_PACKETS).fill_null(False)


def _is_own_event() -> pl.Expr:
    repeats = _text("suricata_eve_event_type", "event_dataset").str.contains(_REPEATS)
    return ~repeats.fill_null(False)


def _lookups(ends: Columns) -> NameRecords:
    name = _text("dns_question_name", "dns_query_name")
    is_answer = ~_text("dns_type", "dns_query_type").is_in(["query", "request"]).fill_null(False)
    ends = swapped(ends, (ends["client_port"] == 53) & (ends["dst_port"] != 53))
    transaction = ends["src_ip"], ends["client_port"], text("dns_id")
    columns = {
        "only": _is_own_event(),
        "name": name,
        "query_type": _text("dns_question_type", "dns_query_type_name"),
        # Security Onion has a number in dns.response.code, whose key is that of ECS's dns.response_code.
        "response": pl.when(is_answer).then(_text("dns_response_code_name", "dns_response_code")),
        "answers": _text("dns_resolved_ip", "dns_answers_name"),
        "transaction": pl.concat_str(transaction, separator=" ", ignore_nulls=True),
        "is_answer": is_answer,
    }
    return NameRecords("dns", name.is_not_null(), ends | columns)


def _handshakes(header: Header, ends: Columns, in_url: pl.Expr) -> NameRecords:
    name = pl.coalesce(_text(*_SERVER_NAME), in_url)
    fingerprint = _text("tls_client_ja4", "hash_ja4", "tls_client_ja3", "hash_ja3")
    established = pl.coalesce(truth("tls_established"), truth("ssl_established"))
    is_datagram = _text("tls_version_protocol", "ssl_version").str.contains("(?i)^dtls").fill_null(False)
    columns = {
        "only": _is_own_event(),
        "name": name,
        "nameless": (fingerprint.is_not_null() | established) & _is_from_packets() & ~is_datagram,
        "fingerprint": fingerprint,
        "self_signed": self_signed(
            _text("tls_server_subject", "ssl_certificate_subject"),
            _text("tls_server_issuer", "ssl_certificate_issuer"),
            _text("zeek_ssl_validation_status", "ssl_validation_status"),
        ),
        "wrong_certificate": is_not_among(name, text("tls_server_x509_alternative_names")),
    }
    where = pl.coalesce(name, fingerprint).is_not_null() | established
    return NameRecords("tls", where, ends | columns, logs_names=header.shows(*_SERVER_NAME))


def _requests(header: Header, ends: Columns, in_handshake: pl.Expr) -> NameRecords:
    # Elsewhere destination.domain is often a reverse lookup, which the client never saw.
    host = pl.coalesce(_text(*_HOST), pl.when(_is_from_packets()).then(text("destination_domain")))
    columns = request(
        host,
        _text("url_original", "http_uri", "url_path"),
        _method(),
        status=_number("http_response_status_code", "http_status_code"),
        sent=_number("http_request_body_bytes", "http_request_body_length"),
        received=_number("http_response_body_bytes", "http_response_body_length"),
        sent_type=_text("http_request_mime_type", "zeek_http_orig_mime_types", "file_orig_mime_types"),
        declared=text("suricata_eve_http_http_content_type"),
        sniffed=_text("zeek_http_resp_mime_types", "file_resp_mime_types", "http_response_mime_type"),
    )
    columns["proxied"] &= _is_from_packets() | _method().eq_missing("CONNECT")
    columns |= {"only": _is_own_event(), "nameless": _method().is_not_null() & _is_from_packets()}
    where = pl.coalesce(_text(*_HOST), _method()).is_not_null() & ~in_handshake
    return NameRecords("http", where, ends | columns, logs_names=header.shows(*_HOST))


def _leases(ends: Columns) -> NameRecords:
    columns = {
        "only": text("dhcp_message_types").str.contains("(?i)ack"),
        "start": ends["start"],
        "sensor": ends["sensor"],
        "src_ip": address("dhcp_assigned_ip"),
        "mac": mac("host_mac"),
        "name": text("host_hostname"),
    }
    return NameRecords("lease", text("dhcp_assigned_ip").is_not_null(), columns)
