"""Turning a log's names into events: DNS lookups, the addresses that they gave, handshakes and requests."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from fedids.core.arrays import gather
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.ports import TCP, UDP
from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.features.keys import distinct_values, text_keys

_SIGNS = {
    signs.BARE: pl.col("name").is_null(),
    signs.PLAIN: pl.col("kind") == "http",
    signs.PROXIED: pl.col("proxied"),
    signs.POSTED: pl.col("posted"),
    signs.PROGRAM: pl.col("program"),
    signs.SELF_SIGNED: pl.col("self_signed"),
    signs.WRONG_CERTIFICATE: pl.col("wrong_certificate"),
}
# Ordinary clients ask for these types. Service records have names with an underscore, whatever their type.
_ORDINARY_TYPES = ["A", "AAAA", "HTTPS", "SVCB", "PTR", "SOA", "NS", "DS", "DNSKEY", "NAPTR"]
_AN_ADDRESS = r"(^|[.a-z-])\d{1,3}[.-]\d{1,3}[.-]\d{1,3}[.-]\d{1,3}\."
_REVERSED_ADDRESS = r"^((\d{1,3}\.){4}|([0-9a-f]\.){32})"
_ENDS = ("start", "src_ip", "dst_ip", "dst_port", "sensor", "name")


def name_events(
    names: pl.DataFrame, home: Home, sensor: str, knowledge: Knowledge
) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    """Yield the events of rows in the columns of `NAMES`, one kind at a time, each after its rows."""
    names = names.drop_nulls(["start", "src_ip", "dst_ip"])
    lookups = names.filter(pl.col("kind") == "dns", pl.col("name").is_not_null())
    if lookups.height:
        yield from _of_lookups(lookups, home, sensor, knowledge)
    requests = names.filter(pl.col("kind").is_in(["tls", "http"]))
    if requests.height:
        yield _of_requests(requests, home, sensor, knowledge)


def _facts(names: pl.Series, knowledge: Knowledge) -> np.ndarray:
    distinct, places = distinct_values(names)
    facts = knowledge.facts(distinct.fill_null(""))
    # A provider gives every server that it rents out a name with its address in it.
    spells_an_address = distinct.str.contains(_AN_ADDRESS).fill_null(False).to_numpy()
    facts["signs"][spells_an_address] &= ~np.uint32(signs.WELL_KNOWN)
    facts[distinct.is_null().to_numpy()] = 0
    return gather(facts, places)


def _events(table: pl.DataFrame, kind: int, facts: np.ndarray, home: Home, sensor: str) -> np.ndarray:
    made = events.events_of(table, home, sensor)
    made["kind"] = kind
    for field in ("name", "domain", "signs"):
        made[field] = facts[field]
    return made


def _of_lookups(
    lookups: pl.DataFrame, home: Home, sensor: str, knowledge: Knowledge
) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    """Yield the events of the addresses that lookups gave, and then those of the lookups of public names."""
    facts = _facts(lookups["name"], knowledge)
    counts = lookups["answers"].list.len().fill_null(0).to_numpy()
    if counts.any():
        table = lookups.filter(counts > 0).select("start", "src_ip", "sensor", "name", dst_ip="answers")
        table, of_lookup = table.explode("dst_ip"), np.repeat(np.arange(len(counts)), counts)
        yield table, _events(table, events.ANSWER, gather(facts, of_lookup), home, sensor)
    public = facts["signs"] & signs.NOT_PUBLIC == 0
    if public.any():
        lookups, facts = lookups.filter(public), gather(facts, public)
        table = lookups.select(*_ENDS, protocol=pl.lit(UDP, pl.Int32))
        made = _events(table, events.LOOKUP, facts, home, sensor)
        for_data = ~pl.col("query_type").is_in(_ORDINARY_TYPES) & ~pl.col("name").str.starts_with("_")
        missing, answered, asks, of_an_address = lookups.select(
            missing=(pl.col("response") == "NXDOMAIN").fill_null(False),
            answered=(pl.col("response") == "NOERROR").fill_null(False),
            asks=for_data.fill_null(False),
            of_an_address=pl.col("name").str.contains(_REVERSED_ADDRESS),
        )
        made["flags"] |= events.FAILED * missing.to_numpy() + events.ANSWERED * answered.to_numpy()
        made["signs"][asks.to_numpy()] |= signs.ASKS_FOR_DATA
        # A blocklist is asked about one address after another, often with a long key in each name.
        made["signs"][of_an_address.to_numpy() & (facts["signs"] & signs.UNKNOWN == 0)] |= signs.WELL_KNOWN
        made["received"] = counts[public]
        made["peer"], made["sent"] = facts["domain"], facts["prefix"] - 1.0
        yield table, made


def _of_requests(
    requests: pl.DataFrame, home: Home, sensor: str, knowledge: Knowledge
) -> tuple[pl.DataFrame, np.ndarray]:
    table = requests.select(*_ENDS, src_port="client_port", protocol=pl.lit(TCP, pl.Int32))
    made = _events(table, events.CLAIM, _facts(requests["name"], knowledge), home, sensor)
    shown = (test.fill_null(False).cast(pl.UInt32) * sign for sign, test in _SIGNS.items())
    made["signs"] |= requests.select(pl.sum_horizontal(shown).cast(pl.UInt32)).to_series().to_numpy()
    if requests["fingerprint"].count():
        made["client"] = client_keys(requests["fingerprint"])
        table = table.with_columns(requests["fingerprint"])
    return table, made


def client_keys(fingerprints: pl.Series) -> np.ndarray:
    return text_keys(fingerprints).astype(np.uint32)
