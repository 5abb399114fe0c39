"""A site's stored models: each as it arrived, which one is active, and the history that a
rollback follows.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from fedids.core.authors import PROGRAM
from fedids.core.errors import FedidsError
from fedids.core.records import Record
from fedids.core.settings import read_toml
from fedids.core.storage import sync_folder
from fedids.core.text import counted
from fedids.core.versioned import Versioned, read_if_present
from fedids.deployment.folders import ACTIVE_FILE
from fedids.models.file import load_model, save_model
from fedids.models.metrics import LEAST_SKILL
from fedids.models.model import Model

ModelStatus = Literal["active", "candidate", "earlier"]


class Figures(Record):
    """A model's quality on `rows` held-out rows, and its incidents a day on recent logs before calibration.

    Rows that the site labelled itself do not count. A figure that the site's data cannot give is None.
    """

    rows: int = 0
    f1: float | None = None
    recall: float | None = None
    false_positive_rate: float | None = None
    incidents_per_day: float | None = None


class NewHost(Record):
    """A host that only the new model names.

    It is `confirmed` if the site's labels or verdicts show it attacking.
    """

    host: str
    severity: str
    reasons: tuple[str, ...]
    confirmed: bool = False


class Shadow(Record):
    """The hosts in the recent logs that a model names, and that the site did not name without it.

    `hosts` lists the most severe of `count`. `budget` is the most `unconfirmed` ones that the site allowed.
    """

    hosts: tuple[NewHost, ...] = ()
    count: int = 0
    unconfirmed: int = 0
    budget: int = 0
    failure: str | None = None

    @property
    def is_within_budget(self) -> bool:
        return self.failure is None and self.unconfirmed <= self.budget

    @property
    def summary(self) -> str:
        if self.failure:
            return f"It could not be tried on this site's recent logs: {self.failure}"
        if not self.count:
            return "In shadow, on this site's recent logs, it names no new host."
        said = f"In shadow, on this site's recent logs, it names {counted(self.count, 'new host')}."
        if not self.is_within_budget:
            said += f" Nothing confirms {self.unconfirmed:,} of those, and the budget is {self.budget:,}."
        return said


class Comparison(Record):
    """A model beside the one that was active when it arrived, on the same traffic."""

    candidate: Figures
    active: Figures | None = None
    gain: dict[str, Any] | None = None
    """These are the fields of a `detection.model.gain.Gain`, measured on the site's recent logs."""
    shadow: Shadow | None = None

    @property
    def caveats(self) -> list[str]:
        """What should be known of the model before it is promoted, and for as long as it is active."""
        new, found = self.candidate, []
        if new.recall is not None and new.recall - (new.false_positive_rate or 0) < LEAST_SKILL:
            found.append("On this site's labelled rows it is little better than guessing.")
        elif new.recall is None and new.incidents_per_day == 0:
            found.append("It flagged nothing in this site's recent logs, so it may have learned nothing.")
        if self.no_worse:
            return found
        if self.active is None:
            return [*found, "By these figures it may be worse than detecting with no model."]
        return [*found, "By these figures it may be worse than the model that was active when it arrived."]

    @property
    def no_worse(self) -> bool:
        new, old = self.candidate, self.active
        if self.shadow and not self.shadow.is_within_budget:
            return False
        if old is None:
            return True
        if new.incidents_per_day is None or old.incidents_per_day is None:
            return new.f1 is not None and old.f1 is not None and new.f1 >= old.f1
        if new.f1 is not None and old.f1 is not None:
            # A few labelled rows can hide a flood of false incidents.
            return new.f1 >= old.f1 and new.incidents_per_day <= 2 * old.incidents_per_day
        # Without labels, a model that falls silent is as suspect as a noisy one.
        return old.incidents_per_day / 2 <= new.incidents_per_day <= old.incidents_per_day


class _Stored(Record):
    number: int
    received: datetime
    block: int
    sha256: str
    comparison: Comparison


class Entry(_Stored):
    standing: ModelStatus


class Promotion(Record):
    time: datetime
    author: str
    number: int
    rollback: bool = False


class _Index(Versioned):
    """Version 2 added `history`, and a comparison's `gain`. Version 3 added its `shadow`."""

    version: int = 3
    models: tuple[_Stored, ...] = ()
    promoted: tuple[int, ...] = ()
    history: tuple[Promotion, ...] = ()


