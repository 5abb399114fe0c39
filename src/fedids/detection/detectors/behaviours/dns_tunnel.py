"""Data carried in DNS: many long names, all different, under one domain."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, summarised
from fedids.detection.detectors.behaviours.domains import own_lookups, public_lookups
from fedids.detection.traffic import Traffic

_TUNNEL = ("source", "domain")
_NAME = pl.col("name")


def find(traffic: Traffic) -> Iterator[Finding]:
    if traffic.all_lookups.is_empty():
        return
    lookups = own_lookups(public_lookups(traffic), traffic)
    lookups = lookups.with_columns(
        users=pl.col("source").n_unique().over("domain") - 1,
        carried=_NAME.str.len_bytes() - pl.col("domain").str.len_bytes() - 1,
    ).filter(pl.col("carried") >= limits.TUNNEL_CHARACTERS)
    tunnels = summarised(
        lookups,
        _TUNNEL,
        limits.TUNNEL_NAMES,
        names=_NAME.n_unique(),
        characters=pl.col("carried").filter(_NAME.is_first_distinct()).sum(),
        users=pl.col("users").first(),
    )
    # A content network's long names are asked for again and again. A tunnel's are each used once.
    tunnels = tunnels.filter(pl.col("names") >= limits.TUNNEL_NAMES, 3 * pl.col("names") >= pl.col("flows"))
    for row, flows in each(tunnels, lookups, _TUNNEL):
        # Virus scanners look up files' checksums this way, but on every host.
        strength = (1.5 + 0.5 * (row["names"] >= limits.LARGE_TUNNEL)) * limits.step(
            row["users"], limits.SHARED_SERVICE, 1.0
        )
        text = (
            f"looked up {row['names']:,} different long names under {row['domain']} in "
            f"{wording.span(row['span'])}, which carried {wording.size(row['characters'])}, "
            f"such as {flows['name'][0][:100]}"
        )
        yield Finding(
            "infiltration",
            "DNS tunnel",
            text,
            strength,
            flows,
            name=row["domain"],
            users=row["users"],
            numbers={"names": row["names"]},
        )
