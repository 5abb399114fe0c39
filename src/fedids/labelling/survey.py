"""What the behaviours make of some logs: the flows of their findings, and what is ordinary there."""

from collections.abc import Iterable, Sequence

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection import limits
from fedids.detection.detector import Batch
from fedids.detection.detectors.behaviours import behaviours
from fedids.detection.history import TrafficHistory
from fedids.detection.incidents.severity import strength_of
from fedids.detection.ingest import ports
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.contacts import INBOUND, contacts_of
from fedids.detection.ingest.sensors import Sensors
from fedids.detection.usage import SERVICE
from fedids.flows import Flows
from fedids.flows.origins import sensor_of

PLACED = ("start", "src_ip", "dst_ip")
_FLOW = pl.struct("pair", "src_port", "start").hash().alias("flow")
_FOUND = pl.Schema({"flow": pl.UInt64(), "family": pl.Categorical(), "strength": pl.Float32()})
# Only their number gives these away. Taught as attacks, they make a model accuse every mail client.
_ORDINARY_ONE_BY_ONE = ("bulk-mail", "lateral-movement", "dns-volume")


class Survey:
    def __init__(self, batches: Iterable[Flows], home: Sequence[str] = ()) -> None:
        self._home, self._history = Home(home), TrafficHistory(None)
        self._sensors = Sensors(None, self._history)
        self._found = [pl.DataFrame(schema=_FOUND)]
        self._suspects: set[int] = set()
        for flows in batches:
            if all(name in flows.table for name in PLACED):
                contacts = contacts_of(flows.table.drop_nulls(PLACED), self._home, sensor_of(flows.source))
                self._history.add(self._sensors.with_directions(self._history.numbered(contacts)))
            if self._history.unreviewed >= BOUNDS.review:
                self._review()
        self._review()
        uses = self._history.usage.journal.table
        self._attacks, self._hosts = self._merged().drop("strength"), uses["source"].n_unique()
        self._services = uses.group_by(SERVICE).agg(
            users=pl.col("source").n_unique(),
            lasted=pl.col("last").max() - pl.col("first").min(),
            suspect=pl.col("suspect").any(),
        )
        del self._history, self._sensors, self._found

    def _merged(self) -> pl.DataFrame:
        """Each flow once, with the family of its strongest finding, in the order of `flow`."""
        found = pl.concat(self._found).sort(
            "flow", pl.col("family") != "unknown", "strength", maintain_order=True
        )
        return found.filter(pl.col("flow").ne_missing(pl.col("flow").shift(-1)))

    def _review(self) -> None:
        for recent in self._history.review():
            for finding in behaviours(Batch(recent=recent)):
                self._suspects.update(finding.flows["source"].unique())
                if finding.strength >= strength_of("medium"):
                    self._history.usage.suspect([finding.flows])
                    family = "unknown" if finding.detector in _ORDINARY_ONE_BY_ONE else finding.family
                    found = finding.flows.select(_FLOW, family=pl.lit(family), strength=finding.strength)
                    self._found.append(found.cast(_FOUND))
        # A finding comes again at each review. Merging only when the list has doubled keeps the work linear.
        if sum(map(len, self._found)) > 2 * len(self._found[0]):
            self._found = [self._merged()]
        self._history.evict()

    def judge(self, table: pl.DataFrame) -> pl.DataFrame:
        """For each flow, the `family` of its strong finding if it has one, and whether it is `ordinary`."""
        if not all(name in table for name in PLACED):
            return pl.DataFrame(
                {"family": [None] * table.height, "ordinary": False},
                {"family": pl.String, "ordinary": pl.Boolean},
            )
        ordinary = (
            (pl.col("users") > limits.SHARED_SERVICE[-1][0])
            | (pl.col("lasted") >= limits.ESTABLISHED_AFTER)
            | ports.HOUSEKEEPING
            | ~pl.col("unicast")
            | (INBOUND & pl.col("answered") & ~ports.LOGIN)
        )
        if self._hosts < limits.RARE_AMONG:  # among so few hosts, every service is rare
            ordinary |= ~ports.UNUSUAL | (pl.col("to_home") & pl.col("answered") & ~INBOUND)
        innocent = ~pl.col("source").is_in(pl.Series(list(self._suspects), dtype=pl.UInt64).implode())
        contacts = contacts_of(table, self._home, "").with_columns(_FLOW)
        near = self._attacks["flow"].search_sorted(contacts["flow"]).unique()
        attacks = self._attacks[near.filter(near < self._attacks.height)].cast({"family": pl.String})
        return (
            contacts.join(attacks, "flow", "left", maintain_order="left")
            .join(self._services, SERVICE, "left", maintain_order="left")
            .select(
                "family",
                ordinary=(innocent & ordinary & ~pl.col("suspect").fill_null(False)).fill_null(False),
            )
        )
