"""Reads web servers' access logs, in the common and combined forms or as JSON.

Headers such as Host and X-Forwarded-For are chosen by the client, so no address is taken from them.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.json_lines import JsonLines, find_json
from fedids.flows.shapes.lines import as_lines, lines_of
from fedids.flows.shapes.shape import FormatHints, Header
from fedids.flows.system_logs.actions import (
    WORD,
    Reader,
    by_value,
    faults_of,
    in_line_order,
    numbered_cells,
    numbered_lines,
    rows_of,
    with_ends,
)
from fedids.flows.values.times import parse_times

PROGRAMS = ["nginx", "apache", "apache2", "httpd", "caddy", "traefik"]

# Before the request there may be a virtual host, then the client, a dash, the user and the time.
_BEFORE_REQUEST = rf"^(?:{WORD}?(?::(?P<dst_port>[0-9]+))? )??(?P<client>{WORD}) - (?P<user>.*) $"
_STATUS = r"^ ([0-9]{3})(?: |$)"
# These are each field's usual names in nginx, Apache, Caddy, Traefik and log shippers, the best first.
_FIELDS = {
    "client": "remote_addr request_client_ip request_remote_ip request_remote_addr clientaddr clienthost "
    "remote_ip remoteip client_ip clientip source_ip client_address remote_address remote_host "
    "src_ip remote client src ip",
    "src_port": "remote_port request_remote_port clientport client_port source_port",
    "dst_ip": "server_addr server_ip local_ip dest_ip",
    "dst_port": "server_port dest_port",
    "server": "hostname host_name host_hostname",
    "time": "time_iso8601 startutc msec time_local time ts timestamp datetime",
    "method": "request_method requestmethod http_request_method http_method method verb",
    "url": "request_uri requestpath url_original request request_line request_url uri url path url_path "
    "uri_path",
    "query": "args query_string query url_query uri_query",
    "status": "status downstreamstatus http_response_status_code status_code response_status http_status "
    "response_code response code",
    "user": "remote_user clientusername user_id user_name user auth",
    "agent": "http_user_agent request_headers_user_agent request_user_agent user_agent_original user_agent "
    "useragent agent",
    "referrer": "http_referer http_referrer request_headers_referer request_referer http_request_referrer "
    "referer referrer",
}


def requests_in(lines: pl.DataFrame, options: ReadOptions) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Read each `text` in the common or combined form. Return the requests, and the other lines.

    Servers escape the quotes in whatever a client sent, so unescaped quotes divide a line reliably.
    """
    # Apache writes an empty user name as a pair of quotes.
    text = pl.col("text").str.replace_many(["\\\\", '\\"', ' - "" ['], ["%5C", "%22", " - - ["])
    names = ["head", "url", "status", "referrer", "gap", "agent", "rest"]
    cells = lines.with_columns(text.str.splitn('"', len(names)).struct.rename_fields(names)).unnest("text")
    head = pl.col("head")
    cells = cells.with_columns(time=head.str.extract(r"\[[^\[\]]+\] $", 0))
    cells = cells.with_columns(head=head.str.strip_suffix(pl.col("time")))
    cells = cells.with_columns(
        by_value(cells["head"], lambda some: some.str.extract_groups(_BEFORE_REQUEST)),
        by_value(cells["status"], lambda some: some.str.extract(_STATUS)),
        pl.col("time").str.strip_chars("[] "),
    ).unnest("head")
    is_request = pl.col("client").is_not_null() & pl.col("status").is_not_null()
    return _finished(cells.filter(is_request), options), cells.remove(is_request)


