"""`LocalLearner`, the `Learner` that trains on a site's own rows."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import require
from fedids.features.inputs import Floats, with_waves
from fedids.learning.algorithm import Diverged, LocalRound, algorithm_of
from fedids.learning.judgement import Judge
from fedids.learning.learner import Judgement, Update
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.adversarial import AdversarialExamples
from fedids.learning.local.batches import shuffled
from fedids.learning.local.descent import GradientRule
from fedids.learning.local.trainer import Trainer
from fedids.learning.plan import statistics
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.plan.site_data import SiteData
from fedids.learning.privacy import whitening
from fedids.learning.privacy.accounting import GaussianRelease
from fedids.learning.privacy.noise import gaussian, private_batches
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.models.model import Model, Predictor

# A private site adds noise of this deviation to its claimed rows. That costs an epsilon of about 0.03.
_COUNT_NOISE = 100.0
_MOST_COUNTED_ROWS = 10_000
_CANDIDATE = "candidate."


class LocalLearner:
    def __init__(self, data: SiteData, *, adversarial: bool = False) -> None:
        """With `adversarial`, the site also trains against backdoors' triggers, except under differential
        privacy.
        """
        self.data, self.adversarial = data, adversarial
        self.last: Model | None = None  # This is the shared model that the site accepted before.
        self._memory, self._judged = LearnerState(), ("", Judgement())

    def examples(self, plan: Plan) -> Examples:
        return self.data.examples(plan)

    def schema(self, training: Training) -> Schema:
        rows = len(self.data.rows_under(training)[0])
        account, delta = self._memory.account, self._memory.delta
        if training.epsilon is not None and rows:
            delta = training.delta
            account = account.spend(GaussianRelease(1.0, _COUNT_NOISE, 1), training.epsilon, delta)
            rows = max(1, round(rows + _COUNT_NOISE * float(gaussian(1)[0])))
        self._memory = LearnerState(account, delta, claimed_rows=rows)
        labels = self.data.own_labels() if training.labels == "own" else ()
        features = self.data.features_under(training)
        features = with_waves(features) if training.scaling == "signed-log" else features
        return Schema(features=features, rows=rows, sequences=self.data.has_sequences, labels=labels)

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        shared = np.zeros(plan.statistics_size, np.int64)
        digits = statistics.to_digits(self.data.sums(plan))
        for block in plan.statistics_blocks:
            shared[block.indices] = digits[block.indices]
        return shared

    def train(self, plan: Plan, state: State) -> Update:
        examples, memory = self.examples(plan), self._memory_for(plan, state)
        before = after = self.weights(plan, state)

        def train(gradient_offset: Floats | None, rule: GradientRule | None) -> Floats:
            nonlocal after
            after = self._descend(plan, state, before, gradient_offset, rule)
            if not np.isfinite(after).all():
                raise Diverged(f"at site {self.data.name} in round {state.round + 1}")
            return plan.bounded(self.data.name, state.round, after - before)

        try:
            turn = LocalRound(self.data.name, plan, state, before, examples, memory, train)
            vector = algorithm_of(plan).update(turn)
        finally:
            memory.round, memory.credit = max(memory.round, state.round), 0.0
        if not plan.training.algorithm.running_totals:  # Running totals need exactly what the site stored.
            vector = plan.bounded(self.data.name, state.round, vector)
        if plan.candidate and len(memory.own_weights):
            memory.carried[f"{_CANDIDATE}{plan.candidate}"] = memory.own_weights
        if plan.training.epsilon is not None:
            return Update(vector, np.zeros(3))
        return Update(vector, self._counts(plan, before), partial(self._accuracy, plan, after))

    def settle(self, credit: float, round_number: int) -> None:
        if credit and round_number > max(self._memory.round, self._memory.summed_in):
            self._memory.credit, self._memory.summed_in = credit, round_number

    def spent(self) -> float | None:
        return self._memory.spent

    def snapshot(self) -> bytes:
        return self._memory.to_bytes()

    def restore(self, snapshot: bytes) -> None:
        self._memory = LearnerState.from_bytes(snapshot)

    def weights(self, plan: Plan, state: State) -> Floats:
        """Return the shared weights, merged with those that stay at this site."""
        own = self._memory.own_weights
        if self._memory.plan != plan.digest or not len(own):
            return state.weights
        return np.where(plan.shared, state.weights, own)

    def candidates(self, plan: Plan, state: State, *, adapted: bool = False) -> dict[int, Floats]:
        """Return each candidate's weights, merged with those that stay at this site.

        In a candidate that the site did not train, the weights that stay at sites are zero.
        """
        shared, carried, own = (plan.parent_plan or plan).shared, self._memory.carried, {}
        for number, weights in sorted(state.candidates.items()):
            own[number] = np.where(
                shared, weights, carried.get(f"{_CANDIDATE}{number}", 0 * weights) * ~plan.shared
            )
        return {number: self._adapted(plan, weights) for number, weights in own.items()} if adapted else own

    def judge(self, plan: Plan, state: State) -> Judgement:
        if self._judged[0] != (model := plan.model_hash(state.all_weights)):
            judge = Judge(plan, self.data, self.last)
            if state.candidates:
                self._judged = model, judge.of_candidates(self.candidates(plan, state, adapted=True))
            else:
                self._judged = model, judge.of_model(self._adapted(plan, self.weights(plan, state)))
        return self._judged[1]

    def model(self, plan: Plan, weights: Floats) -> Model:
        """Return a model for this site. It scores only the sensors whose weights the site has."""
        by_input = plan.architecture.unflatten(plan.shared)["input.weight"][:, 0]
        own = {feature.name for feature in self.data.features}
        held = {f.name for f in plan.features if f.name in own or by_input[plan.inputs_of([f])].all()}
        sensors = tuple(sensor for sensor in plan.sensors if held.issuperset(sensor))
        return replace(plan.model(weights, self.data.scaling(plan)), sensors=sensors or plan.sensors)

    def validation_counts(self, plan: Plan, state: State) -> NDArray[np.float64]:
        return self._counts(plan, self._adapted(plan, self.weights(plan, state)))

    def _adapted(self, plan: Plan, weights: Floats) -> Floats:
        algorithm = algorithm_of(plan)
        if algorithm.adapts and len(self.data.training):  # Such weights are only good once adapted.
            return algorithm.adapt(plan, self.examples(plan), weights, self.data.seed)
        return weights

    def _counts(self, plan: Plan, weights: Floats) -> NDArray[np.float64]:
        examples = self.examples(plan)
        rows = examples.validation[:: 1 + len(examples.validation) // _MOST_COUNTED_ROWS]
        return examples.counts(plan.architecture, weights, rows)

    def _accuracy(self, plan: Plan, weights: Floats) -> float:
        rows, _, correct = self._counts(plan, weights)
        return float(correct / rows) if rows else 1.0

    def _memory_for(self, plan: Plan, state: State) -> LearnerState:
        memory = self._memory
        if memory.plan != plan.digest:
            self.data.check_scaling(plan)
            kept = {name: own for name, own in memory.carried.items() if name.startswith(_CANDIDATE)}
            memory = LearnerState(
                memory.account, memory.delta, memory.claimed_rows, plan.digest, carried=kept
            )
            self._memory = memory
            if not plan.shared.all():
                memory.own_weights, memory.own_moments = state.weights, np.zeros_like(state.moments)
        return memory

    def _descend(
        self,
        plan: Plan,
        state: State,
        weights: Floats,
        gradient_offset: Floats | None,
        rule: GradientRule | None,
    ) -> Floats:
        training, steps, examples = plan.training, plan.steps_at(self.data.name), self.examples(plan)
        if training.proximal or training.weight_decay:
            gradient_offset = -training.proximal * weights + (
                0 if gradient_offset is None else gradient_offset
            )
        trainer = Trainer(
            plan.architecture,
            examples.positions,
            plan.widest_site,
            training.optimiser,
            training.batch_size,
            training.gradient_clip,
            gradient_offset,
            training.proximal + training.weight_decay,
            rule=rule,
        )
        rates = np.full(steps, training.rate_after(state.round), np.float32)
        if training.epsilon is None:
            seed = (*self.data.seed, plan.draw(state.round))
            chunks = shuffled([examples], trainer.inputs, trainer.width, training.batch_size, steps, seed)
            if self.adversarial:
                model = Predictor(plan.architecture, weights, examples.positions)
                features, rows = self.data.features_in(plan), steps * training.batch_size
                known = self._memory.carried.get("triggers")
                if found := AdversarialExamples.against(model, examples, features, rows, seed, known):
                    chunks, self._memory.carried["triggers"] = found.among(chunks), found.triggers
            return trainer.run(weights, chunks, rates)
        require(rule is None, "differential privacy covers only the plain gradient")
        require(examples.sequences is None, "differential privacy covers only examples of one row")
        # The site's own noisy count sets the sampling rate, whatever the plan says of it.
        batch_size = min(training.batch_size, self._memory.claimed_rows)
        memory, rate = self._memory, batch_size / self._memory.claimed_rows
        if not memory.noise:
            self._find_directions(plan, training.epsilon)
            memory.noise = memory.account.noise_for(
                rate, steps * training.rounds, training.epsilon, training.delta
            )
        release = GaussianRelease(rate, memory.noise, steps)
        memory.account = memory.account.spend(release, training.epsilon, training.delta)
        trainer = replace(trainer, batch_size=batch_size, row_clip=training.row_clip)
        chunks = private_batches(examples, release, training.batch_size, trainer.width, trainer.network.size)
        if (directions := memory.carried.get("directions")) is None:
            return trainer.run(weights, chunks, rates)
        return whitening.Whitened(trainer, directions).run(weights, chunks, rates)

    def _find_directions(self, plan: Plan, epsilon: float) -> None:
        """Find the directions to whiten.

        This happens once in a private training, for a small part of its budget.
        """
        memory, examples, delta = self._memory, self.examples(plan), plan.training.delta
        noise = whitening.NOISE_FACTOR * memory.account.noise_for(1.0, 1, epsilon, delta)
        if whitening.can_whiten(plan.architecture, len(examples.positions), memory.claimed_rows, noise):
            memory.account = memory.account.spend(GaussianRelease(1.0, noise, 1), epsilon, delta)
            moments = whitening.noised_moments(examples, noise)
            memory.carried["directions"] = whitening.main_directions(moments, memory.claimed_rows, noise)
