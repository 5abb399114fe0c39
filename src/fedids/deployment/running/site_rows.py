"""A deployed site's rows: read from its latest logs when a training begins, and kept until the next."""

import glob
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.errors import FedidsError
from fedids.core.storage import replacing
from fedids.core.times import DAY
from fedids.deployment.settings import DataSettings
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME, STATE_FOLDER
from fedids.features.context import HostContext
from fedids.federation.shared_model import with_candidates
from fedids.federation.site import Delivery
from fedids.flows import ReadOptions
from fedids.intelligence.verdicts import with_verdicts
from fedids.labelling.labels import balanced, refuse_under_privacy, self_labelled
from fedids.labelling.reading import labelled_flows
from fedids.labelling.sample import RowSample
from fedids.labelling.survey import Survey
from fedids.learning.learner import Judgement, Update
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.plan.site_data import SiteData, with_usable_labels
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.models.file import load_model, save_model

_ROWS_FILE = "training.parquet"
_ACCEPTED_FILE = "accepted.safetensors"
_MOST_ROWS = 2_000_000


def latest(folder: Path, patterns: Sequence[str], days: float | None) -> list[Path]:
    """Return the files that the patterns match, except those that are more than `days` older than
    the newest.
    """
    paths: list[Path] = []
    for pattern in patterns:
        path = folder / Path(pattern).expanduser()
        found = [path] if path.exists() else sorted(glob.glob(pattern, root_dir=folder))  # noqa: PTH207
        if not found:
            raise FedidsError(f"nothing matches {path}. Correct the path in {folder / 'site.toml'}.")
        paths += (folder / match for match in found)
    changed = {path: path.stat().st_mtime for path in paths}
    oldest = max(changed.values()) - days * DAY if days else -np.inf
    return [path for path, at in changed.items() if at >= oldest]


def reading(folder: Path, data: DataSettings) -> ReadOptions:
    files = [data.label_file] if isinstance(data.label_file, str) else data.label_file or ()
    label_file = [folder / name for name in files]
    mapping = folder / data.mapping if data.mapping else None
    return ReadOptions(
        data.label_column, label_file, data.alert_labels, data.timezone, data.day_first, mapping=mapping
    )


def read_rows(folder: Path, data: DataSettings, *, unlabelled: bool, private: bool = False) -> pl.DataFrame:
    """Read a sample of the logs' flows with their host context, and add the rows that verdicts labelled.

    Most of a sensor's flows have no label. They shape the host context, and only a sequence model keeps them.
    """
    if private:
        refuse_under_privacy(data.self_labels, data.alert_labels, data.most_rows)
    paths = latest(folder, data.paths, data.days)
    options, state = reading(folder, data), folder / STATE_FOLDER
    survey = Survey.of_logs(paths, options, data.home) if data.self_labels else None
    context, dismissed = HostContext(), dismissed_incidents(state) if survey else []
    sample = RowSample(None if private else data.most_rows or _MOST_ROWS, [0])
    for flows in labelled_flows(paths, options, None if private else data.home):
        table = with_usable_labels(context.extend(flows.table))
        if survey:
            table = balanced(self_labelled(table, survey, dismissed))
        sample.add(table if unlabelled else table.drop_nulls("label"))
    return with_verdicts(balanced(sample.table) if survey else sample.table, state)


def dismissed_incidents(state: Path) -> list[Incident]:
    """Return the incidents that analysts marked false."""
    if not (state / FILE_NAME).exists():
        return []
    with Store(state) as store:
        return store.incidents(Filter(verdict="false"), limit=-1)


class LogLearner:
    """A `Learner` that saves its rows, so that every round sees the same despite log rotation
    and restarts.
    """

    def __init__(self, folder: Path, name: str, data: DataSettings, seed: int, *, adversarial: bool) -> None:
        self._folder, self._name, self._data, self._seed = folder, name, data, seed
        self._adversarial = adversarial
        self._local: LocalLearner | None = None
        self._unloaded = LearnerState().to_bytes()

    @property
    def local(self) -> LocalLearner:
        if self._local is None:
            kept = self._folder / _ROWS_FILE
            self._local = self._take(pl.read_parquet(kept)) if kept.exists() else self._read(unlabelled=False)
        return self._local

    def schema(self, training: Training) -> Schema:
        self._local = self._read(unlabelled=training.network.recurrent, private=training.epsilon is not None)
        return self._local.schema(training)

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        return self.local.statistics(plan)

    def train(self, plan: Plan, state: State) -> Update:
        if (
            self._local is None
            and plan.training.epsilon is not None
            and not (self._folder / _ROWS_FILE).exists()
        ):
            self._local = self._read(unlabelled=False, private=True)
        return self.local.train(plan, state)

    def validation_counts(self, plan: Plan, state: State) -> NDArray[np.float64]:
        return self.local.validation_counts(plan, state)

    def judge(self, plan: Plan, state: State) -> Judgement:
        accepted = self._folder / _ACCEPTED_FILE
        self.local.last = load_model(accepted) if accepted.exists() else None
        return self.local.judge(plan, state)

    def accept(self, delivery: Delivery) -> None:
        """Keep the shared model, before any personalisation, to judge the next one against."""
        plan, state, local = delivery.plan, delivery.state, self.local
        shared, candidates = local.model(plan, local.weights(plan, state)), local.candidates(plan, state)
        model = with_candidates(shared, candidates, delivery.head, delivery.judgement)
        save_model(model, self._folder / _ACCEPTED_FILE)

    def settle(self, credit: float, round_number: int) -> None:
        self.local.settle(credit, round_number)

    def spent(self) -> float | None:
        return self.local.spent()

    def snapshot(self) -> bytes:
        return self._local.snapshot() if self._local else self._unloaded

    def restore(self, snapshot: bytes) -> None:
        self._local, self._unloaded = None, snapshot

    def _read(self, *, unlabelled: bool, private: bool = False) -> LocalLearner:
        table = read_rows(self._folder, self._data, unlabelled=unlabelled, private=private)
        with replacing(self._folder / _ROWS_FILE, private=True) as stream:
            table.write_parquet(stream)
        return self._take(table)

    def _take(self, table: pl.DataFrame) -> LocalLearner:
        learner = LocalLearner(SiteData(self._name, table, self._seed), adversarial=self._adversarial)
        learner.restore(self.snapshot())
        return learner