def _finished(cells: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    """Turn a request's cells into a row of actions. The column `url` may hold a whole request line."""
    line = cells["url"].str.replace(r" HTTP/[0-9.]+$", "")
    first, rest = line.str.splitn(" ", 2).struct.unnest()
    has_method = line.str.contains("^[A-Z]+ ")
    url = pl.when(has_method).then(rest).otherwise(line)
    if "query" in cells:
        query = pl.col("query").str.strip_prefix("?")
        is_apart = ~url.str.contains("?", literal=True) & ~query.is_in(["", "-"])
        url = pl.when(is_apart).then(pl.concat_str(url, query, separator="?")).otherwise(url)
    given = pl.col([name for name in ("user", "agent", "referrer") if name in cells])
    cells = cells.with_columns(
        pl.when(~given.is_in(["", "-"])).then(given),
        start=by_value(cells["time"], partial(_times, options=options)),
        service=pl.lit("web"),
        method=cells["method"] if "method" in cells else pl.when(has_method).then(first),
        url=url,
    )
    rows = rows_of(with_ends(cells))
    return (
        rows.with_columns(with_ends(cells.select(server="dst_ip"))["dst_ip"]) if "dst_ip" in cells else rows
    )


def _times(stamps: pl.Series, options: ReadOptions) -> pl.Series:
    usual = stamps.str.to_datetime("%d/%b/%Y:%H:%M:%S %z", time_unit="us", strict=False, cache=False)
    if usual.null_count() == stamps.null_count():
        return usual
    return usual.fill_null(parse_times(stamps, options.day_first, options.timezone))


def read(chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    requests, others = requests_in(numbered_lines(chunk), options)
    return in_line_order(requests, faults_of(others, "not a line of an access log"))


def as_json(chunk: bytes) -> bytes:
    r"""Turn nginx's `\x` escapes, which JSON lacks, into a URL's. nginx writes them without escape=json."""
    if b"\\" not in chunk or b"\\x" not in chunk:
        return chunk
    return as_lines(lines_of(chunk).str.replace_many(["\\\\", "\\x"], ["\\\\", "%"]))


def _read_json(shape: JsonLines, chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    cells, faults = numbered_cells(shape, as_json(chunk))
    # Caddy and Traefik write their other messages to the same log.
    cells = cells.drop_nulls(["url", "status"])
    with_port = r"^(?:\[(?P<six>.*)\]|(?P<four>[0-9.]+)):(?P<port>[0-9]+)$"
    six, four, port = by_value(
        cells["client"], lambda some: some.str.extract_groups(with_port)
    ).struct.unnest()
    cells = cells.with_columns(
        client=pl.coalesce(six, four, "client"), src_port=cells.get_column("src_port", default=port)
    )
    return in_line_order(faults, _finished(cells, options))


def in_messages(messages: pl.DataFrame, options: ReadOptions) -> list[pl.DataFrame]:
    """Read each `text` that a web `server` has sent to syslog. Its errors are there too, and give no row."""
    is_json = pl.col("text").str.starts_with("{")
    found, records = [requests_in(messages.remove(is_json), options)[0]], messages.filter(is_json)
    chunk = as_lines(records["text"].str.replace_all("\n", " "))
    if (shape := json_shape(chunk)) and (reader := json_reader(shape)):
        rows = reader(chunk, options)
        headers = with_ends(records[rows["line"]])
        ends = (pl.col(name).fill_null(headers[name]) for name in ("server", "dst_ip"))
        found.append(rows.with_columns(headers["line"], *ends))
    return found


def json_shape(sample: bytes) -> JsonLines | None:
    with suppress(FedidsError):
        return find_json(as_json(sample), FormatHints(_has_request_fields))
    return None


def _has_request_fields(header: Header) -> bool:
    return {"client", "time", "url", "status"} <= _keys_in(header).keys()


def json_reader(shape: JsonLines) -> Reader | None:
    paths = {field: shape.paths[key] for field, key in _keys_in(shape.header).items()}
    return partial(_read_json, replace(shape, paths=paths)) if _has_request_fields(shape.header) else None


def _keys_in(header: Header) -> dict[str, str]:
    keys = {field: header.first(*names.split()) for field, names in _FIELDS.items()}
    return {field: key for field, key in keys.items() if header.has(key)}
