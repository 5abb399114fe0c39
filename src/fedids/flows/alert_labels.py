"""Labels for a Suricata log's flows, from the alerts that share their `flow_id`."""

from collections.abc import Iterable

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.shape import Header

_EVENTS = JsonLines(Header({}), {}).expecting(
    ["event_type", "flow_id", "alert.signature", "alert.category", "alert.severity"]
)
# Rules of these classes report oddities and policy, and say nothing on whether a flow is an attack.
_INFORMATIVE = ["Not Suspicious Traffic", "Unknown Traffic", "Generic Protocol Command Decode"]


class AlertLabels:
    """A flow takes the name of its most severe alert, and one without alerts is benign."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        alerts = [_alerts(b"")]
        alerts += [_alerts(chunk.removesuffix(b"\n") + b"\n") for chunk in chunks if b'"alert"' in chunk]
        self._labels = _most_severe(pl.concat(alerts)).select("uid", "label", alerted=True)

    def __len__(self) -> int:
        return self._labels.height

    def apply(self, table: pl.DataFrame, format: str, source: str) -> pl.DataFrame:
        if format != "suricata":
            raise FedidsError(f"{source}: labels from alerts need Suricata's EVE log, and this is {format}.")
        found = table.select("uid").join(self._labels, on="uid", how="left", maintain_order="left")
        label = pl.when("alerted").then("label").otherwise(pl.lit("benign"))
        return table.with_columns(found.select(label))


def _alerts(chunk: bytes) -> pl.DataFrame:
    category = pl.col("alert_category").fill_null("")
    label = pl.format("alert: {} ({})", pl.col("alert_signature").fill_null(""), category)
    events = _EVENTS.cut(chunk).table.filter(pl.col("event_type") == "alert")
    return _most_severe(
        events.select(
            uid="flow_id",
            label=pl.when(~category.is_in(_INFORMATIVE)).then(label.str.strip_suffix(" ()")),
            severity=pl.col("alert_severity").cast(pl.Int32, strict=False),
        )
    )


def _most_severe(alerts: pl.DataFrame) -> pl.DataFrame:
    ranked = alerts.drop_nulls("uid").sort(pl.col("label").is_null(), "severity", "label", nulls_last=True)
    return ranked.unique("uid", keep="first")
