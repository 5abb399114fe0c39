"""Finding the few features that drove a flow's score, and putting their values beside the normal ones."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import islice

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection.incidents.incident import Driver
from fedids.detection.model.baseline import Baseline, values_of
from fedids.features import context
from fedids.features.inputs import Feature, Floats, encode, features_of
from fedids.models.folded import FoldedMlp
from fedids.models.model import View
from fedids.models.trees import revised

_DRIVERS = 3
_LEAST_SHARE, _COMMON = 0.05, 0.2
_PROTOCOLS = {"1": "ICMP", "6": "TCP", "17": "UDP", "58": "ICMPv6"}
_FLOWS_A_PASS = 256
DESCRIPTIONS = {
    "duration": "duration in seconds",
    "src_packets": "packets sent",
    "dst_packets": "packets received",
    "src_bytes": "bytes sent",
    "dst_bytes": "bytes received",
    "protocol": "protocol",
    "dst_port": "destination port",
    "service": "kind of port",
    "state": "connection state",
    **context.DESCRIPTIONS,
    context.DOUBTFUL_PEER: "doubt about the peer from its name, lookup or certificate, 0 or 1",
}
_FIELDS = {
    "service": "application protocol",
    "app_proto": "application protocol",
    "conn_state": "how the connection ended",
    "state": "how the connection ended",
    "history": "order of TCP flags",
    "orig_bytes": "payload bytes sent",
    "resp_bytes": "payload bytes received",
    "missed_bytes": "bytes that the sensor missed",
}
_KIND_OF_PORT = next(f for f in features_of(pl.DataFrame({"dst_port": [0]})) if f.name == "service")


def contributions(view: View, normal: Baseline, table: pl.DataFrame) -> Floats:
    """Return what each feature adds to the classifier's log-odds of an attack, as [rows, features].

    It is the mean of two effects: of making that feature ordinary in this flow, and of giving it this flow's
    value in an ordinary flow. The first alone would miss evidence that several features repeat.
    """
    count = len(view.features)
    alone = np.eye(count, dtype=bool)
    own = np.vstack([alone, ~alone, np.ones(count, bool), np.zeros(count, bool)])
    typical, parts = normal.typical(view.features), []
    for flows in table.iter_slices(_FLOWS_A_PASS):
        odds = _log_odds(view, flows, typical, own).reshape(flows.height, -1)
        only, without, flow, ordinary = np.split(odds, [count, 2 * count, -1], axis=1)
        parts.append((only - ordinary + flow - without) / 2)
    return np.concatenate(parts)


def _log_odds(view: View, flows: pl.DataFrame, typical: Floats, own: NDArray[np.bool_]) -> Floats:
    """Return the log-odds of each flow's mixtures with the typical flow, which keep their `own` features."""

    def encoded(rows: NDArray[np.intp]) -> Floats:
        inputs = np.repeat(own, [feature.width for feature in view.features], axis=1)
        return np.where(inputs[rows % len(own)], encode(view.features, flows)[rows // len(own)], typical)

    if FoldedMlp.fits(view):
        probabilities = FoldedMlp.of(view).mixed_probabilities(flows, typical, own)
    else:
        network, rows = view.predictor.architecture, np.arange(flows.height * len(own))
        # A network that reads a host's recent flows is asked about a host that repeats this one.
        sequences = rows[:, np.newaxis].repeat(network.steps, 1) if network.reads_sequences else None
        probabilities = view.probabilities(view.scaling.apply(np.asfortranarray(encoded(rows))), sequences)
    probabilities = revised(probabilities, view.trees, encoded) + np.float32(1e-37)
    return np.asarray(np.log(probabilities[:, 1:].sum(axis=1)) - np.log(probabilities[:, 0]))


def drivers(
    features: Sequence[Feature], normal: Baseline, table: pl.DataFrame, weights: Floats
) -> list[tuple[Driver, ...]]:
    """Describe for each row the features with the greatest `weights`, which are [rows, features]."""
    ranked = np.argsort(-weights, axis=1, kind="stable")[:, : 4 * _DRIVERS]
    ordered = np.take_along_axis(weights, ranked, axis=1)
    strong = (ordered > np.maximum(ordered[:, :1], 0) * _LEAST_SHARE).sum(axis=1)

    @cache
    def values(at: int) -> list[float | str | None]:
        return values_of(features[at], table).to_list()

    @cache
    def driver(at: int, value: float | str | None) -> Driver | None:
        # A value inside its normal range tells an analyst nothing.
        return None if _usual(features[at], value, normal) else _driver(features[at], value, normal)

    return [
        tuple(islice(filter(None, (driver(at, values(at)[row]) for at in order[:count])), _DRIVERS))
        for row, (order, count) in enumerate(zip(ranked.tolist(), strong.tolist(), strict=True))
    ]


def _usual(feature: Feature, value: float | str | None, normal: Baseline) -> bool:
    if isinstance(value, str):
        return normal.shares.get(feature.name, {}).get(value, 0) >= _COMMON
    if feature.name == "dst_port":
        return value is None or _usual(_KIND_OF_PORT, _kind_of_port(value), normal)
    usual_range = normal.ranges.get(feature.name)
    return value is None or (usual_range is not None and usual_range.low <= value <= usual_range.high)


def _driver(feature: Feature, value: float | str | None, normal: Baseline) -> Driver:
    usual = "not known yet"
    if feature.name == "dst_port":  # ports are names, and lie in no range
        usual = _driver(_KIND_OF_PORT, _kind_of_port(value), normal).normal
    elif usual_range := normal.ranges.get(feature.name):
        usual = " to ".join(
            dict.fromkeys(_text(feature, edge) for edge in (usual_range.low, usual_range.high))
        )
    elif shares := normal.shares.get(feature.name):
        commonest = max(shares, key=shares.__getitem__)
        usual = f"{_text(feature, commonest)} in {shares[commonest]:.0%} of flows"
        if isinstance(value, str) and value != commonest:
            usual += f", this in {shares.get(value, 0):.1%}"
    return Driver(feature.name, describe(feature.name), _text(feature, value), usual)


def describe(feature: str) -> str:
    """Put a feature's name into words. A field that has none here is named as its sensor's."""
    sensor, _, field = feature.rpartition(".")
    words = DESCRIPTIONS.get(feature) or _FIELDS.get(field)
    return words or f'the {sensor} field "{field.replace("_", " ")}"'


@lru_cache(maxsize=4096)
def _kind_of_port(port: float | str | None) -> str | None:
    kind = values_of(_KIND_OF_PORT, pl.DataFrame({"dst_port": [port]}).cast(pl.Int32))[0]
    return str(kind) if kind else None


def _text(feature: Feature, value: float | str | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return _PROTOCOLS[value] if feature.name == "protocol" else value[:64]
    if feature.name == "dst_port":
        return f"{value:.0f}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
