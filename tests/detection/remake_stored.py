"""Writes the stored examples of a new format version, from demo traffic.

python -m tests.detection.remake_stored
"""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from fedids.cli.main import app
from fedids.detection import store, thresholds
from fedids.detection.calibration import calibrate
from fedids.detection.run import detect
from fedids.detection.suppressions import Suppression
from fedids.models.file import load_model, save_model
from fedids.simulation import traffic

STORED = Path(__file__).parents[1] / "stored"


def main(folder):
    sites = [f"--site={name}={log}" for name, log in traffic.write_labelled_logs(folder, 2000).items()]
    quick = ["--no-secure", "--no-baselines", "--rounds=30", "--set=training.hidden=[16]"]
    app(["simulate", f"--out={folder / 'run'}", *quick, *sites], standalone_mode=False)
    logs = traffic.write_live_logs(folder / "live", 400, calm=10)["north"]
    site = calibrate(load_model(folder / "run/model.safetensors"), logs.quiet, 10)
    save_model(site, STORED / f"calibrated-{thresholds.FORMAT_VERSION}.safetensors")
    with store.Store(STORED / f"state-{store.FORMAT_VERSION}", create=True) as state:
        state.suppress(Suppression("our own scanner", datetime(2100, 1, 1, tzinfo=UTC), "192.0.2.99"))
        for incident in detect(site, logs.attacked, state=state.folder).incidents:
            state.set_verdict(incident.id, "true")  # which also keeps it from being pruned
            print(incident.id, incident.summary)
        state.run("VACUUM")
    (state.folder / "detect.lock").unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
