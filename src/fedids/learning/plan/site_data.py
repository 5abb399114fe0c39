"""Holds a site's flows, and turns them into examples as a plan prescribes."""

import zlib
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.errors import FedidsError
from fedids.features.context import DOUBTFUL_PEER
from fedids.features.families import MODEL_LABELLED
from fedids.features.inputs import Feature, Integers, features_of, positions
from fedids.features.scaling import Scaling
from fedids.features.sequences import has_sequences, recent_flows
from fedids.learning.plan import statistics
from fedids.learning.plan.examples import Examples, class_numbers, encoded_slices, scaled_inputs
from fedids.learning.plan.own_columns import blank_own_columns
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.splits import hold_out, hold_out_by_row
from fedids.learning.settings import Training
from fedids.models.model import BENIGN, class_names

VALIDATION_SHARE = 0.1
# A self-labelled family is drawn _DRAWS_A_BENIGN_ROW times for each benign row, or less below _AMPLE_ROWS.
_DRAWS_A_BENIGN_ROW, _AMPLE_ROWS = 0.2, 50


class SiteData:
    """`table` holds the flows in arrival order, with host context. Unlabelled ones are not trained on."""

    def __init__(self, name: str, table: pl.DataFrame, seed: int) -> None:
        self.name = name
        self.seed = (seed, zlib.crc32(name.encode()))
        self.features = features_of(table)
        if not self.features:
            raise FedidsError(f"the data of site {name} has no column that can serve as a feature")
        self.table = with_usable_labels(table)
        held = hold_out(self.table, VALIDATION_SHARE, self.seed)
        self.validation = np.flatnonzero(held)
        self.training = np.flatnonzero(self.table["label"].is_not_null().to_numpy() & ~held)
        self._prepared: tuple[Plan, Examples] | None = None

    @property
    def has_sequences(self) -> bool:
        return has_sequences(self.table)

    @property
    def model_labelled(self) -> NDArray[np.bool_]:
        """Whether each row's label came from the behaviours."""
        if MODEL_LABELLED not in self.table:
            return np.zeros(self.table.height, bool)
        return self.table[MODEL_LABELLED].fill_null(False).to_numpy()

    @property
    def labels_itself(self) -> bool:
        """Whether any label came from the behaviours."""
        return bool(self.model_labelled.any())

    @property
    def given_labels(self) -> pl.Series:
        """Each row's label, or null where the behaviours guessed it. Only these can measure a model."""
        return self.table["label"].clone().set(pl.Series(self.model_labelled), None)

    def labelled_hosts(self) -> dict[str, bool]:
        """Return, for each source with given labels, whether any of them is an attack."""
        if "src_ip" not in self.table:
            return {}
        rows = self.table.select("src_ip", attack=class_names(self.given_labels, "binary") != BENIGN)
        return dict(rows.drop_nulls().group_by("src_ip").agg(pl.col("attack").any()).rows())

    def own_labels(self) -> tuple[str, ...]:
        return tuple(class_names(self.table["label"], "own").drop_nulls().unique().sort())

    def features_under(self, training: Training) -> tuple[Feature, ...]:
        """Return the features that the site may use under these settings.

        Differential privacy rules out host context, since epsilon covers one row and a flow shapes the
        context of many. Principal components need the same inputs at every site, whether or not it logs
        names.
        """
        private = training.epsilon is not None
        features = (f for f in self.features if not (training.pca and f.name == DOUBTFUL_PEER))
        return tuple(f for f in features if not (private and f.name.startswith("host.")))

    def rows_under(self, training: Training) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the numbers of the training rows and of the validation rows."""
        if training.epsilon is None:
            return self.training, self.validation
        held = hold_out_by_row(self.table, VALIDATION_SHARE, self.seed)
        return np.flatnonzero(self.table["label"].is_not_null().to_numpy() & ~held), np.flatnonzero(held)

    def features_in(self, plan: Plan) -> tuple[Feature, ...]:
        names = {feature.name for feature in self.features_under(plan.training)}
        return tuple(feature for feature in plan.features if feature.name in names)

    def sums(self, plan: Plan) -> statistics.Doubles:
        """Return this site's part of the plan's statistics, from its training rows."""
        sums = np.zeros(plan.statistics_size // statistics.DIGITS)
        by_input, products = plan.split_sums(sums)
        if plan.training.scaling == "standard":
            own = positions(self.features_in(plan), plan.features)
            slices = encoded_slices(self.features_in(plan), self.table[self.training])
            by_input[own], products[:] = statistics.moments(slices, len(own), bool(plan.training.pca))
        return sums

    def scaling(self, plan: Plan) -> Scaling:
        """Return the plan's scaling, completed with what this site has to fit for itself."""
        own = positions(self.features_in(plan), plan.features)
        if plan.training.scaling == "signed-log" or not len(self.training):
            return plan.scaling
        if plan.training.scaling == "min-max":
            low, high = np.zeros(plan.width, np.float32), np.ones(plan.width, np.float32)
            ranges = [
                (x.min(0), x.max(0))
                for x in encoded_slices(self.features_in(plan), self.table[self.training])
            ]
            low[own], high[own] = np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))
            return statistics.min_max(low, high)
        shared, products = plan.split_sums(np.array(plan.sums))
        if shared[own, 0].all():
            return plan.scaling
        alone = plan.split_sums(self.sums(plan))[0]
        return statistics.standard(np.where(shared[:, :1] > 0, shared, alone), products, plan.training.pca)

    def check_scaling(self, plan: Plan) -> None:
        if plan.training.scaling == "standard":
            own = positions(self.features_in(plan), plan.features)
            statistics.check_fit(self.scaling(plan).of(own), plan.split_sums(self.sums(plan))[0][own])

    def examples(self, plan: Plan) -> Examples:
        if self._prepared is None or self._prepared[0] != plan:
            self._prepared = None
            scaling = self.scaling(plan).of(positions(self.features_in(plan), plan.features))
            training, validation = self.rows_under(plan.training)
            examples = Examples(
                inputs=scaled_inputs(self.features_in(plan), scaling, self.table),
                positions=plan.inputs_of(self.features_in(plan)),
                classes=class_numbers(self.table["label"], plan.training.labels, plan.classes),
                class_count=len(plan.classes),
                training=training,
                validation=validation,
            )
            if plan.training.scaling == "signed-log":
                blank_own_columns(self.features_in(plan), examples)
            if self.labels_itself:
                examples = replace(examples, training=_with_rare_repeated(training, examples.classes))
            if plan.architecture.reads_sequences:
                examples = replace(examples, sequences=recent_flows(self.table, plan.architecture.steps))
            self._prepared = (plan, examples)
        return self._prepared[1]


def _with_rare_repeated(rows: NDArray[np.intp], classes: Integers) -> NDArray[np.intp]:
    """Repeat the rows of rare classes, or a site's many benign self-labels would outweigh its one bot."""
    counts = np.bincount(classes[rows], minlength=1)
    times = np.rint(_DRAWS_A_BENIGN_ROW * counts[0] / np.maximum(counts, _AMPLE_ROWS)).clip(1).astype(np.intp)
    return np.repeat(rows, times[classes[rows]])


def with_usable_labels(table: pl.DataFrame) -> pl.DataFrame:
    """Return the table with a `label` column that is null wherever the row counts as unlabelled."""
    if "label" not in table.columns:
        return table.with_columns(label=pl.lit(None, pl.String))
    labelled = class_names(table["label"], "binary").is_not_null()
    return table.with_columns(label=pl.when(labelled).then("label"))
