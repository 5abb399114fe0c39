"""Fitting a model's thresholds to a budget of incidents a day, from a site's unlabelled logs.

The logs need not be clean, for three reasons:
- The budget trims weak findings and never strong ones, so an attack in the logs cannot hide the next.
- Each family has its own threshold, so constant scanning cannot silence the rest.
- Normal ranges come from unflagged flows, which are sampled evenly over sources and time.

Behaviours need no calibration.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection import intake, limits
from fedids.detection.detector import Batch
from fedids.detection.detectors import BUILT_IN_COLUMNS, DETECTORS, findings_in
from fedids.detection.incidents.families import ANOMALY
from fedids.detection.incidents.periods import PERIOD, PERIODS_A_DAY, PERIODS_AN_HOUR
from fedids.detection.incidents.recording.grouping import Grouper
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.pieces import pieces_of
from fedids.detection.ingest.reading import merged_logs
from fedids.detection.ingest.tenants import Tenants
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.sampling import Sampler, detached
from fedids.detection.model.thresholds import EVEN_ODDS, Calibration, highest_threshold
from fedids.detection.settings import Settings, settings_from
from fedids.detection.summaries import Summaries
from fedids.features.inputs import Feature
from fedids.flows import Flows, ReadOptions, stream_flows
from fedids.flows.reading import Paths
from fedids.models.model import Model
from fedids.models.scoring import Scorer, read_ahead, reading_options

# An anomaly is weaker evidence than a known attack, so it never gets more of the budget than this.
_ANOMALY_SHARE = 1 / 3
# A flow that scores less is barely outside the normal ranges, however much budget is left.
_LEAST_ANOMALY = 4.0
# Nor is a flow an anomaly unless it outscores this share of ordinary ones. Without that, one host that is
# always a little odd would fit the budget as one endless incident, and leave the threshold at its lowest.
_ORDINARY_SHARE = 0.99
_BUCKETS_PER_FAMILY = 200_000
_SAMPLED_DAYS = 14
_COLUMNS = (*BUILT_IN_COLUMNS, "start", "end", "answered")


class _LogReading:
    """One pass over the logs. It yields their flows, measures their time, and keeps the strongest buckets."""

    def __init__(
        self,
        model: Model,
        paths: Paths,
        options: ReadOptions | None,
        home: Sequence[str],
        settings: Settings | None = None,
    ) -> None:
        self._tenants, self._settings = Tenants(Home(home), settings), settings
        if settings and settings.tenants:  # only then is a row's sensor read
            options = replace(options or ReadOptions(), activity=True)
        self._paths, self._options = paths, reading_options(model, options)
        self._scorer = Scorer(model)
        self._periods: set[int] = set()
        self._buckets = pl.DataFrame()
        self.flows = 0

    def __iter__(self) -> Iterator[Batch]:
        """Yield the flows as the engine would give them to its detectors."""
        summaries = Summaries(knowledge=self._settings.lists.knowledge() if self._settings else None)
        knowledge = summaries.knowledge if self._scorer.model.reads_peers else None
        for group in self._groups():
            pieces = [
                piece for flows in group for piece in pieces_of(_timed(flows), self._tenants, knowledge)
            ]
            if not pieces:
                continue
            events = intake.normalised(pieces, summaries)
            if knowledge:
                summaries.identify(pieces, events)
            for piece in pieces:
                if piece.flows and piece.table.height:
                    self.flows += piece.table.height
                    self._periods.update((piece.table["start"].dt.epoch("s") // PERIOD).unique())
                    intake.add_context(piece, events, self._scorer.context)
                    scored = self._scorer.score_in_context(replace(piece.flows, table=piece.whole()))
                    batch = intake.for_detectors(piece, events, 0, scored, _COLUMNS)
                    if tenant := piece.tenancy.name:  # incidents are counted by their hosts' addresses
                        ends = pl.col("src_ip", "dst_ip") + f" {tenant}"
                        batch = replace(batch, contacts=batch.contacts.with_columns(ends))
                    yield batch
            summaries.evict()
        if not self.flows:
            raise FedidsError(
                "no flow in these logs has a date and time, so incidents a day cannot be counted"
            )

    def _groups(self) -> Iterator[list[Flows]]:
        """Yield groups of batches. The logs are merged by time only if the model reads the peers' names."""
        if not self._scorer.model.reads_peers:
            yield from ([flows] for flows in read_ahead(stream_flows(self._paths, self._options)))
            return
        with merged_logs(self._paths, self._options) as groups:
            yield from groups

    @property
    def days(self) -> float:
        """The time that the sensor was running. A pause of over an hour, or a stray date, adds nothing."""
        steps = np.diff(sorted(self._periods))
        return float(1 + np.where(steps <= PERIODS_AN_HOUR, steps, 1).sum()) / PERIODS_A_DAY

    def keep(self, batch: Batch, calibration: Calibration | None) -> None:
        buckets = pl.concat([self._buckets, detached(_buckets_of(batch, calibration))], how="diagonal")
        place = pl.col("rank").rank("ordinal", descending=True).over("family")
        self._buckets = (
            buckets.filter(place <= _BUCKETS_PER_FAMILY) if buckets.height > _BUCKETS_PER_FAMILY else buckets
        )

    def buckets(self) -> dict[str, pl.DataFrame]:
        """Return each family's buckets, in order of arrival."""
        groups = self._buckets.group_by("family") if self._buckets.height else ()
        return {str(family): buckets for (family,), buckets in groups}


