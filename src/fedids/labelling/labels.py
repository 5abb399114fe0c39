"""Labels flows by a survey of their logs. A label that people gave is never changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection.incidents.incident import PEERS, Incident
from fedids.features.families import MODEL_LABELLED
from fedids.flows import Flows, ReadOptions

if TYPE_CHECKING:
    from fedids.labelling.survey import Survey

_UNMATCHED = "\0unmatched"
# A host gives at most this many rows of one family, and of benign traffic.
_ATTACKS_A_HOST, _BENIGN_A_HOST = 400, 600

Read = Callable[[ReadOptions], Iterable[Flows]]


def refuse_under_privacy(self_labels: bool | None, alert_labels: bool, most_rows: int | None) -> None:
    """Refuse the options under which one row could change others, since epsilon does not cover that."""
    for wanted, name in ((self_labels, "self_labels"), (alert_labels, "alert_labels")):
        if wanted:
            raise FedidsError(
                f"{name} cannot be used with differential privacy: one flow could change the labels of "
                "thousands, which epsilon does not cover. Use labels of your own, or train without epsilon."
            )
    if most_rows:
        raise FedidsError(
            "most_rows cannot be used with differential privacy: one flow could change which others are in "
            "the sample, which epsilon does not cover. Give the site fewer logs instead."
        )


def with_doubt_unlabelled(read: Read, options: ReadOptions, home: Sequence[str] = ()) -> Iterator[Flows]:
    """Yield the flows. One that no ticket or alert matches is benign, but unlabelled if it is part of a
    strong finding.
    """
    from fedids.labelling.survey import Survey  # It imports the detector, which most trainings do without.

    survey, label = Survey(read(replace(options, unmatched=_UNMATCHED, quiet=True)), home), pl.col("label")
    for flows in read(replace(options, unmatched=_UNMATCHED)):
        benign = pl.when(survey.judge(flows.table)["family"].is_null()).then(pl.lit(options.unmatched))
        yield replace(
            flows,
            table=flows.table.with_columns(label=pl.when(label == _UNMATCHED).then(benign).otherwise(label)),
        )


def self_labelled(table: pl.DataFrame, survey: "Survey", dismissed: Sequence[Incident] = ()) -> pl.DataFrame:
    """Label the unlabelled flows of strong findings as attacks, and ordinary flows as benign.

    Where the logs have names, the table also gains the input that says whether a flow's peer is doubtful. A
    host's traffic with the peers of a `dismissed` incident is no attack, on any day.
    """
    judged = survey.judge(table)
    family = pl.lit(judged["family"].replace("unknown", None))
    if dismissed and judged["family"].count():
        pairs = [f"{one.host} {peer}" for one in dismissed for peer in one.peers]
        # An incident lists only its busiest peers, so one with many stands for all of its family.
        wide = [f"{one.host} {one.family}" for one in dismissed if len(one.peers) >= PEERS]
        cleared = pl.format("{} {}", "src_ip", "dst_ip").is_in(pairs) | pl.format(
            "{} {}", "src_ip", family
        ).is_in(wide)
        family = pl.when(~cleared).then(family)
    own = pl.coalesce(family, pl.when(judged["ordinary"]).then(pl.lit("benign")))
    given = pl.col("label") if "label" in table else pl.lit(None, pl.String)
    return survey.doubtful_peers.extend(table).with_columns(
        pl.coalesce(given, own).alias("label"), (given.is_null() & own.is_not_null()).alias(MODEL_LABELLED)
    )


def balanced(table: pl.DataFrame) -> pl.DataFrame:
    """Remove the self-labels beyond each host's share, so that no one host or flood outweighs the others.

    A host's share is spread over its ports and peers, and over time. In an attack on one peer it favours the
    first flows, since those are what another site has to recognise.
    """
    if not table[MODEL_LABELLED].any():
        return table
    port = pl.col("dst_port") if "dst_port" in table else pl.lit(0)
    rows = (
        table.select("src_ip", "dst_ip", "label", MODEL_LABELLED, port=port)
        .with_row_index()
        .filter(MODEL_LABELLED)
    )
    # Multiples of the golden ratio spread evenly, whatever number of them is taken.
    lot, benign = (pl.col("index") * 0.6180339887498949) % 1, pl.col("label") == "benign"

    def turn(*group: str) -> pl.Expr:
        return pl.col("turn").rank("ordinal").over(group)

    # Forged sources are many, so the flows of one family to one target share a host's allowance too.
    most = pl.when(benign).then(_BENIGN_A_HOST).otherwise(_ATTACKS_A_HOST)
    place = pl.col("index").rank().over("src_ip", "label", "port", "dst_ip")
    kept = (
        rows.with_columns(turn=lot * pl.when(benign).then(1).otherwise(place))
        .with_columns(turn=turn("src_ip", "label", "port", "dst_ip") + lot)
        .with_columns(turn=turn("src_ip", "label", "port") + lot)
        .with_columns(turn=turn("src_ip", "label") + lot)
        .filter(pl.col("turn") < most + 1)
        .filter(benign | (turn("dst_ip", "label") <= most))
    )
    dropped = pl.col(MODEL_LABELLED) & ~pl.int_range(pl.len()).is_in(kept["index"].cast(pl.Int64).implode())
    return table.with_columns(
        pl.when(~dropped).then("label").alias("label"), pl.col(MODEL_LABELLED) & ~dropped
    )
