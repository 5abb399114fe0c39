import ipaddress

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedids.flows.names.hosts import host_name
from tests.flows.names.support import (
    ZEEK_LOGS,
    as_stream,
    eve,
    parsed,
)
from tests.flows.samples import ECS, json_lines

quick = settings(max_examples=25)
HOSTILE = st.text(max_size=300) | st.lists(
    st.sampled_from([*'[]{}":,.@/\\*$(İ \0', "http://", "0x", "12", "a" * 130, "%s"]), max_size=9
).map("".join)


def spelled(*hosts):
    return pl.DataFrame({"host": hosts}).select(host_name(pl.col("host"))).to_series().to_list()


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("WWW.Example.org.:443", "www.example.org"),
        ("[example.org]", "example.org"),
        ("192.0.2.1.example.org", "192.0.2.1.example.org"),
        ("cafe", "cafe"),
        ("a" * 300 + ".example.org", "a" * 241 + ".example.org"),
        *((address, None) for address in ("3221225985", "0xC0000201", "192.0.2.1.", ".", ":80")),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_host_has_one_spelling(written, name):
    assert spelled(written) == [name]


@quick
@given(st.ip_addresses(), st.integers(0, 65_535))
def test_an_address_is_no_name(address, port):
    host = f"[{address}]" if address.version == 6 else address
    assert spelled(str(address), address.exploded, f"{host}", f"{host}:{port}") == [None] * 4


@pytest.mark.slow
@quick
@given(st.lists(HOSTILE, min_size=1, max_size=8))
def test_any_text_gives_well_formed_rows(texts):
    def zeek(text):
        fields = dict.fromkeys(("query", "server_name", "host", "uri", "host_name", "resp_mime_types"), text)
        return "".join(as_stream(log, one | fields | {"answers": [text]}) for log, one in ZEEK_LOGS.items())

    def suricata(text):
        return json_lines(
            eve(
                "tls", {"sni": text, "subjectaltname": [text, text], "ja4": "{" + text, "version": "TLS 1.2"}
            ),
            eve("http", {"hostname": text, "url": text, "http_method": "CONNECT"}),
            eve("dns", {"type": "answer", "rrname": text, "answers": [{"rdata": text}], "queries": text}),
        )

    def ecs(text):
        return json_lines(
            ECS | {"url": {"domain": text}, "dns": {"question": {"name": text}, "resolved_ip": text}}
        )

    for write in (zeek, suricata, ecs):
        names = parsed("".join(map(write, [*texts, "last.example"]))).names
        assert "last.example" in names["name"]
        for kind, name, answers in names.select("kind", "name", "answers").rows():
            assert name is None or (len(name) <= 253 and not name.endswith(".") and name == name.lower())
            assert kind in ("dns", "lease") or name is None or (name and ":" not in name)
            assert answers == [str(ipaddress.ip_address(answer)) for answer in answers]