def _timed(flows: Flows) -> Flows:
    if "start" in flows.table:
        return replace(flows, table=flows.table.drop_nulls("start"))
    if flows.table.height:
        raise FedidsError(
            f"{flows.source}: {flows.format} flows have no times, so incidents a day cannot be "
            "counted. Use a sensor's own logs."
        )
    return flows


def _buckets_of(batch: Batch, calibration: Calibration | None) -> pl.DataFrame:
    """Group the model's findings into buckets: the flows of one source and kind in the same periods.

    A bucket's row has the arguments of `Grouper.place`, and its highest `rank`.
    """
    findings = findings_in(replace(batch, calibration=calibration), DETECTORS.built_in)
    if not findings:
        return pl.DataFrame()
    flows = pl.concat(
        one.flows.drop("rationed", strict=False).with_columns(
            pl.col("rank").cast(pl.Float32), family=pl.lit(one.family), strong=one.strength >= limits.STRONG
        )
        for one in findings
    )
    real = pl.col("from_home").any() & (pl.col("answered").any() | (pl.len() >= limits.REAL_SOURCE))
    began, period = ((pl.col(time) // PERIOD).cast(pl.Int64) for time in ("start", "end"))
    return (
        flows.sort("serial")
        .group_by("family", "src_ip", "strong", began=began, period=period, maintain_order=True)
        .agg(
            pl.col("rank").max(),
            peer=pl.col("dst_ip").first(),
            grouping=pl.when(real).then(pl.lit("own")).otherwise(pl.lit("usual")),
        )
        .select("family", "src_ip", "peer", "began", "period", "grouping", "strong", "rank")
    )


def calibrate(
    model: Model,
    paths: Paths,
    incidents_per_day: float = 10.0,
    options: ReadOptions | None = None,
    home: Sequence[str] = (),
    settings: Settings | Path | str | None = None,
) -> Model:
    """Return the model with thresholds that give that many incidents a day on these logs.

    Strong findings are never trimmed, so there may be more.
    """
    if not 0 < incidents_per_day < math.inf:
        raise FedidsError(f"incidents a day must be a number above zero, not {incidents_per_day:g}")
    if "-" in map(str, [paths] if isinstance(paths, str | Path) else paths):
        raise FedidsError("calibration reads its logs more than once, so name files and not standard input")

    settings = None if settings is None else settings_from(settings)
    first = _LogReading(model, paths, options, home, settings)
    normal, least_anomaly = _learn_normal(first)
    allowed = max(1, math.floor(incidents_per_day * first.days))
    for_anomalies = math.floor(allowed * _ANOMALY_SHARE)
    buckets = first.buckets()
    granted = _share_out(buckets, allowed - for_anomalies)
    thresholds = {family: _threshold(buckets[family], granted[family], EVEN_ODDS) for family in buckets}
    thresholds[ANOMALY] = least_anomaly
    draft = Calibration(incidents_per_day, first.days, first.flows, thresholds, normal, {})

    # The anomaly score needs the normal ranges, and so a second reading.
    second = _LogReading(model, paths, options, home, settings)
    for batch in second:
        second.keep(batch, draft)
    buckets |= {family: own for family, own in second.buckets().items() if family == ANOMALY}
    if ANOMALY in buckets:
        thresholds[ANOMALY] = _threshold(buckets[ANOMALY], for_anomalies, least_anomaly)
    incidents = {family: _count(buckets[family], thresholds[family]) for family in sorted(buckets)}
    return model.with_notes(calibration=replace(draft, thresholds=thresholds, incidents=incidents).notes())


def _learn_normal(reading: _LogReading) -> tuple[Baseline, float]:
    """Return the normal ranges, and the lowest threshold for anomalies."""
    everything, unflagged = Sampler(PERIODS_A_DAY), Sampler(_SAMPLED_DAYS * PERIODS_A_DAY)
    features: dict[Feature, None] = {}
    for batch in reading:
        reading.keep(batch, None)
        scored = batch.scored
        assert scored is not None
        unflagged.add(scored.table.filter(~scored.attack))
        everything.add(scored.table)
        features.update(dict.fromkeys(scored.view.features))
    # A model that flags nearly everything here says nothing about what is normal.
    trusted = unflagged if unflagged.table.height * 10 >= everything.table.height else everything
    normal = Baseline.of(list(features), trusted.table)
    scores = normal.anomaly_scores([f for f in features if f.column in trusted.table], trusted.table)
    least = max(_LEAST_ANOMALY, float(np.quantile(scores, _ORDINARY_SHARE)))
    return normal, min(least, highest_threshold(ANOMALY))


def _count(buckets: pl.DataFrame, threshold: float, most: float = math.inf) -> int:
    """Count the incidents that a threshold gives, and stop at one more than `most`."""
    grouper = Grouper()
    for bucket in buckets.filter(pl.col("rank") > threshold).drop("rank").iter_rows():
        grouper.place(*bucket)
        if grouper.opened > most:
            break
    return grouper.opened


def _share_out(buckets: dict[str, pl.DataFrame], allowed: int) -> Counter[str]:
    """Grant each family its first incident, strongest first, then its second, until the budget is spent."""
    turns = sorted(
        (turn, -strongest, family)
        for family, strongest in ((family, own["rank"].to_numpy().max()) for family, own in buckets.items())
        for turn in range(_count(buckets[family], EVEN_ODDS, allowed))
    )
    return Counter(family for _, _, family in turns[:allowed])


def _threshold(buckets: pl.DataFrame, granted: int, least: float) -> float:
    """Return a threshold that gives at most `granted` incidents, where the next lower one would give more.

    It stops short of strong evidence, however many incidents that leaves.
    """
    # The lowest is tried first, because a higher one can give more incidents by cutting one long attack into
    # pieces.
    if _count(buckets, least, granted) <= granted:
        return least
    # The margin keeps rounding, which differs between processors, from admitting a refused bucket.
    choices = (np.unique(buckets["rank"]) * 1.001).tolist()
    fitting = choices[bisect_left(choices, True, key=lambda c: _count(buckets, c, granted) <= granted)]
    return min(float(fitting), highest_threshold(buckets["family"][0]))


def incidents_per_day(
    model: Model, paths: Paths, options: ReadOptions | None = None, home: Sequence[str] = ()
) -> float:
    """Return how many incidents a day the model would raise on these logs, before suppressions."""
    calibration, grouper, reading = Calibration.of(model), Grouper(), _LogReading(model, paths, options, home)
    for batch in reading:
        for bucket in _buckets_of(batch, calibration).drop("rank", strict=False).iter_rows():
            grouper.place(*bucket)
    return grouper.opened / reading.days
