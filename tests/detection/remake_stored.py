"""Writes the stored example of a new format version, from synthetic traffic. One that exists is left alone.

python -m tests.detection.remake_stored
"""

import tempfile
from contextlib import chdir
from datetime import UTC, datetime
from pathlib import Path

from fedids.cli.main import app
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.model import thresholds
from fedids.detection.model.calibration import calibrate
from fedids.detection.store import database
from fedids.models.file import load_model, save_model
from fedids.simulation.synthetic import traffic
from tests.detection.office import HOST, Conn, clock, found_in
from tests.paths import STORED


def write_calibration(path):
    sites = [f"--site={name}={log}" for name, log in traffic.write_labelled_logs(Path(), 2000).items()]
    quick = ["--no-secure", "--no-baselines", "--rounds=30", "--set=training.hidden=[16]"]
    app(["simulate", "--out=run", *quick, *sites], standalone_mode=False)
    logs = traffic.write_live_logs(Path("live"), 400, calm=10)["north"]
    save_model(calibrate(load_model("run/model.safetensors"), logs.quiet, 10), path)


def write_state(folder):
    calls = [Conn(at, HOST, "203.0.113.13") for at in clock(60, hours=1)]
    lookups = [(0, HOST, "cdn.updates.example", "NOERROR", "203.0.113.13")]
    (beacon,) = found_in(Path("logs"), calls, lookups, hours=1, state=folder)
    with database.Store(folder) as state:
        triage = Triage(state, "analyst")
        triage.assign(beacon.id, "analyst")
        triage.comment(beacon.id, "no such updater is installed")
        triage.judge(beacon.id, "true", "infiltration")
        rule = Suppression("our own scanner", datetime(2100, 1, 1, tzinfo=UTC), "192.0.2.99")
        triage.suppress(rule, confirmed=True)
        state.run("VACUUM")
    for path in folder.iterdir():
        if path.name != database.FILE_NAME:
            path.unlink()


if __name__ == "__main__":
    for write, name in (
        (write_calibration, f"calibrated-{thresholds.FORMAT_VERSION}.safetensors"),
        (write_state, f"state-{database.FORMAT_VERSION}"),
    ):
        if not (STORED / name).exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                write(STORED / name)