class ModelStore:
    """The models in a site's folder.

    The link `active.safetensors` alone says which model is active, so a crash cannot leave two answers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.active_path = folder, folder / ACTIVE_FILE
        self._models, self._settings = folder / "models", folder / "site.toml"

    def path(self, number: int) -> Path:
        return self._models / f"{number}.safetensors"

    def entries(self) -> list[Entry]:
        models, active = self._read().models, self._active_number()
        statuses: dict[int | None, ModelStatus] = {len(models): "candidate", active: "active"}
        return [
            Entry(**dict(self._as_shown(model)), standing=statuses.get(model.number, "earlier"))
            for model in models
        ]

    def active(self) -> Entry | None:
        return next((entry for entry in self.entries() if entry.standing == "active"), None)

    def candidate(self) -> Entry | None:
        return next((entry for entry in self.entries() if entry.standing == "candidate"), None)

    def previous(self) -> Entry | None:
        """Return the model that `rollback` would make active."""
        promoted = self._in_force(self._read().promoted)
        return self.entries()[promoted[-2] - 1] if len(promoted) > 1 else None

    def history(self) -> tuple[Promotion, ...]:
        return self._read().history

    def add(self, model: Model, block: int, comparison: Comparison) -> Entry:
        """Store the model of a ledger block as the candidate."""
        with self._locked() as index:
            if index.models and block <= index.models[-1].block:
                raise FedidsError(
                    f"the model of block {block} is no newer than one that {self._models} holds"
                )
            number = len(index.models) + 1
            save_model(model, self.path(number))
            stored = _Stored(
                number=number,
                received=datetime.now(UTC),
                block=block,
                sha256=model.hash,
                comparison=comparison,
            )
            self._write(index, models=(*index.models, stored))
            return self.entries()[-1]

    def promote(self, number: int | None = None, author: str = PROGRAM) -> Entry:
        """Make the candidate, or the model with this number, the active one."""
        with self._locked() as index:
            if not index.models:
                raise FedidsError(
                    f"no model has reached {self._models.parent} yet. One comes when a training ends."
                )
            number = len(index.models) if number is None else number
            if not 1 <= number <= len(index.models):
                raise FedidsError(f"there is no model {number}; this site has 1 to {len(index.models)}")
            if number == self._active_number():
                raise FedidsError(f"model {number} is active already")
            self.check_file(index.models[number - 1])
            self._write(index, promoted=(*index.promoted, number))
            return self._activate(Promotion(time=datetime.now(UTC), author=author, number=number))

    def rollback(self, author: str = PROGRAM) -> Entry:
        """Go back to the model that was active before this one."""
        with self._locked() as index:
            if len(index.promoted) < 2:
                raise FedidsError("no other model was active before this one, so there is none to go back to")
            number = index.promoted[-2]
            self.check_file(index.models[number - 1])
            return self._activate(
                Promotion(time=datetime.now(UTC), author=author, number=number, rollback=True)
            )

    @contextmanager
    def _locked(self) -> Iterator[_Index]:
        self._models.mkdir(exist_ok=True)
        with (self._models / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            index = self._read()
            promoted = self._in_force(index.promoted)
            if promoted != index.promoted:
                self._write(index, promoted=promoted)
            yield index.model_copy(update={"promoted": promoted})

    def _in_force(self, promoted: tuple[int, ...]) -> tuple[int, ...]:
        """Return the promotions, without any last ones that were rolled back or never took effect."""
        active = self._active_number()
        while promoted and promoted[-1] != active:
            promoted = promoted[:-1]
        return promoted

    def _as_shown(self, stored: _Stored) -> _Stored:
        """Hide the quality figures of an old entry, if they were measured against the site's self-labels.

        Releases before the shadow run counted those rows.
        """
        if stored.comparison.shadow or not self._settings.exists():
            return stored
        data = read_toml(self._settings, Record).get("data")
        if not (isinstance(data, dict) and data.get("self_labels") is True):
            return stored
        figures = {"candidate": stored.comparison.candidate, "active": stored.comparison.active}
        bare = {key: one and Figures(incidents_per_day=one.incidents_per_day) for key, one in figures.items()}
        return stored.model_copy(update={"comparison": stored.comparison.model_copy(update=bare)})

    def check_file(self, stored: _Stored) -> None:
        """Raise an error unless the model's file still has the hash that it arrived with."""
        if load_model(self.path(stored.number)).hash != stored.sha256:
            raise FedidsError(
                f"{self.path(stored.number)} is not the model that arrived. Restore it from a backup."
            )

    def _activate(self, promotion: Promotion) -> Entry:
        if self.active_path.exists() and not self.active_path.is_symlink():
            raise FedidsError(f"{self.active_path} was put there by hand. Move it away first.")
        draft = self._models / "next"
        draft.unlink(missing_ok=True)
        draft.symlink_to(self.path(promotion.number).relative_to(self.active_path.parent))
        draft.replace(self.active_path)
        sync_folder(self.active_path.parent)
        index = self._read()
        self._write(index, history=(*index.history, promotion))
        return self.entries()[promotion.number - 1]

    def _active_number(self) -> int | None:
        stem = self.active_path.readlink().stem if self.active_path.is_symlink() else ""
        return int(stem) if stem.isdecimal() else None

    def _read(self) -> _Index:
        return read_if_present(self._models / "store.json", _Index, "Restore it from a backup.") or _Index()

    def _write(self, index: _Index, **changes: object) -> None:
        index.model_copy(update={**changes, "version": _Index().version}).write(self._models / "store.json")
