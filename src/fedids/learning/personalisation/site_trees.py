"""Decides which of the shared network's answers a site's trees may revise, and whether to keep the trees.

None of a site's rows is an attack of a family that only other sites have, and unrestricted trees would learn
to deny those families. So trees overrule only the answers that the site has the rows to judge.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Integers, encode, spans
from fedids.learning.personalisation.boosting import Answered, boost
from fedids.learning.plan.examples import scaled_inputs
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.significance import FAMILIAR_ROWS, HINT, sign_test
from fedids.models.forest import Indices
from fedids.models.model import Model
from fedids.models.trees import NO_GROUP, Trees

# A site can judge a family that it has _JUDGING_ROWS of, or that is the wrong answer to _FLOOD of its rows.
_JUDGING_ROWS, _FLOOD = 100, 0.01
# Trees need this many mistakes on the validation rows to show what they can do, and must save this much loss.
_FEWEST_MISTAKES, _LEAST_GAIN = 3, 0.05
# A site with given labels for _MANY_FAMILIES, and for half of those that the network knows, can also judge
# any answer whose probability is below _CONFIDENT.
_MANY_FAMILIES, _CONFIDENT = 3, 0.95
_MOST_ROWS = 500_000


def fit_trees(plan: Plan, data: SiteData, model: Model) -> tuple[tuple[Trees, ...], Answered, Answered]:
    """Return the stages that are worth keeping, and the validation rows' answers before and after them.

    The first stage tells benign from attack, and the second one family from another.
    """
    training, validation = _answered(plan, data, model)
    before, count = validation, len(plan.classes)
    rows, answers = np.bincount(training.classes, minlength=count), training.probabilities.argmax(axis=1)
    if min(rows[0], rows[1:].sum()) < FAMILIAR_ROWS:
        return (), before, before
    wrongly = np.bincount(answers[answers != training.classes], minlength=count)
    judged = (rows >= _JUDGING_ROWS) | (wrongly >= max(FAMILIAR_ROWS, _FLOOD * len(answers)))
    attack = np.arange(count) > 0
    families = attack & (judged | (rows >= FAMILIAR_ROWS))
    by_family = np.where(families, np.cumsum(families) - 1, NO_GROUP)

    own = int((rows[1:] >= FAMILIAR_ROWS).sum())
    broad = own >= _MANY_FAMILIES and not data.labels_itself
    broad = broad and 2 * own >= data.examples(plan).families_learned(plan.architecture, model.weights)

    kept = []
    for groups, revisable, least in (
        (attack, judged | ~attack, _CONFIDENT if broad else 0),
        (by_family, judged & attack, 0),
    ):
        trees = _worth_keeping(training, validation, groups.astype(np.int32), revisable, least, data.seed[0])
        if trees:
            training, validation = training.revised(trees), validation.revised(trees)
            kept.append(
                replace(trees, forest=replace(trees.forest, inputs=_places(plan, data)[trees.forest.inputs]))
            )
    return tuple(kept), before, validation


def _worth_keeping(
    training: Answered,
    validation: Answered,
    groups: Indices,
    revisable: NDArray[np.bool_],
    least: float,
    seed: int,
) -> Trees | None:
    if groups.max() < 1 or (wrong := validation.mistakes(groups)).sum() < _FEWEST_MISTAKES:
        return None
    trees = boost(training, validation, groups, revisable, seed)
    if trees is None:
        return None
    trees = replace(trees, sure=np.maximum(trees.sure, np.float32(least)))
    after = validation.revised(trees)
    still = after.mistakes(groups)
    worse = sign_test(int((still & ~wrong).sum()), int((wrong & ~still).sum())) < HINT
    return None if worse or after.loss(groups) > (1 - _LEAST_GAIN) * validation.loss(groups) else trees


def _answered(plan: Plan, data: SiteData, model: Model) -> tuple[Answered, Answered]:
    """Return the training and the validation rows as they will be scored, with none of their
    columns blanked.
    """
    features, examples = data.features_in(plan), data.examples(plan)
    view = model.view(features)
    inputs = scaled_inputs(features, view.scaling, data.table)
    # A wave tells a tree nothing that its number does not.
    plain = [replace(feature, wave=False) for feature in features]

    def part(rows: Integers) -> Answered:
        rows = rows[:: 1 + len(rows) // _MOST_ROWS]
        probabilities = view.probabilities(
            inputs, rows if examples.sequences is None else examples.sequences[rows]
        )
        if data.labels_itself:
            # Behaviours miss infections and guess at families, so they never contradict a flagged flow.
            answers = probabilities.argmax(axis=1)
            sound = ~data.model_labelled[rows] | (answers == 0)
            sound |= answers == examples.classes[rows]
            rows, probabilities = rows[sound], probabilities[sound]
        return Answered(encode(plain, data.table[rows]), examples.classes[rows], probabilities)

    return part(examples.training), part(examples.validation)


def _places(plan: Plan, data: SiteData) -> Indices:
    """Return where the inputs that the trees were fitted on lie among the model's inputs."""
    where = spans(plan.features)
    places = [where[f.name].start + np.arange(f.width - f.wave) for f in data.features_in(plan)]
    return np.concatenate(places).astype(np.int32)
