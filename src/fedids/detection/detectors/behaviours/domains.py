"""The domain that a looked-up name belongs to."""

import polars as pl

from fedids.detection.traffic import Traffic

# Two labels, or three under a country's registries such as co.uk and com.br.
_DOMAIN = r"([^.]+\.(?:(?:ac|co|com|edu|go|gob|gov|ne|net|or|org)\.[a-z]{2}|[^.]+))$"
_NEVER_PUBLIC = r"\.(arpa|local|localdomain|lan|home|internal|corp)$"


def public_lookups(traffic: Traffic) -> pl.DataFrame:
    """With each name's `domain`. The resolver that was asked is left out, as it is not to blame."""
    return (
        traffic.lookups.remove(pl.col("name").str.contains(_NEVER_PUBLIC))
        .with_columns(domain=pl.col("name").str.extract(_DOMAIN), dst_ip=pl.lit(None, pl.String))
        .drop_nulls("domain")
    )


def own_lookups(lookups: pl.DataFrame, traffic: Traffic) -> pl.DataFrame:
    """Less those that a resolver passed on for a client that the sensor also sees."""
    resolver = pl.col("source").is_in(pl.Series(list(traffic.resolvers), dtype=pl.UInt64).implode())
    return lookups.remove(resolver & (~resolver).any().over("domain"))
