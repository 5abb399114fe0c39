"""Checks of a detector's state folder."""

import os
import sqlite3
from pathlib import Path

from fedids.core.databases import read_only
from fedids.core.errors import FedidsError
from fedids.core.storage import check_format_version
from fedids.deployment.upkeep.doctor.machine import check_clock
from fedids.deployment.upkeep.doctor.results import Remarks
from fedids.detection.health.condition import DetectorState
from fedids.detection.health.monitor import EXPORTER_COUNTS
from fedids.detection.store.database import FORMAT_VERSION, Store
from fedids.detection.store.schema import FILE_NAME
from fedids.detection.traffic import Traffic


def check_state(state: Path) -> Remarks:
    path = state / FILE_NAME
    if not path.exists():
        yield "note", f"no detector has run with --state {state} yet."
        return
    version = _version_if_sound(path, f"Restore a backup, or run: fedids recover {state}")
    check_format_version(path, version, FORMAT_VERSION)
    for other in sorted(set(state.glob("*.sqlite")) - {path}):
        _version_if_sound(other, "Restore a backup.")
    if 0 < version < FORMAT_VERSION:  # opening it would migrate it
        yield "note", f"{path} is sound. It has version {version}, and the next run brings it up to date."
        return
    from fedids.detection.state.tables import storage

    with Store(state) as store:
        storage.check(store)
        Traffic(store).check()
        detector = DetectorState.of(store)
        status, running = detector.status, detector.running
        followed = [
            Path(name)
            for (name,) in store.run("SELECT substr(name, 10) FROM notes WHERE name GLOB 'position /*'")
            if not status.inputs or name in status.inputs
        ]
    yield (
        "note" if status.inputs and not running else "ok",
        f"sound, with {status.rows_read:,} records read, and {'' if running else 'not '}running",
    )
    for name, figures in status.exporters.items():
        counts = ", ".join(f"{key.replace('_', ' ')} {figures[key]:,}" for key in EXPORTER_COUNTS)
        yield (
            ("ok", f"exporter {name}: {counts}")
            if figures["records"]
            else ("note", f"exporter {name} has sent no record: {counts}")
        )
    for kind, text in status.problems.items():
        yield (
            "problem",
            f"{'it reports' if running else 'it last reported'} '{kind}': {text}",
        )
    yield from (("ok", one.summary) for one in detector.inputs if one.read_at and not one.fault)
    yield from (("problem", fault) for fault in detector.unreadable)
    if detector.awaited:
        yield "note", detector.awaited
    if detector.stalled:
        yield "note", f"it last reported at {status.updated:%H:%M} UTC, so it has a backlog, or is stuck."
    # Some of a sensor's logs are optional, so only the loss of them all is a problem.
    if followed and not detector.is_blind and not any(os.access(log, os.R_OK) for log in followed):
        yield (
            "problem",
            f"{followed[-1]}, which it follows, is gone or unreadable. Check the sensor and its mode.",
        )
    if status.updated:
        yield from (
            said for said in check_clock({"the detector last ran": status.updated}) if said[0] != "ok"
        )


def _version_if_sound(path: Path, advice: str) -> int:
    if not os.access(path, os.R_OK):
        raise FedidsError(f"this user cannot read {path}. Run this as the user that runs fedids.")
    try:
        with read_only(path) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return int(db.execute("PRAGMA user_version").fetchone()[0])
    except sqlite3.OperationalError as error:
        raise FedidsError(f"{path} cannot be opened: {error}. Check its folder's mode and disk.") from None
    except sqlite3.DatabaseError:
        pass
    raise FedidsError(f"{path} is damaged. {advice}")
