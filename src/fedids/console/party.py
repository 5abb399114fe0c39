"""Whose folder the console is open on, and so what it may show."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.core.records import Record
from fedids.core.settings import read_toml
from fedids.deployment.folders import Role, role_of
from fedids.deployment.joining.enrolment import federation_of
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.status import read_status
from fedids.detection.store.schema import FILE_NAME, STATE_FOLDER
from fedids.intelligence.verdicts import LABELLED_FOLDER
from fedids.ledger.store import LEDGER_FILE
from fedids.reports.wording import Metrics


@dataclass(frozen=True)
class SiteFolder:
    """Where a site's files are. `state` is its detector's folder.

    `folder` has its models, and is None for a detector outside a federation.
    """

    name: str
    state: Path
    folder: Path | None

    @property
    def has_detected(self) -> bool:
        return (self.state / FILE_NAME).is_file()

    @property
    def labelled(self) -> Path:
        return self.state / LABELLED_FOLDER

    @property
    def model_file(self) -> Path | None:
        """The active model's file, or None while the behaviours run without a model."""
        path = self.folder and ModelStore(self.folder).active_path
        return path if path and path.exists() else None


@dataclass(frozen=True)
class Party:
    role: Role | Literal["run", "detector"]
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def keeps_ledger(self) -> bool:
        return self.role in ("run", "coordinator", "keeper")

    @property
    def ledger(self) -> Path:
        return self.folder / LEDGER_FILE

    @property
    def federation(self) -> str | None:
        """The id of the federation that a deployed party has joined."""
        return federation_of(self.folder)

    @property
    def report(self) -> Path | None:
        path = self.folder / "report.html"
        return path if self.role == "run" and path.is_file() else None

    @property
    def metrics(self) -> Metrics | None:
        """What a run measured, once it has finished."""
        path = self.folder / "metrics.json"
        if self.role != "run" or not path.is_file():
            return None
        try:
            metrics: Metrics = json.loads(path.read_bytes())
        except ValueError:
            raise FedidsError(f"{path} is damaged. Remove it, and go on with the run's --resume.") from None
        return metrics

    @property
    def is_running(self) -> bool:
        if self.role != "run":
            return read_status(self.folder).running
        with suppress(FileNotFoundError), (self.folder / "config.toml").open("rb") as lock:
            return not try_lock(lock, shared=True)
        return False

    @property
    def sees_campaigns(self) -> bool:
        return self.role in ("run", "coordinator")

    @property
    def is_synthetic(self) -> bool:
        try:
            return read_toml(self.folder / "config.toml", Record).get("synthetic") is True
        except (OSError, FedidsError):
            return False

    @property
    def sites(self) -> Mapping[str, SiteFolder]:
        """The sites in this folder.

        Only a simulated run has several, which are those that have run a detector.
        """
        if self.role == "detector" and (self.folder / FILE_NAME).is_file():
            return {self.name: SiteFolder(self.name, self.folder, None)}
        if self.role in ("site", "detector"):
            return {self.name: SiteFolder(self.name, self.folder / STATE_FOLDER, self.folder)}
        states = sorted(self.folder.glob(f"sites/*/{STATE_FOLDER}")) if self.role == "run" else []
        return {state.parent.name: SiteFolder(state.parent.name, state, state.parent) for state in states}


def party_in(folder: Path) -> Party:
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
    elif role := role_of(folder):
        return Party(role, folder.resolve())
    elif (folder / LEDGER_FILE).is_file():
        return Party("run", folder.resolve())
    elif any((state / FILE_NAME).is_file() for state in (folder, folder / STATE_FOLDER)):
        return Party("detector", folder.resolve())
    else:
        cause = "has nothing to show"
    raise FedidsError(
        f"{folder} {cause}. Name a run folder, the folder of a site, keeper or coordinator, or a detector's "
        "--state folder. `fedids demo` makes a run to look at."
    )
