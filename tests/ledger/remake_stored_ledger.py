"""Remake tests/stored/ledger-1 from demo traffic:  python -m tests.ledger.remake_stored_ledger

Once a format version has been released its example must stay as it is. Raise the version and add another.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fedids.core.records import FORMAT_VERSION
from fedids.simulation.traffic import write_labelled_logs

OPTIONS = "--rounds 4 --no-baselines --set training.hidden=[8] --set training.personalisation=off"


def main():
    stored = Path(__file__).parents[1] / f"stored/ledger-{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as folder:
        logs, run = write_labelled_logs(Path(folder), 500), Path(folder, "run")
        sites = [f"--site={site}={log}" for site, log in logs.items()]
        command = [sys.executable, "-m", "fedids", "simulate", f"--out={run}", *sites, *OPTIONS.split()]
        subprocess.run(command, check=True)
        stored.mkdir(exist_ok=True)
        for name in ("ledger.sqlite", "model.safetensors"):
            shutil.copyfile(run / name, stored / name)


if __name__ == "__main__":
    main()
