"""Warns when a sensor's values cannot mean what they did in a model's training data.

A profile holds only names, so that it tells nothing of a site's traffic.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from fedids.flows import Flows

Profile = Mapping[str, Sequence[str]]
"""`editions` lists the variants of the tools that wrote the training data.

`binary` lists the columns that held only 0 and 1.
"""

_ENOUGH_ROWS = 50
# A sensor's fault shows at once. Later rows are not looked at, so they cost nothing.
_MOST_ROWS = 100_000
_SHARE_ABOVE_ONE = 0.2
_NAMED = 3


class Profiler:
    """Gathers the profile of training data, which a model keeps in its note `profile`."""

    def __init__(self) -> None:
        self._variants: set[str] = set()
        self._binary: dict[str, bool] = {}

    def add(self, flows: Flows) -> None:
        self._variants.update(_variants(flows))
        for values in flows.table:
            if "." in values.name and values.dtype.is_float() and not values.name.startswith("host."):
                self._binary[values.name] = (
                    self._binary.get(values.name, True) and values.is_in([0.0, 1.0]).all()
                )

    @property
    def profile(self) -> Profile:
        return {"editions": sorted(self._variants), "binary": sorted(filter(self._binary.get, self._binary))}


class SensorCheck:
    """Takes batches in order, and gives each warning once."""

    def __init__(self, profile: Profile | None = None) -> None:
        self._profile = profile or {}
        self._counts: dict[str, Counter[str]] = {}
        self._given: set[str] = set()

    def warnings(self, flows: Flows) -> list[str]:
        counts = self._counts.setdefault(flows.format, Counter())
        found = self._other_variant(flows)
        if flows.table.height and counts["rows"] < _MOST_ROWS:
            counts["rows"] += flows.table.height
            found |= _zero_durations(flows.table, counts) | self._no_longer_binary(flows.table, counts)
        new = [
            f"{flows.source}: {message}" for subject, message in found.items() if subject not in self._given
        ]
        self._given.update(found)
        return new

    def _other_variant(self, flows: Flows) -> dict[str, str]:
        trained = self._profile.get("editions", ())
        return {
            variant: f"its header is that of {variant}, and the model was trained on "
            f"{' and '.join(trained)}. Builds compute their columns differently, so scores are unreliable."
            for variant in _variants(flows)
            if trained and variant not in trained
        }

    def _no_longer_binary(self, table: pl.DataFrame, counts: Counter[str]) -> dict[str, str]:
        columns = [table[name] for name in self._profile.get("binary", ()) if name in table]
        above = [values.filter(values > 1) for values in columns if values.dtype.is_float()]
        counts.update({values.name: len(values) for values in above})
        least = _SHARE_ABOVE_ONE * max(counts["rows"], _ENOUGH_ROWS)
        odd = [f"{v.name} is {v.sort()[len(v) // 2]:g}" for v in above if len(v) and counts[v.name] > least]
        listed = ", ".join(odd[:_NAMED]) + (f" (and {len(odd) - _NAMED} more)" if odd[_NAMED:] else "")
        message = (
            f"{listed} here, and was only 0 or 1 in training. This sensor seems to compute it differently, "
            "so the scores are unreliable."
        )
        return {"binary": message} if odd else {}


def _zero_durations(table: pl.DataFrame, counts: Counter[str]) -> dict[str, str]:
    """Warn if all durations are zero.

    An exchange of several packets takes time, which even a coarse clock shows.
    """
    if not {"duration", "src_packets"} <= set(table.columns):
        return {}
    counts["lasting"] += int((table["duration"] > 0).sum())
    counts["exchanges"] += table.filter(pl.col("duration") == 0, pl.col("src_packets") > 2).height
    message = (
        f"all {counts['rows']:,} durations are 0, even in flows of many packets. If the exporter leaves out "
        "the times of the first and last packet, add them to its template: scores depend on them."
    )
    return {"durations": message} if counts["exchanges"] >= _ENOUGH_ROWS and not counts["lasting"] else {}


def _variants(flows: Flows) -> list[str]:
    return flows.variant.split("+") if flows.variant else []
