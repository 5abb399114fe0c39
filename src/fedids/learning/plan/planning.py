"""The plan of a training: its inputs, classes and network, and which sites hold which weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from statistics import median_low
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedids.core.errors import FedidsError
from fedids.core.records import Document, Quoted, Record, canonical, digest
from fedids.features.families import FAMILIES
from fedids.features.inputs import Feature, Floats, positions, union
from fedids.features.scaling import Scaling
from fedids.learning.plan import statistics
from fedids.learning.settings import Training
from fedids.models.model import BENIGN, Model
from fedids.models.networks import Architecture
from fedids.secagg.layout import Layout, Segment
from fedids.secagg.sizes import LARGEST_BOUND, SMALLEST_BOUND

MOST_INPUTS = 20_000
MOST_CLASSES = 200
_WIDEST_FEATURE = 127
_MOST_EXCUSED = 10.0  # A site that takes more steps gets up to this many times the usual bound.
_MOST_TEXT = 1_000_000
_MOST_ROWS = 2**53 - 1  # This is the largest whole number of canonical JSON.


class Region(Record):
    """Describes a region's sites to its parent.

    `shared` are the features that enough of them have to be summed.
    """

    sites: int = Field(ge=1, le=_MOST_ROWS)
    typical_rows: int = Field(ge=1, le=_MOST_ROWS)
    sensors: tuple[tuple[str, ...], ...]
    shared: tuple[str, ...] = Field(min_length=1)
    afresh: bool = False
    """If true, the region's sites have changed, so the training must restart from fresh weights."""


class Schema(Record):
    """Describes a site's data. A site with no labelled `rows` receives the model without training it."""

    features: tuple[Feature, ...] = Field(max_length=MOST_INPUTS)
    rows: int = Field(ge=0)
    sequences: bool = False
    labels: tuple[Annotated[str, Field(max_length=200)], ...] = Field((), max_length=MOST_CLASSES)
    region: Region | None = None

    @model_validator(mode="after")
    def _refuse_malformed(self) -> Self:
        if (self.rows and not self.features) or len({feature.name for feature in self.features}) < len(
            self.features
        ):
            raise ValueError("an offer needs features, each under a name of its own")
        if sum(len(f.name) + sum(map(len, f.values)) for f in self.features) > _MOST_TEXT:
            raise ValueError("the features' names are too long")
        if self.region:
            named = [name for names in (self.region.shared, *self.region.sensors) for name in names]
            if len(named) > _MOST_TEXT or not all(self.region.sensors):
                raise ValueError("the region's sensors are malformed")
            if not {feature.name for feature in self.features}.issuperset(named):
                raise ValueError("the region's sensors name features that it does not offer")
        for feature in self.features:
            kinds = bool(feature.values) + bool(feature.buckets) + feature.wave
            if feature.buckets < 0 or kinds > 1 or feature.width > _WIDEST_FEATURE:
                raise ValueError(f"the feature {feature.name[:100]!r} is malformed")
        return self


