"""What a running party tells its own operator: a small file in its folder, and lines on standard error."""

import errno
import logging
import os
import shutil
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.core.storage import write_file
from fedids.core.times import DAY
from fedids.core.versioned import read_if_present
from fedids.deployment.folders import Role, require_role
from fedids.deployment.investigating import review_warnings
from fedids.deployment.joining.certificates import credentials_of, expiry_warnings

_STATUS_FILE = "status.json"
_LOCK_FILE = "running.lock"
_LITTLE_ROOM = 2**24
_REPEAT_SECONDS = 600
_log = logging.getLogger("fedids")


class PartyStatus(BaseModel):
    """What a party last reported.

    `connected` and `missing` list parties; a member sees only the coordinator.
    """

    model_config = ConfigDict(frozen=True)

    version: int = 1
    role: Role
    name: str
    running: bool = False
    updated: datetime | None = None
    activity: str = "has not run yet"
    connected: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    training: int = 0
    round: int = 0
    rounds: int | None = None
    last_error: str | None = None
    last_error_at: datetime | None = None
    objection: str | None = None
    """This says why a site objected to the last model that it judged, if it did."""
    warnings: tuple[str, ...] = ()


def read_status(folder: Path) -> PartyStatus:
    role = require_role(folder, "coordinator", "keeper", "site")
    status = _stored(folder) or PartyStatus(role=role, name=folder.resolve().name)
    try:
        warnings = tuple(expiry_warnings(folder)) if credentials_of(folder).certificate.exists() else ()
    except FedidsError as error:
        warnings = (str(error),)
    try:
        warnings += tuple(review_warnings(folder))
    except FedidsError as error:
        warnings += (str(error),)
    if status.objection:
        warnings += (status.objection,)
    if shutil.disk_usage(folder).free < _LITTLE_ROOM:  # a party cannot write that into its status
        warnings += (f"the disk of {folder} is full, or nearly. Free some space: nothing is lost.",)
    if _is_running(folder):
        return status.model_copy(update={"running": True, "warnings": warnings})
    return status.model_copy(update={"running": False, "connected": (), "missing": (), "warnings": warnings})


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fedids: %(message)s"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    logging.raiseExceptions = False  # on a full disk, each line for FLARE's log would print a traceback


def describe(error: Exception) -> str:
    """Describe an error in words for the operator."""
    if not isinstance(error, OSError):
        return str(error)
    if is_full_disk(error):
        return f"the disk is full ({error.strerror}). Free some space: nothing is lost."
    return f"{error.filename or 'a file'}: {error.strerror or error}"


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class StatusWriter:
    """Writes a party's status. It locks the folder, so only one process at a time can run the party."""

    def __init__(self, folder: Path, role: Role, name: str) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._claim = os.open(folder / _LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o644)
        for _ in range(20):
            if try_lock(self._claim):
                break
            time.sleep(0.1)  # a reader of the status holds the lock for an instant
        else:
            os.close(self._claim)
            raise FedidsError(f"another process is running {folder}. Stop it first.")
        self.status = self._written = _stored(folder) or PartyStatus(role=role, name=name)
        self._warned, self._logged = -float("inf"), ("", 0.0)

    def close(self) -> None:
        os.close(self._claim)

    def report(self, **changes: Any) -> None:
        with self._lock:
            if changes.get("activity", self.status.activity) != self.status.activity:
                _log.info("%s", changes["activity"])
            self.status = self.status.model_copy(update=changes)
            if self.status != self._written:
                self._write()

    def fail(self, problem: str) -> None:
        logged, at = self._logged
        if problem != logged or time.monotonic() - at > _REPEAT_SECONDS:
            self._logged = (problem, time.monotonic())
            _log.error("%s", problem)
        self.report(last_error=problem, last_error_at=datetime.now(UTC))

    def fail_with(self, error: Exception) -> None:
        """Report an error. One that is not the operator's to fix is also logged with its traceback."""
        if not isinstance(error, FedidsError | OSError):
            _log.error("a fault in fedids", exc_info=error)
        self.fail(describe(error))

    def warn_of_expiry(self) -> None:
        if time.monotonic() - self._warned > DAY:
            self._warned = time.monotonic()
            for warning in expiry_warnings(self._folder):
                _log.warning("%s", warning)

    def _write(self) -> None:
        self.status = self.status.model_copy(update={"updated": datetime.now(UTC)})
        try:
            write_file(self._folder / _STATUS_FILE, self.status.model_dump_json(indent=1).encode())
        except OSError:
            return  # the next report tries again; the work must not stop for its own status
        self._written = self.status


def _stored(folder: Path) -> PartyStatus | None:
    advice = "Delete it: it holds nothing that is needed."
    return read_if_present(folder / _STATUS_FILE, PartyStatus, advice)


def _is_running(folder: Path) -> bool:
    if not (folder / _LOCK_FILE).exists():
        return False
    with (folder / _LOCK_FILE).open() as lock:
        return not try_lock(lock, shared=True)
