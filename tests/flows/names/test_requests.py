import pytest

from tests.flows.names.support import (
    HTTP,
    as_tsv,
    eve,
    rows,
)
from tests.flows.samples import SERVER, json_lines


def zeek_request(change, *columns):
    (row,) = rows(as_tsv("http", HTTP | change), *columns)
    return row


@pytest.mark.parametrize(
    ("method", "host", "uri", "name", "proxied"),
    [
        ("GET", "Example.ORG.:8080", "/?to=http://other.example/", "example.org", False),
        ("OPTIONS", "example.org", "*", "example.org", False),
        ("CONNECT", None, "Far.example:443", "far.example", True),
        ("CONNECT", "proxy.example", "far.example:443", "far.example", True),
        ("CONNECT", "example.org", "[2001:db8::1]:443", "2001:db8::1", True),
        ("GET", "example.org", "HTTP://good.example:x@far.example:81/a@b", "far.example", True),
        ("GET", "example.org", f"http://{SERVER}?a", "198.51.100.7", True),
    ],
)
def test_a_request_to_a_proxy_names_its_target(method, host, uri, name, proxied):
    assert zeek_request({"method": method, "host": host, "uri": uri}, "name", "proxied") == (name, proxied)


@pytest.mark.parametrize(
    ("method", "size", "kind", "posted"),
    [
        ("POST", 10, None, True),
        ("PUT", None, None, True),
        ("POST", 0, None, False),
        ("GET", 10, None, False),
        ("POST", 80, "application/ocsp-request", False),
    ],
)
def test_a_request_is_posted_if_it_sent_a_body(method, size, kind, posted):
    change = {"method": method, "request_body_len": size, "orig_mime_types": kind}
    assert zeek_request(change, "posted") == (posted,)


@pytest.mark.parametrize(
    ("uri", "sniffed", "change", "program"),
    [
        ("/logo.png", "application/x-dosexec", {}, True),
        ("/a", "application/x-sharedlib", {"status_code": None}, True),
        ("/a", "text/x-shellscript", {}, True),
        ("/a/Setup.EXE?v=1", None, {}, True),
        ("/a.ps1", "text/plain", {}, True),
        ("/a.hta", "text/html", {}, True),
        ("/a.msi", "application/msword", {}, True),
        ("http://far.example/a.sh", None, {}, True),
        ("http://far.sh", None, {}, False),
        ("/a.doc", "application/msword", {}, False),
        ("/search.dll?q=1", "text/html", {}, False),
        ("/search.dll", "text/plain", {}, False),
        ("/get?file=a.exe", None, {}, False),
        ("/app.js", "application/javascript", {}, False),
        ("/film.swf", "application/x-shockwave-flash", {}, False),
        ("/a.exe", None, {"status_code": 404}, False),
        ("/a.exe", None, {"status_code": None, "response_body_len": 0}, False),
        ("/a.exe", None, {"method": "HEAD", "response_body_len": None}, False),
    ],
)
def test_the_first_bytes_or_else_the_extension_show_a_program(uri, sniffed, change, program):
    assert zeek_request({"uri": uri, "resp_mime_types": sniffed} | change, "program") == (program,)


@pytest.mark.parametrize(
    ("url", "declared", "program"),
    [
        ("/a", "application/x-msdownload", True),
        ("/a.dll", "application/octet-stream", True),
        ("/a.vbs", "text/plain", True),
        ("/a.dll", "text/html", False),
        ("/a", "application/octet-stream", False),
        ("/a.js", "text/javascript", False),
    ],
)
def test_without_the_first_bytes_the_declared_type_counts(url, declared, program):
    fields = {"hostname": "example.org", "url": url, "http_content_type": declared, "status": 200}
    assert rows(json_lines(eve("http", fields)), "program") == [(program,)]