class Plan(Document):
    """`sensors` are the distinct sets of features.

    Each training site has one of them, and claims a number of `rows`.
    """

    training: Annotated[Training, Quoted]
    features: tuple[Feature, ...]
    sensors: tuple[tuple[str, ...], ...]
    sensor_of: dict[str, int]
    rows: dict[str, int]
    classes: tuple[str, ...]
    sequences: bool
    smallest_block: int
    """A weight is shared only if at least this many sites hold it."""
    inherited: tuple[str, ...] = ()
    """Nothing reads this, but stored plans of ledger versions 1 and 2 may have it."""
    sums: tuple[float, ...] = ()
    restarts: int = 0
    """This counts how often the training has begun again from fresh weights."""
    trainings_before: int = 0
    """This counts the earlier trainings on the ledger."""
    outside: bool = False
    """If true, the training starts from weights that its ledger did not make."""
    # In a federation of regions, `regions` has each one's number of sites and their typical rows, and
    # `continued` says whether it goes on from an earlier model. In a region, `parent` is the parent's plan.
    regions: dict[str, tuple[int, int]] = Field(default_factory=dict)
    continued: bool = False
    parent: str | None = None
    # In a blind training, this is the bound on an update's norm, as a multiple of `reference_norm`.
    size_limit: float | None = None
    # In an investigation, these are the current candidate's number, from 1, and the members that it lacks.
    candidate: int = 0
    left_out: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.digest == other.digest

    @cached_property
    def content(self) -> bytes:
        return canonical(self)

    @cached_property
    def sites(self) -> tuple[str, ...]:
        return tuple(sorted(self.rows))

    @cached_property
    def parent_plan(self) -> "Plan | None":
        return read_plan(self.parent.encode()) if self.parent else None

    def sites_behind(self, members: Iterable[str]) -> int:
        return sum(self.regions[name][0] if self.regions else 1 for name in members)

    def _rows_a_site(self, member: str) -> int:
        return self.regions[member][1] if self.regions else self.rows[member]

    @cached_property
    def width(self) -> int:
        """The number of encoded inputs, before any projection."""
        return sum(feature.width for feature in self.features)

    @cached_property
    def architecture(self) -> Architecture:
        training = self.training
        recurrent = training.network.recurrent
        return Architecture(
            kind=training.model,
            inputs=training.pca or self.width,
            hidden=training.hidden,
            classes=len(self.classes),
            steps=training.sequence_steps if recurrent else 1,
            axis="flows" if recurrent and self.sequences else "features",
        )

    @cached_property
    def size(self) -> int:
        return self.architecture.size

    def features_at(self, sensor: int) -> tuple[Feature, ...]:
        names = set(self.sensors[sensor])
        return tuple(feature for feature in self.features if feature.name in names)

    def inputs_of(self, features: Sequence[Feature]) -> NDArray[np.intp]:
        """Return the network's inputs that a site with these features multiplies."""
        return np.arange(self.training.pca) if self.training.pca else positions(features, self.features)

    @cached_property
    def widest_site(self) -> int:
        return max(len(self.inputs_of(self.features_at(sensor))) for sensor in set(self.sensor_of.values()))

    def steps_at(self, site: str) -> int:
        """Return the number of local steps that a site takes in a round."""
        training = self.training
        if training.local_steps:
            return training.local_steps
        if training.local_epochs is None:
            return max(training.fewest_steps, self._typical_rows // (5 * training.batch_size))
        rows = self._typical_rows if training.algorithm.equal_steps else self._rows_a_site(site)
        return math.ceil(training.local_epochs * math.ceil(rows / training.batch_size))

    @cached_property
    def typical_steps(self) -> int:
        return median_low(map(self.steps_at, self.sites))

    def reference_norm(self, rounds_done: int) -> float:
        """Return about the norm that an honest site sends when it has everything to learn, without control
        variates.
        """
        training, steps = self.training, self.typical_steps
        rate = training.rate_after(rounds_done)
        norm = 2 * math.sqrt(training.learning_rate * rate * steps)
        # Adam moves every weight by about the rate, and SGD all of them together by that.
        if training.optimiser == "adam":
            return norm * math.sqrt(self.size)
        return norm if training.epsilon else min(norm, rate * steps * training.gradient_clip)

    def bound(self, site: str, rounds_done: int) -> float:
        """Return the norm of the longest update that a site may send in a blind training."""
        excused = min(math.sqrt(max(1, self.steps_at(site) / self.typical_steps)), _MOST_EXCUSED)
        bound = (self.size_limit or math.inf) * excused * self.reference_norm(rounds_done)
        return min(max(bound, SMALLEST_BOUND), LARGEST_BOUND)

    def bounded(self, site: str, rounds_done: int, change: Floats) -> Floats:
        """Return a change of the weights, shortened if need be so that its shared part is within
        the bound.
        """
        if self.size_limit is None:
            return change
        over = float(np.linalg.norm(change * self.shared)) / self.bound(site, rounds_done)
        return change / np.float32(over) if over > 1 else change

    @cached_property
    def _typical_rows(self) -> int:
        if self.parent_plan:
            return self.parent_plan._typical_rows
        # The median is used so that one site's claim cannot lengthen everyone's round.
        return median_low(map(self._rows_a_site, self.rows))

    @cached_property
    def _input_groups(self) -> dict[frozenset[str], list[int]]:
        """The encoded inputs that enough sites hold, grouped by their holders.

        The first group is everyone's.
        """
        sensors_of_input: list[tuple[int, ...]] = [() for _ in range(self.width)]
        for sensor in range(len(self.sensors)):
            for position in positions(self.features_at(sensor), self.features):
                sensors_of_input[position] += (sensor,)
        groups: dict[frozenset[str], list[int]] = {frozenset(self.sites): []}
        for sensors in dict.fromkeys(sensors_of_input):
            holders = frozenset(site for site in self.sites if self.sensor_of[site] in sensors)
            if len(holders) >= self.smallest_block:
                groups.setdefault(holders, []).extend(
                    i for i, s in enumerate(sensors_of_input) if s == sensors
                )
        return groups

    @cached_property
    def blocks(self) -> tuple[Segment, ...]:
        """The shared weights. Every site holds the first block; weights in no block stay at the sites."""
        index = self.architecture.unflatten(np.arange(self.size))
        by_input = index.pop("input.weight")
        if self.training.personalisation == "fedper":
            head = self.architecture.output_layer
            del index[f"{head}.weight"], index[f"{head}.bias"]
        groups = (
            {frozenset(self.sites): list(range(len(by_input)))} if self.training.pca else self._input_groups
        )
        upper = [tensor.ravel() for tensor in index.values()]
        return tuple(
            Segment(np.sort(np.concatenate([by_input[inputs].ravel(), *(upper if n == 0 else [])])), holders)
            for n, (holders, inputs) in enumerate(groups.items())
        )

    @cached_property
    def layout(self) -> Layout:
        """The layout of what a site uploads in a round."""
        return replace(self.training.algorithm.layout(self), blind=self.size_limit is not None)

    @cached_property
    def statistics_layout(self) -> Layout:
        return Layout(self.statistics_size, self.statistics_blocks, self.smallest_block, statistics=True)

    @cached_property
    def shared(self) -> NDArray[np.bool_]:
        mask = self.parent_plan.shared.copy() if self.parent_plan else np.zeros(self.size, bool)
        for block in self.blocks:
            mask[block.indices] = True
        return mask

    @cached_property
    def statistics_blocks(self) -> tuple[Segment, ...]:
        """The entries of `Learner.statistics` that may be summed, by holders.

        Only "standard" scaling has any.
        """
        if self.training.scaling != "standard" or self.training.epsilon is not None:
            return ()
        index = np.arange(self.statistics_size).reshape(-1, statistics.DIGITS)
        by_input, products = self.split_sums(index)
        everyone = [products.ravel()]
        return tuple(
            Segment(
                np.sort(np.concatenate([by_input[inputs].ravel(), *(everyone if n == 0 else [])])), holders
            )
            for n, (holders, inputs) in enumerate(self._input_groups.items())
        )

    @property
    def statistics_size(self) -> int:
        per_input = 3 * self.width if self.training.scaling == "standard" else 0
        products = self.width * (self.width + 1) // 2 if self.training.pca else 0
        return (per_input + products) * statistics.DIGITS

    def split_sums(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the inputs' moments and of their products.

        Stored sums may begin with further entries.
        """
        per_input = 3 * self.width if self.training.scaling == "standard" else 0
        size = self.statistics_size // statistics.DIGITS
        # A training that stopped in its round 0 has none.
        by_input, products = np.split(sums[len(sums) - size :] if len(sums) else np.zeros(size), [per_input])
        return by_input.reshape(per_input // 3, 3, *sums.shape[1:]), products

    def fitted(self, total: NDArray[np.integer]) -> Self:
        """Return the plan with the sites' summed statistics. A block that was not summed has zeros."""
        return self.model_copy(update={"sums": tuple(statistics.from_digits(total).tolist())})

    def draw(self, rounds_done: int) -> int:
        """Return a number that no other round on the ledger has.

        A site seeds that round's batches with it.
        """
        return rounds_done + (self.restarts << 32) + (self.trainings_before << 64)

    @cached_property
    def scaling(self) -> Scaling:
        """The scaling that all sites share. An input that only its holders can fit is left as it is."""
        if self.training.scaling == "signed-log":
            return statistics.signed_log(self.features)
        if self.training.scaling == "min-max":
            return statistics.min_max(np.zeros(self.width, np.float32), np.ones(self.width, np.float32))
        by_input, products = self.split_sums(np.array(self.sums))
        return statistics.standard(by_input, products, self.training.pca)

    def model(self, weights: Floats, scaling: Scaling | None = None) -> Model:
        return Model(
            features=self.features,
            sensors=self.sensors,
            classes=self.classes,
            labels=self.training.labels,
            architecture=self.architecture,
            scaling=scaling or self.scaling,
            weights=weights,
        )

    def model_hash(self, weights: Floats, plan_digest: str | None = None) -> str:
        """Return the hash that the ledger records.

        It covers the plan and the shared weights, but none that stay at sites.
        """
        shared = weights[..., self.shared].astype("<f4")
        return digest((plan_digest or self.digest).encode() + shared.tobytes())

    def describes(self, model: Model) -> bool:
        """Return whether a model reads flows and names classes as this plan does."""
        layout = (model.features, model.classes, model.labels, model.architecture)
        if layout != (self.features, self.classes, self.training.labels, self.architecture):
            return False
        if self.training.scaling == "min-max":
            return not model.scaling.log.any()
        fitted = np.arange(self.width)
        if self.training.scaling == "standard":
            fitted = np.flatnonzero(self.split_sums(np.array(self.sums))[0][:, 0])
        ours, theirs = vars(self.scaling.of(fitted)), vars(model.scaling.of(fitted))
        return all(
            np.shape(ours[part]) == np.shape(theirs[part])
            and (ours[part] is None or np.allclose(ours[part], theirs[part], rtol=1e-4, atol=1e-6))
            for part in ours
        )


# A plan lists every site, so a copy for each of many parties in one process would grow with their square.
@lru_cache(maxsize=16)
def read_plan(content: bytes) -> Plan:
    return Plan.from_bytes(content)


def make_plan(
    training: Training, offers: Mapping[str, Schema], smallest_block: int, earlier: Model | None = None
) -> Plan:
    """Return the plan for these sites, going on from an `earlier` model if there is one."""
    offers = {site: offers[site] for site in sorted(offers) if offers[site].rows}
    if not offers:
        raise FedidsError("no site has labelled rows, so there is nothing to train on")
    features = union([*(offer.features for offer in offers.values()), earlier.features if earlier else ()])
    names = {site: tuple(f.name for f in union([offer.features])) for site, offer in offers.items()}
    regions = {site: offer.region for site, offer in offers.items() if offer.region}
    names |= {site: region.shared for site, region in regions.items()}
    within = (sensor for region in regions.values() for sensor in region.sensors)
    sensors = sorted({*names.values(), *within, *(earlier.sensors if earlier else ())})
    plan = Plan(
        training=training,
        features=features,
        sensors=tuple(sensors),
        sensor_of={site: sensors.index(names[site]) for site in offers},
        rows={site: min(offer.rows, _MOST_ROWS) for site, offer in offers.items()},
        classes=_classes(training, offers, earlier),
        sequences=all(offer.sequences for offer in offers.values()),
        smallest_block=smallest_block,
        regions={site: (region.sites, region.typical_rows) for site, region in regions.items()},
        continued=bool(regions and earlier),
    )
    _check(plan)
    return plan


def _classes(training: Training, offers: Mapping[str, Schema], earlier: Model | None) -> tuple[str, ...]:
    # Every family has an output whether or not a site has seen it, so no site has to name what it saw.
    fixed = {"family": FAMILIES, "binary": (BENIGN, "attack"), "own": (BENIGN,)}[training.labels]
    named = sorted({label for offer in offers.values() for label in offer.labels})
    return tuple(dict.fromkeys([*(earlier.classes if earlier else ()), *fixed, *named]))


def _check(plan: Plan) -> None:
    names = [feature.name for feature in plan.features]
    if len(set(names)) < len(names):
        clash = next(name for name in names if names.count(name) > 1)
        raise FedidsError(
            f"the column {clash} holds numbers at one site and text at another; make them agree"
        )
    if plan.width > MOST_INPUTS or len(plan.classes) > MOST_CLASSES:
        raise FedidsError(
            f"the sites' data gives {plan.width:,} inputs and {len(plan.classes):,} classes; "
            f"the limits are {MOST_INPUTS:,} and {MOST_CLASSES}"
        )
    if plan.training.personalisation == "fedper" and plan.architecture.output_layer == "input":
        raise FedidsError(
            f"fedper keeps the last layer at home, and a {plan.training.model} model has no other"
        )
    if plan.training.epsilon is not None and plan.architecture.reads_sequences:
        raise FedidsError(
            f"a {plan.training.model} reads each flow in several examples, which epsilon does not "
            "cover; use the mlp"
        )
    if plan.training.pca and len(plan.sensors) > 1:
        raise FedidsError("pca mixes all inputs, so every site must have the same features; these differ")
    if plan.training.pca and plan.training.pca > plan.width:
        raise FedidsError(f"pca asks for {plan.training.pca} components, but there are {plan.width} inputs")
