"""Labels any sensor's flows from signature alerts.

Rules fire on only a few flows of an attack, and the rest must not be taught as benign. So an alert also
labels nearby flows of its host and peer, or marks them as unknown.
"""

from datetime import timedelta

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.record import FAILED_STATES

_NEAR, _SAME_ATTACK, _SAME_INFECTION = timedelta(minutes=10), timedelta(hours=1), timedelta(days=1)
_SCAN = pl.col("label").str.contains(r"(?i)\bscan\b|sweep")
_INFECTION = pl.col("label").str.contains(r"(?i)malware|trojan|botnet|command and control|\b(cnc|c2)\b")
_FAILED = pl.col("state").is_in(FAILED_STATES)
_DNS = 53
_FLOW = {
    "start": "time",
    "src_ip": "client",
    "dst_ip": "server",
    "src_port": "client_port",
    "dst_port": "port",
}
_DOUBT = "unknown"


class AlertLabels:
    def __init__(self, alerts: pl.DataFrame) -> None:
        self._alerts = alerts.sort(pl.col("label").is_null(), "severity", "label", nulls_last=True)
        attacks = self._alerts.drop_nulls("label")
        # An alert on a DNS query must not label the host's other queries to the same resolver.
        direct = attacks.remove(port=_DNS)
        to_anyone = direct.filter(pl.col("server").is_null())
        doubt = pl.lit(_DOUBT).alias("label")
        # Each rule has some alerts, the columns that a flow must share with one, and the greatest distance in
        # time. The first rule that matches a flow labels it.
        self._rules = [
            (attacks, ("client", "server", "client_port", "port"), _NEAR),
            (direct.filter(_INFECTION), ("client", "server", "port"), _SAME_INFECTION),
            (direct, ("client", "server", "port"), _NEAR),
            (direct.filter(_SCAN), ("client", "server"), _SAME_ATTACK),
            (direct.filter(_SCAN).with_columns(failed=True), ("client", "failed"), _SAME_ATTACK),
            (to_anyone, ("client", "port"), _SAME_ATTACK),
            (attacks.filter(_INFECTION).with_columns(doubt), ("client",), _SAME_INFECTION),
            (attacks.with_columns(doubt), ("client",), _SAME_ATTACK),
            (self._alerts.remove("routine").with_columns(doubt), ("client", "server"), _SAME_ATTACK),
            (self._alerts.with_columns(doubt), ("client", "server", "client_port", "port"), _NEAR),
        ]

    def apply(self, table: pl.DataFrame, source: str, unmatched: str) -> pl.DataFrame:
        if lacking := [name for name in ("start", "src_ip", "dst_ip") if name not in table]:
            raise FedidsError(
                f"{source} has no {', '.join(lacking)}, so no alert can be joined to its flows."
            )
        flows = table.select(
            *(
                (pl.col(old) if old in table else pl.lit(None, pl.Int32)).alias(new)
                for old, new in _FLOW.items()
            ),
            uid="uid" if "uid" in table else pl.lit(None, pl.String),
            failed=_FAILED if "state" in table else pl.lit(False),
        ).with_row_index()
        own = flows.join(
            self._alerts.unique("uid", keep="first").select("uid", "label", alerted=True),
            "uid",
            "left",
            maintain_order="left",
        )
        timed = flows.drop_nulls("time").sort("time")
        swapped = timed.rename(
            {"client": "server", "server": "client", "client_port": "port", "port": "client_port"}
        )
        found = [own["label"]]
        for alerts, keys, reach in self._rules:
            # A sensor that missed a connection's first packet may take its server for its client.
            for side in (timed, swapped) if "port" in keys and "server" in keys else (timed,):
                found.append(_nearest(side, alerts, keys, reach, table.height))
        alerted = pl.when(own["alerted"] | flows["time"].is_null()).then(pl.lit(_DOUBT))
        label = pl.select(pl.coalesce(*found, alerted, pl.lit(unmatched)).replace(_DOUBT, None)).to_series()
        return table.with_columns(label=label)


def _nearest(
    flows: pl.DataFrame, alerts: pl.DataFrame, keys: tuple[str, ...], reach: timedelta, height: int
) -> pl.Series:
    """Return, for each row of the table, the label of the nearest alert in time that has the same `keys`."""
    alerts = (
        alerts.select(*keys, "time", "label").drop_nulls().unique([*keys, "time"], keep="first").sort("time")
    )
    found = flows.join_asof(
        alerts, on="time", by=keys, strategy="nearest", tolerance=reach, check_sortedness=False
    )
    return pl.repeat(None, height, dtype=pl.String, eager=True).scatter(found["index"], found["label"])
