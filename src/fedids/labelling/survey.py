"""What the behaviours make of some logs: the flows of their findings, and what is ordinary there."""

from collections.abc import Iterable, Sequence

import polars as pl

from fedids.detection import limits, ports
from fedids.detection.addresses import Home
from fedids.detection.contacts import CONTACTS, INBOUND, contacts_of
from fedids.detection.detector import Batch
from fedids.detection.detectors.behaviours import behaviours
from fedids.detection.history import REVIEW_ROWS, TrafficHistory
from fedids.detection.sensors import Sensors, sensor_of
from fedids.detection.severity import strength_of
from fedids.detection.usage import SERVICE
from fedids.flows import Flows

PLACED = ("start", "src_ip", "dst_ip")
_FLOW = pl.struct("pair", "src_port", "start").hash().alias("flow")
# Only their number gives these away. Taught as attacks, they make a model accuse every mail client.
_ORDINARY_ONE_BY_ONE = ("bulk-mail", "lateral-movement", "dns-volume")


class Survey:
    def __init__(self, batches: Iterable[Flows], home: Sequence[str] = ()) -> None:
        self._home, self._history = Home(home), TrafficHistory(None)
        self._sensors = Sensors(None, self._history)
        self._found = [pl.DataFrame(schema=CONTACTS).select(_FLOW, family=pl.lit(""), strength=0.0)]
        self._suspects: set[int] = set()
        for flows in batches:
            if all(name in flows.table for name in PLACED):
                contacts = contacts_of(flows.table.drop_nulls(PLACED), self._home, sensor_of(flows.source))
                self._history.add(self._sensors.with_directions(self._history.numbered(contacts)))
            if self._history.unreviewed >= REVIEW_ROWS:
                self._review()
        self._review()
        found = pl.concat(self._found).sort(pl.col("family") != "unknown", "strength")
        self._attacks = found.unique("flow", keep="last").drop("strength")

    def _review(self) -> None:
        for recent in self._history.review():
            for finding in behaviours(Batch(recent=recent)):
                self._suspects.update(finding.flows["source"].unique())
                if finding.strength >= strength_of("medium"):
                    self._history.usage.suspect([finding.flows])
                    family = "unknown" if finding.detector in _ORDINARY_ONE_BY_ONE else finding.family
                    strength = pl.lit(finding.strength, pl.Float64)
                    self._found.append(finding.flows.select(_FLOW, family=pl.lit(family), strength=strength))
        self._history.forget()

    def judge(self, table: pl.DataFrame) -> pl.DataFrame:
        """For each flow, the `family` of its strong finding if it has one, and whether it is `ordinary`."""
        if not all(name in table for name in PLACED):
            return pl.DataFrame(
                {"family": [None] * table.height, "ordinary": False},
                {"family": pl.String, "ordinary": pl.Boolean},
            )
        uses = self._history.usage.journal.table
        services = uses.group_by(SERVICE).agg(
            users=pl.col("source").n_unique(),
            lasted=pl.col("last").max() - pl.col("first").min(),
            suspect=pl.col("suspect").any(),
        )
        ordinary = (
            (pl.col("users") > limits.SHARED_SERVICE[-1][0])
            | (pl.col("lasted") >= limits.ESTABLISHED_AFTER)
            | ports.HOUSEKEEPING
            | ~pl.col("unicast")
            | (INBOUND & pl.col("answered") & ~ports.LOGIN)
        )
        if uses["source"].n_unique() < limits.RARE_AMONG:  # among so few hosts, every service is rare
            ordinary |= ~ports.UNUSUAL | (pl.col("to_home") & pl.col("answered") & ~INBOUND)
        innocent = ~pl.col("source").is_in(pl.Series(list(self._suspects), dtype=pl.UInt64).implode())
        return (
            contacts_of(table, self._home, "")
            .with_columns(_FLOW)
            .join(self._attacks, "flow", "left", maintain_order="left")
            .join(services, SERVICE, "left", maintain_order="left")
            .select(
                "family",
                ordinary=(innocent & ordinary & ~pl.col("suspect").fill_null(False)).fill_null(False),
            )
        )
