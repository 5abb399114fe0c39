"""The detector that reports the flows which the model takes for attacks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection.detector import Batch, Finding
from fedids.detection.incidents.families import KINDS
from fedids.detection.incidents.incident import Driver
from fedids.detection.incidents.severity import strength_of
from fedids.detection.ingest import ports
from fedids.detection.limits import FLOWS_TO_A_PEER, LEAST_STRENGTH
from fedids.detection.model.explanation import contributions, drivers
from fedids.detection.model.thresholds import CONFIDENT, EVEN_ODDS, LIKELY
from fedids.detection.peers import signs
from fedids.features.families import family_of
from fedids.models.scoring import Scored


def detect(batch: Batch) -> Iterator[Finding]:
    """Yield the flows that pass the model's thresholds, as a confident and a weak finding for each family."""
    scored, baseline = batch.scored, batch.baseline
    if scored is None:
        return
    thresholds = batch.calibration.thresholds if batch.calibration else {}
    families = np.array(["benign", *(family_of(name) or "other" for name in scored.classes[1:])])
    limits = np.array([np.inf, *(thresholds.get(family, EVEN_ODDS) for family in families[1:])], np.float32)
    rank = -np.log(scored.probabilities[:, 0] + np.float32(1e-37))
    flagged = np.flatnonzero((rank > limits[scored.predicted]) & ~batch.contacts["one_way"].to_numpy())
    flows = batch.contacts[flagged].with_columns(
        score=scored.score[flagged],
        rank=rank[flagged],
        family=pl.Series(families).gather(scored.predicted[flagged]),
    )

    view = scored.view

    def explain(table: pl.DataFrame) -> list[tuple[Driver, ...]]:
        assert baseline is not None
        return drivers(view.features, baseline(), table, contributions(view, baseline(), table))

    # The behaviours are left to report what a home host does outside, since they know what is ordinary here.
    # A botnet's controller is outside, so a flow to a home host does not go to one.
    kinds = pl.col("family")
    elsewhere = (pl.col("from_home") & ~pl.col("to_home") & kinds.is_in(["botnet", "scan"])) | (
        pl.col("to_home") & (kinds == "botnet")
    )
    # A connection that failed has the same shape whoever made it.
    elsewhere |= (kinds == "botnet") & pl.col("failed") & pl.col("src_ip").is_not_null()
    flows = flows.with_columns(weak=(pl.col("rank") <= CONFIDENT) | elsewhere, rationed=elsewhere)
    for (family, weak), own in flows.group_by("family", "weak", maintain_order=True):
        kind = KINDS[family]
        yield Finding(
            family=family,
            title=kind.title,
            text=f"that the model {'suspects of being' if weak else 'takes for'} {kind.title.lower()}",
            strength=0.0 if weak else strength_of(kind.severity),
            flows=own.drop("family", "weak"),
            detector="weak-classifier" if weak else "classifier",
            least_flows=FLOWS_TO_A_PEER,
            explain=explain,
        )


def lowered(finding: Finding, *, well_known: bool) -> Finding:
    """Return a model's finding at a lower strength, since its peer is well known or is ordinary here."""
    if well_known or finding.strength < 1:
        text = f"{finding.text}, though the service is a common one"
        return replace(finding, detector="common-classifier", strength=0.0, text=text)
    text = f"{finding.text}, though the service is in ordinary use here"
    strength = max(finding.strength - 1, LEAST_STRENGTH)
    return replace(finding, detector="lowered-classifier", strength=strength, text=text)


def confident_botnet_rows(scored: Scored, batch: np.ndarray, rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return those of the scored `rows` of the batch that the model confidently takes for a botnet's.

    A lower score is enough on an unusual TCP port, and for an unfamiliar peer that shows no identity.
    """
    botnet = np.array([family_of(name) == "botnet" for name in scored.classes])
    benign = scored.probabilities[:, 0]
    likely = np.flatnonzero(botnet[scored.predicted] & (benign < np.exp(-LIKELY)))
    rows = rows[likely]
    flags, protocols, bits = (batch[field][rows] for field in ("flags", "protocol", "signs"))
    unusual = (flags & ports.UNUSUAL > 0) & (protocols == ports.TCP)
    anonymous = (bits & signs.UNFAMILIAR > 0) & (bits & signs.ANONYMOUS > 0)
    return np.asarray(rows[(benign[likely] < np.exp(-CONFIDENT)) | unusual | anonymous])
