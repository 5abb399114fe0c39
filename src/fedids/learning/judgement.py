"""Lets a site judge a shared model on its own rows, against a model that it already has.

The other model is the last shared one, or one that the site trains alone. A shared model must also serve
sites with other traffic, so it may fall somewhat behind. docs/defence.md explains the tolerances.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.features.sequences import recent_flows
from fedids.learning.learner import Judgement
from fedids.learning.local.baselines import budget, train_pooled
from fedids.learning.plan.examples import scaled_inputs
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.plan.statistics import to_digits
from fedids.learning.rounds import start
from fedids.learning.significance import FAMILIAR_ROWS
from fedids.models.model import Model, decide

_MOST_ROWS_A_CLASS = 10_000

# The site's own model trains for _OWN_SHARE of the site's steps in the training, and for at least
# _ENOUGH_STEPS if the site took that many. Below _FULL_ROUNDS it gets far fewer, since less can be expected.
_OWN_SHARE, _ENOUGH_STEPS, _FULL_ROUNDS = 0.25, 300, 30
# The own model is no standard if it gets over _UNTRAINED of the rows wrong, or _CLEARLY_WORSE of them more
# than the shared model does.
_UNTRAINED, _CLEARLY_WORSE = 0.25, 0.03

# A shared model may make this many further mistakes, as shares of the site's rows.
_AMONG_OWN_CLASSES = 0.006
_FALSE_ALARMS = 0.03
# It may also miss or misname this share of the federation's rows, counting at most _MOST_SITES sites.
_ON_ATTACKS, _MOST_SITES = 0.01, 10
_OF_A_FAMILY = 0.5  # Missing this share more of one family is always an objection.
_FEWEST_MISTAKES = 10  # This many further mistakes are always tolerated.
# Where classes overlap, a model cannot suit every site's mix of them. So the tolerances grow by _SLACK
# times the other model's mistakes beyond _SEPARABLE of the rows, and by at most _MOST_SLACK of the rows.
_SEPARABLE, _MOST_SLACK, _SLACK = 0.01, 0.06, 3
_LENIENT = 0.15  # This is the slack where a site objects only to gross faults.
_RULED_OUT = 0.05  # A family with more probability than this was confused with another, and not forgotten.
# A site has a broad mix of traffic if it has this many families and this share of benign rows.
_BROAD_FAMILIES, _BROAD_BENIGN = 2, 0.2

# A candidate may raise more false alarms than the quietest sound one by _NOISIER of the benign rows, or by
# _NOISIER_IF_WORSE if the site objects to it. With under _FEWEST_BENIGN benign rows, the site cannot tell.
_NOISIER, _NOISIER_IF_WORSE, _FEWEST_BENIGN = 0.0125, 0.005, 200

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class _Mistakes:
    """Counts the rows that a model gets wrong.

    `missed` counts attacks called benign, by class. `misnamed` counts attacks given the wrong family.
    `false_alarms_within` counts only the false alarms that name a family which the site has.
    """

    missed: NDArray[np.float64]
    misnamed: float
    false_alarms: float
    false_alarms_within: float

    @property
    def total(self) -> float:
        return float(self.missed.sum() + self.misnamed + self.false_alarms)


class Judge:
    """Judges models for one site. `last` is the shared model that the site accepted before, if any."""

    def __init__(self, plan: Plan, data: SiteData, last: Model | None = None) -> None:
        self._plan, self._data, self._last, self._examples = plan, data, last, data.examples(plan)
        labelled = np.sort(np.concatenate([self._examples.training, self._examples.validation]))
        classes = self._examples.classes[labelled]
        self._counts = np.bincount(classes, minlength=len(plan.classes))
        every = 1 + self._counts // _MOST_ROWS_A_CLASS
        self._rows = np.concatenate([labelled[classes == at][:: every[at]] for at in range(len(every))])
        self._truth = self._examples.classes[self._rows]
        self._stands_for = every[self._truth].astype(np.float64)
        self._has = (self._counts >= FAMILIAR_ROWS) | (np.arange(len(every)) == 0)
        self._guessed = data.model_labelled[self._rows]
        whole = plan.parent_plan or plan
        # A fine objection is of no use if it cannot be investigated, or if the algorithm's drift explains it.
        enough = whole.sites_behind(whole.sites) > max(2, plan.smallest_block)
        self._strict = enough and plan.training.algorithm.running_totals
        self._share = min(1.0, plan.rows[data.name] / sum(whole.rows.values()))
        # A small site's mistakes are weighed as if it were of the usual size.
        self._scale = len(labelled) * max(1.0, 1 / (self._share * whole.sites_behind(whole.sites)))

    def of_model(self, weights: Floats) -> Judgement:
        return Judgement(self._objection(self._mistakes(self._answers(weights))))

    def of_candidates(self, candidates: Mapping[int, Floats]) -> Judgement:
        answers = {number: self._answers(weights) for number, weights in candidates.items()}
        mistakes = {number: self._mistakes(probabilities) for number, probabilities in answers.items()}
        best = min(mistakes.values(), key=lambda made: made.total)
        objected_to = tuple(
            number
            for number, made in mistakes.items()
            if self._shortfall(made, best, best) or self._objection(made)
        )
        if self._counts[0] < _FEWEST_BENIGN:
            return Judgement(self._forgets(list(answers.values())), objected_to)
        # A candidate that flags nothing is quiet too, so only a sound one sets the standard.
        sound = [made for number, made in mistakes.items() if number not in objected_to]
        fewest = min(made.false_alarms for made in (best, *sound))
        refused = tuple(
            number
            for number, made in mistakes.items()
            if made.false_alarms - fewest - 2 * math.sqrt(fewest + 1)
            > self._counts[0] * (_NOISIER_IF_WORSE if number in objected_to else _NOISIER)
        )
        # The quietest of them may still be far noisier than what the site has.
        if all(self._objection(_only_alarms(made)) for made in mistakes.values()):
            return Judgement("every candidate raises too many false alarms here", objected_to, refused)
        admitted = [probabilities for number, probabilities in answers.items() if number not in refused]
        return Judgement(self._forgets(admitted), objected_to, refused)

    def _forgets(self, answers: Sequence[Floats]) -> str:
        """Return an objection if the candidates together miss what the last model found, as when all are
        poisoned.
        """
        if not (last := self._last_mistakes):
            return ""
        most_alarmed = np.argmin([probabilities[:, 0] for probabilities in answers], axis=0)
        union = self._mistakes(np.stack(answers)[most_alarmed, np.arange(len(self._rows))])
        why = self._shortfall(replace(last, missed=union.missed), last, last)
        return f"{why} than the last shared model" if why else ""

    def _objection(self, made: _Mistakes) -> str:
        """Return the site's reason to refuse a model that makes these mistakes, or an empty text."""
        # Training the site's own model takes time, and is needless if even a faultless one would not tell.
        faultless = _Mistakes(np.zeros_like(made.missed), 0, 0, 0)
        if not self._shortfall(made, faultless, faultless):
            return ""
        if self._last_mistakes and (why := self._shortfall(made, self._last_mistakes, self._last_mistakes)):
            return f"{why} than the last shared model"
        (own, diluted), rows = self._own_mistakes, self._counts.sum()
        if own.total > min(_UNTRAINED * rows, made.total + _CLEARLY_WORSE * rows):
            return ""
        why = self._shortfall(made, own, diluted)
        return f"{why} than a model trained here alone" if why else ""

    def _shortfall(self, made: _Mistakes, other: _Mistakes, diluted: _Mistakes) -> str:
        """Return how the mistakes `made` exceed the `other` model's by more than is tolerated, or an empty
        text.

        `diluted` are the other model's mistakes if attacks were as rare as they are in the whole federation.
        """
        missed, misnamed = np.maximum(made.missed - diluted.missed, 0), made.misnamed - other.misnamed
        for family in np.flatnonzero(self._has & (missed > _OF_A_FAMILY * self._counts)):
            return f"it misses far more {self._plan.classes[family]} flows"
        federation = min(self._counts.sum() / self._share, _MOST_SITES * self._scale)
        within = made.false_alarms_within - other.false_alarms_within
        # A site with one family has it in a far larger share than the federation, and finds it more easily.
        if self._has[1:].sum() >= _BROAD_FAMILIES and self._counts[0] >= _BROAD_BENIGN * self._counts.sum():
            within += made.missed.sum() - other.missed.sum() + misnamed
        overlap = _SLACK * max(0.0, other.total - _SEPARABLE * self._counts.sum())
        slack = min(overlap, _MOST_SLACK * self._scale) if self._strict else _LENIENT * self._scale
        for reason, excess, tolerated in (
            ("it misses or misnames more attacks", missed.sum() + max(misnamed, 0), _ON_ATTACKS * federation),
            (
                "it raises more false alarms",
                made.false_alarms - other.false_alarms,
                _FALSE_ALARMS * self._scale,
            ),
            ("it makes more mistakes", within, _AMONG_OWN_CLASSES * self._scale),
        ):
            if excess > max(tolerated + slack, _FEWEST_MISTAKES):
                return reason
        return ""

    def _mistakes(self, probabilities: Floats) -> _Mistakes:
        truth, answers = self._truth, decide(probabilities)[1]
        wrong, forgotten = answers != truth, probabilities[np.arange(len(truth)), truth] < _RULED_OUT
        # Behaviours only guess at families.
        misnamed = wrong & (truth > 0) & (answers > 0) & ~self._guessed & self._has[truth] & self._strict
        alarms = self._without_suspects(wrong & (truth == 0))
        return _Mistakes(
            np.bincount(truth, self._stands_for * (wrong & (answers == 0)), len(self._counts)).astype(float),
            self._stands_for @ (misnamed & (self._has[answers] | forgotten)),
            self._stands_for @ alarms,
            self._stands_for @ (alarms & self._has[answers]),
        )

    def _without_suspects(self, alarms: Mask) -> Mask:
        """Drop the alarms of the most flagged tenth of the hosts, where the behaviours gave the labels.

        The behaviours miss some infections, and a site joins in order to find those.
        """
        if not (alarms & self._guessed).any() or "src_ip" not in self._data.table:
            return alarms
        hosts = self._data.table["src_ip"].gather(self._rows)
        flagged = hosts.filter(pl.Series(alarms & self._guessed)).value_counts(name="flows")
        most = flagged.sort("flows", "src_ip", descending=True)["src_ip"].head(
            math.ceil(hosts.n_unique() / 10)
        )
        suspected: Mask = hosts.is_in(most.implode()).fill_null(False).to_numpy()
        return np.where(self._guessed & suspected, False, alarms)

    def _answers(self, weights: Floats) -> Floats:
        return self._examples.probabilities(self._plan.architecture, weights, self._rows)

    @cached_property
    def _own_mistakes(self) -> tuple[_Mistakes, _Mistakes]:
        """The mistakes of a model that the site trains alone, as they are and diluted. See `_shortfall`."""
        plan, data = self._plan, self._data
        taken, length = budget(plan, data.name), min(1, plan.training.rounds / _FULL_ROUNDS)
        steps = math.ceil(max(_OWN_SHARE * taken, min(taken, _ENOUGH_STEPS)) * length**2)
        # Pooled statistics may be false, so the site's own model does without them.
        own = data.examples(plan.fitted(to_digits(data.sums(plan)))) if plan.sums else self._examples
        weights = train_pooled(plan, [own], start(plan, data.seed[0]).weights, steps, data.seed)
        probabilities = own.probabilities(plan.architecture, weights, self._rows)
        diluted = probabilities * np.where(np.arange(len(self._counts)), self._share, 1)
        return self._mistakes(probabilities), self._mistakes(diluted / diluted.sum(axis=1, keepdims=True))

    @cached_property
    def _last_mistakes(self) -> _Mistakes | None:
        """The last model's mistakes, or None if there is none with these classes that can read the site's
        flows.
        """
        last, names = self._last, {feature.name for feature in self._data.features}
        sensors = [sensor for sensor in last.sensors if names.issuperset(sensor)] if last else []
        if not last or not sensors or last.classes != self._plan.classes[: len(last.classes)]:
            return None
        if last.architecture.reads_sequences != (self._examples.sequences is not None):
            return None
        view = last.view([feature for feature in last.features if feature.name in max(sensors, key=len)])
        if self._examples.sequences is None:
            answers = view.probabilities(
                scaled_inputs(view.features, view.scaling, self._data.table[self._rows])
            )
        else:
            inputs = scaled_inputs(view.features, view.scaling, self._data.table)
            answers = view.probabilities(
                inputs, recent_flows(self._data.table, last.architecture.steps)[self._rows]
            )
        return self._mistakes(np.pad(answers, [(0, 0), (0, len(self._counts) - len(last.classes))]))


def _only_alarms(made: _Mistakes) -> _Mistakes:
    return _Mistakes(np.zeros_like(made.missed), 0, made.false_alarms, 0)
