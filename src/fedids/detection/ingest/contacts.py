"""The columns that every detector can rely on, whatever the sensor: who contacted whom, and how it went."""

import time
from collections.abc import Mapping

import polars as pl

from fedids.detection.ingest.addresses import Home

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58

CONTACTS: Mapping[str, pl.DataType] = {
    "serial": pl.UInt64(),  # tells one flow from every other that this detector has read
    "start": pl.Float64(),  # Unix time
    "end": pl.Float64(),
    "src_ip": pl.String(),
    "src_port": pl.Int32(),
    "dst_ip": pl.String(),
    "dst_port": pl.Int32(),
    "protocol": pl.Int32(),
    "uid": pl.String(),
    "sent": pl.Float32(),  # bytes
    "received": pl.Float32(),
    "packets_sent": pl.Float32(),
    "packets_received": pl.Float32(),
    "failed": pl.Boolean(),  # unanswered or rejected
    "answered": pl.Boolean(),  # neither is true where the sensor cannot tell
    "source": pl.UInt64(),  # keys that group faster than text
    "target": pl.UInt64(),
    "network": pl.UInt64(),
    "pair": pl.UInt64(),  # the source, target, port and protocol together
    "from_home": pl.Boolean(),
    "to_home": pl.Boolean(),
    "unicast": pl.Boolean(),
    "ongoing": pl.Boolean(),  # the connection was still open, and will be logged again
    "one_way": pl.Boolean(),  # its sensor sees one direction only, so a model would misjudge it
    "recognised": pl.Boolean(),  # the model is sure that it is a botnet's
    "sensor": pl.Categorical(),
}
_RENAMED = {
    "sent": "src_bytes",
    "received": "dst_bytes",
    "packets_sent": "src_packets",
    "packets_received": "dst_packets",
}

INBOUND = pl.col("to_home") & ~pl.col("from_home")
# Traffic between two outside addresses is judged too: it shows that --home lacks a network.
OUTBOUND = ~pl.col("to_home")
INTERNAL = pl.col("to_home") & pl.col("from_home")
DURATION = pl.col("end") - pl.col("start")


def contacts_of(table: pl.DataFrame, home: Home, sensor: str) -> pl.DataFrame:
    """A row for each of the table's. Flows without a time are dated now, and `serial` counts from 0."""

    def column(name: str) -> pl.Expr:
        return pl.col(name) if name in table.columns else pl.lit(None)

    start = pl.col("start").dt.epoch("us") / 1e6 if "start" in table.columns else pl.lit(None)
    start = start.fill_null(time.time())
    state = column("state").cast(pl.String)
    failed = pl.coalesce(state.is_in(["unanswered", "rejected"]), column("dst_packets") == 0)
    known = table.select(
        pl.int_range(pl.len()).alias("serial"),
        start.alias("start"),
        (start + column("duration").fill_null(0)).alias("end"),
        *(
            column(name).alias(name)
            for name in ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid")
        ),
        *(column(name).alias(new) for new, name in _RENAMED.items()),
        failed=failed.fill_null(False),
        answered=(~failed).fill_null(False),
        ongoing=False,
        one_way=False,
        recognised=False,
        sensor=column("sensor").fill_null(pl.lit(sensor)),
    ).cast({"src_ip": pl.String, "dst_ip": pl.String})
    both = home.recall(pl.concat([known["src_ip"], known["dst_ip"]]))
    source, target = both.head(known.height), both.tail(known.height)
    service = (pl.col("dst_port").fill_null(0) * 256 + pl.col("protocol").fill_null(0)).cast(pl.UInt64)
    odd = pl.lit(0x9E3779B97F4A7C15, pl.UInt64)
    return known.with_columns(
        pair=(pl.lit(source["host"]) * odd + pl.lit(target["host"])) * odd + service,
        source=source["host"],
        target=target["host"],
        network=target["network"],
        from_home=source["home"],
        to_home=target["home"],
        unicast=source["unicast"] & target["unicast"],
    ).select(pl.col(name).cast(kind) for name, kind in CONTACTS.items())
