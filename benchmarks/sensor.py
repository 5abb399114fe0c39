"""A small sensor: one core and `--memory 150MB`.

python -m benchmarks.sensor [follow] [hosts] [--memory SIZE] [--model MODEL] [--flows N]

`follow` starts behind a Zeek log of the campus capture, and stops when it has caught up. `hosts` counts the
hosts that are named in each whole capture, with the bound and without.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import FEDIDS, table
from benchmarks.detect_hosts import captures
from benchmarks.detect_logs import campus, write_log
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME

ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]


def megabytes(process, name):
    return int(Path(f"/proc/{process.pid}/status").read_text().split(f"{name}:")[1].split()[0]) * 1024 / 1e6


def rows_read(state):
    if not (state / FILE_NAME).exists():
        return 0
    with Store(state) as store:
        return store.status().rows_read


def follow(folder, options):
    log, rows = write_log(folder / "conn.log", campus(options.flows)), []
    with log.open("rb") as lines:
        flows = sum(1 for line in lines if not line.startswith(b"#"))
    for model in [[], [options.model]] if options.model else [[]]:
        state, own = Path(tempfile.mkdtemp(dir=folder)), 0
        settings = ["--memory", options.memory, "--home", "147.32.0.0/16", "--to", state / "alerts.jsonl"]
        began = time.perf_counter()
        command = [*ONE_CORE, *FEDIDS, "detect", *model, log, "--follow", "--state", state, *settings]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            process.stderr.readline()
            while rows_read(state) < flows:
                if process.poll() is not None:
                    raise SystemExit(f"the detector ended: {process.stderr.read().decode()}")
                for _ in range(50):
                    own = max(own, megabytes(process, "RssAnon"))
                    time.sleep(0.01)
            rate, peak = flows / (time.perf_counter() - began), megabytes(process, "VmHWM")
            process.terminate()
        rows.append(["with a model" if model else "behaviours", f"{rate:,.0f}", f"{peak:.0f}", f"{own:.0f}"])
    table([f"{flows:,} flows", "flows a second", "peak resident MB", "less library pages, sampled"], rows)


def named(capture, *options):
    home = [f"--home={network}" for network in capture.home]
    done = subprocess.run([*FEDIDS, "detect", capture.path, *home, *options], capture_output=True, check=True)
    alerts = [json.loads(line)["fedids"] for line in done.stdout.splitlines()]
    return {one.get("host") for one in alerts if one["severity"] != "low" and one.get("role") == "source"}


def hosts(folder, options):
    rows = []
    for name, bound in (("unbounded", []), (options.memory, ["--memory", options.memory])):
        found = [(capture, named(capture, *bound)) for capture in captures()]
        infected, benign = (
            [host in names for capture, names in found for host in getattr(capture, kind)]
            for kind in ("malicious", "benign")
        )
        rows.append([name, *(f"{sum(group)} of {len(group)}" for group in (infected, benign))])
    table(["hosts named", "infected", "benign"], rows)


def main():
    parts = {"follow": follow, "hosts": hosts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--memory", default="150MB")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--flows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
