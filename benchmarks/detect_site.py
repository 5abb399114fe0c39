"""What `fedids detect` finds on large sites, and at what cost, as a whole process with default settings.

python -m benchmarks.detect_site [PART...] [--keep FOLDER] [--seed N] [--scale SHARE] [--turns N]

captures  the hosts named in the real captures' first day
outbreak  200 hosts, with each real infection on one host and on ten
beacons   40 ten-minute beacons among 30,000 busy synthetic hosts
speed     the rate against Polars' read_csv, on 5,000 hosts and on the campus repeated to 20 million flows
cores     two cores against one
size      the hosts named, the memory and the cost of a flow, for a day of 5,000 hosts and of 20,000
flood     the memory for a million outside sources
delay     the seconds from a live log's last record to its alert
names     the rate and memory with a dns.log and an ssl.log, and with a million random names
formats   the rate on Zeek JSON, EVE, gzip, zstd and a short file, against Polars' reader

All parts run by default, and their logs take 17 GB. A host is named by an incident of medium or above.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import busy_site
from benchmarks.common import DATA, table
from benchmarks.detect_formats import as_table, in_formats, name_logs, read_log, write_names
from benchmarks.detect_logs import campus, real_log, train, write_log
from fedids.detection.model.calibration import calibrate
from fedids.detection.store.database import Store
from fedids.models.file import load_model, save_model
from tests.detection.support import alerts_in, detecting, until

LARGE_SITE = DATA.parent / "tools/large_site.py"
MILLION, HOME, CAMPUS = 1_000_000, busy_site.HOME, "147.32.0.0/16"
# A process reads its own peak: its parent's memory would count in wait4's figure.
DETECT = "from fedids.cli.main import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"


@dataclass(frozen=True)
class Site:
    """A folder of logs, with the truth about them."""

    folder: Path
    hosts: int = 0
    home: str = HOME

    @property
    def logs(self):
        return sorted(self.folder.glob("conn*.log"))

    @property
    def infected(self):
        return json.loads((self.folder / "truth.json").read_text())["infected"]


@dataclass(frozen=True)
class Inputs:
    """Makes the logs and models that a part needs, unless the folder has them from an earlier run."""

    folder: Path
    seed: int = 0
    scale: float = 1.0
    turns: int = 2

    def scaled(self, number, least=1):
        return max(round(number * self.scale), least)

    def large_site(self, hosts, copies=None):
        hosts = hosts if copies else self.scaled(hosts, least=20)
        options = ("--hosts", hosts, "--copies", copies or 1, "--seed", self.seed)
        name = f"s{hosts}x{copies}" if copies else f"s{hosts}"
        return Site(self._made(name, lambda folder: python(LARGE_SITE, folder, *options)), hosts)

    def busy_site(self):
        hosts = self.scaled(30_000, least=100)
        return Site(
            self._made(f"busy{hosts}", partial(busy_site.write_site, hosts=hosts, seed=self.seed)), hosts
        )

    def campus(self):
        flows = self.scaled(20 * MILLION)

        def write(folder):
            write_log(folder / "conn.log", campus(flows))
            (folder / "truth.json").write_text('{"infected": {}}')

        return Site(self._made(f"campus{flows}", write, seeded=False), home=CAMPUS)

    @cached_property
    def model(self):
        """Return a federated model of two labelled logs, calibrated on the campus."""
        shared, calibrated = self.folder / "model.safetensors", self.folder / "site.safetensors"
        with self.scratch() as work:
            if not shared.exists():
                save_model(train(Path(work), {name: real_log(name) for name in ("benign", "iot23")}), shared)
            if not calibrated.exists():
                once = write_log(Path(work, "conn.log"), campus(1))
                save_model(calibrate(load_model(shared), once, home=[CAMPUS]), calibrated)
        return calibrated

    def scratch(self):
        return tempfile.TemporaryDirectory(dir=self.folder)

    def _made(self, name, write, seeded=True):
        folder = self.folder / (f"{name}-seed{self.seed}" if self.seed and seeded else name)
        if not (folder / "truth.json").exists():  # which is written last
            folder.mkdir(exist_ok=True)
            write(folder)
        return folder


@dataclass(frozen=True, order=True)
class Run:
    seconds: float
    flows: int
    megabytes: float = 0
    named: frozenset = field(default=frozenset(), compare=False)

    @property
    def rate(self):
        return self.flows / self.seconds


def python(*arguments, cores=None):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = ["taskset", "-c", ",".join(map(str, allowed)), sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done


def parsed(logs):
    rows, seconds = python("-m", "benchmarks.detect_formats", *logs).stdout.split()
    return Run(float(seconds), int(rows))


def detected(inputs, logs, home=HOME, model=(), cores=None):
    """Time the whole process, from its start to the last alert, with a new state folder."""
    with inputs.scratch() as work:
        options = ("--home", home, "--state", Path(work, "state"), "--to", Path(work, "alerts.jsonl"))
        began = time.perf_counter()
        done = python("-c", DETECT, "detect", *model, *logs, *options, cores=cores)
        seconds = time.perf_counter() - began
        with Store(Path(work, "state")) as store:
            hosts = store.run("SELECT host FROM incidents WHERE severity > 0 AND role = 'source' AND home")
    flows = int(re.search(r" in ([\d,]+) flows", done.stderr)[1].replace(",", ""))
    megabytes = int(done.stdout.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return Run(seconds, flows, megabytes, frozenset(host for (host,) in hosts))


def best_of(works, turns):
    """Time each piece of work by its best run. They take turns, so that a busy machine slows all alike."""
    runs = [{name: work() for name, work in works.items()} for _ in range(turns)]
    return {name: min(turn[name] for turn in runs) for name in works}


def warm_up(inputs, model=()):
    """Run the detector once, since a first run compiles."""
    with inputs.scratch() as work:
        busy_site.write_site(Path(work), hosts=100, hours=3)
        detected(inputs, Site(Path(work)).logs, model=model)


def findings(site, run):
    """Return the table's cells for the infected hosts that were named, and for the others."""
    infected = site.infected.keys()
    return (
        f"{len(run.named & infected)} of {len(infected)}",
        f"{len(run.named - infected)} of {site.hosts - len(infected):,}",
    )


def captures(_):
    print(python("-m", "benchmarks.detect_hosts").stdout)


def outbreak(inputs):
    sites = {copies: inputs.large_site(200, copies) for copies in (1, 10)}
    table(
        ["hosts for each infection", "infected named", "others named"],
        [[copies, *findings(site, detected(inputs, site.logs))] for copies, site in sites.items()],
    )


def beacons(inputs):
    site = inputs.busy_site()
    run = detected(inputs, site.logs)
    table(
        ["flows", "beacons named", "others named", "peak MB"],
        [[f"{run.flows:,}", *findings(site, run), f"{run.megabytes:,.0f}"]],
    )


def race(inputs, title, logs, home=HOME, with_model=False):
    """Time the detector against Polars on the same files, and return a table's rows."""
    works = {"Polars": partial(parsed, logs), "behaviours": partial(detected, inputs, logs, home)}
    if with_model:
        works["with a model"] = partial(detected, inputs, logs, home, [inputs.model])
    runs = best_of(works, inputs.turns)
    polars = runs.pop("Polars")
    for name, run in runs.items():
        if run.flows != polars.flows:
            print(f"{title}, {name}: {run.flows:,} flows from {polars.flows:,} rows")
        times = (f"{polars.seconds:.2f}", f"{run.seconds:.2f}", f"{polars.flows / run.seconds:,.0f}")
        share = polars.seconds / run.seconds
        yield [f"{title}, {name}", f"{polars.flows:,}", *times, f"{share:.2f}", f"{run.megabytes:,.0f}"]


RACE = ["", "flows", "Polars' seconds", "seconds", "flows a second", "share of Polars' rate", "peak MB"]


def speed(inputs):
    warm_up(inputs, [inputs.model])
    large = inputs.large_site(5000)
    sites = {f"{large.hosts:,} hosts": large, "campus": inputs.campus()}
    table(
        RACE,
        [row for title, site in sites.items() for row in race(inputs, title, site.logs, site.home, True)],
    )


def cores(inputs):
    most, logs = len(os.sched_getaffinity(0)), inputs.large_site(5000).logs
    counts = sorted({most, *(1 << n for n in range(most.bit_length()))})
    runs = best_of({count: partial(detected, inputs, logs, cores=count) for count in counts}, inputs.turns)
    table(
        ["cores", "flows a second", "times one core's"],
        [[count, f"{run.rate:,.0f}", f"{run.rate / runs[1].rate:.2f}"] for count, run in runs.items()],
    )


def size(inputs):
    sites = [inputs.large_site(hosts) for hosts in (5000, 20_000)]
    runs = best_of({site: partial(detected, inputs, site.logs) for site in sites}, inputs.turns)
    rows = []
    for site, run in runs.items():
        missed = sorted(one["capture"] for host, one in site.infected.items() if host not in run.named)
        cost = f"{runs[sites[0]].rate / run.rate:.2f}"
        rows.append(
            [
                f"{site.hosts:,}",
                f"{run.flows:,}",
                *findings(site, run),
                f"{run.megabytes:,.0f}",
                cost,
                ", ".join(missed),
            ]
        )
    table(["hosts", "flows", "infected named", "others named", "peak MB", "cost of a flow", "missed"], rows)


def flood(inputs):
    """Make a flood in which each source sends one of IoT-23's flows within an hour, to one of
    1,000 targets.
    """
    sources = inputs.scaled(MILLION)
    number = pl.int_range(sources)
    flows = real_log("iot23").filter(pl.col("detailed-label") != "-")
    flows = flows.sample(sources, with_replacement=True, seed=inputs.seed).with_columns(
        (busy_site.MIDNIGHT + number * 3600 / sources).alias("ts"),
        pl.format("100.{}.{}.{}", 64 + number // 65536, number // 256 % 256, number % 256).alias("id.orig_h"),
        pl.format("10.2.{}.{}", number % 4, number // 4 % 250).alias("id.resp_h"),
    )
    with inputs.scratch() as work:
        run = detected(inputs, [write_log(Path(work, "conn.log"), flows)], model=[inputs.model])
    print(f"{sources:,} outside sources, with a model: {run.megabytes:,.0f} MB, {run.rate:,.0f} a second\n")


def delay(inputs):
    """Measure the delay to an alert.

    Twenty times, ten minutes of 2,000 flows with a new sweep are appended.
    """
    random, delays = np.random.default_rng(inputs.seed), []
    favourites = busy_site.favourites_of(200, random)

    def ordinary(turn):
        began = busy_site.MIDNIGHT + 600 * turn
        return busy_site.connections(*busy_site.browsing(favourites, 2000, began, 600, random), random)

    with inputs.scratch() as work:
        log, out = write_log(Path(work, "conn.log"), ordinary(-1)), Path(work, "alerts.jsonl")
        options = ("--home", HOME, "--state", Path(work, "state"), "--to", out)
        with detecting(log, *options, stderr=subprocess.PIPE) as process:
            process.stderr.readline()
            for turn in range(inputs.scaled(20, least=3)):
                host, flows = f"10.3.0.{turn + 1}", ordinary(turn)
                flows = pl.concat([flows, as_sweep(flows[:200], host, turn)], how="vertical_relaxed")
                text = write_log(Path(work, "part"), flows.sort("ts")).read_bytes()
                time.sleep(0.5 + random.random() / 2)
                with log.open("ab") as file:
                    file.write(text.split(b"\n", 3)[3])
                began = time.perf_counter()
                until(lambda host=host: host in [alert["fedids"].get("host") for alert in alerts_in(out)])
                delays.append(time.perf_counter() - began)
    print(f"arrival to alert: median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s\n")


def as_sweep(flows, host, network):
    """Turn flows into unanswered probes of port 445, each to another home address."""
    probe = {"id.orig_h": host, "id.resp_p": 445, "service": "-", "conn_state": "S0", "history": "S"}
    probe |= dict.fromkeys(["duration", "orig_bytes", "resp_bytes", "resp_pkts", "resp_ip_bytes"], 0)
    return flows.with_columns(
        *(
            pl.lit(value).alias(name)
            for name, value in (probe | {"orig_pkts": 1, "orig_ip_bytes": 52}).items()
        ),
        pl.format("10.4.{}.{}", pl.lit(network), pl.int_range(pl.len()) + 1).alias("id.resp_h"),
        pl.col("uid") + "s",
    )


def names(inputs):
    site = inputs.large_site(1000)
    with inputs.scratch() as work:
        write_names(site.logs, Path(work))
        kinds = {"conn.log": ["conn"], "with dns.log and ssl.log": ["conn", "dns", "ssl"]}
        logs = {
            title: [log for kind in own for log in sorted(Path(work).glob(f"{kind}*"))]
            for title, own in kinds.items()
        }
        flows = (
            read_log(site.logs[0]).sample(inputs.scaled(MILLION), with_replacement=True, seed=0).sort("ts")
        )
        made_up = name_logs(flows, pl.format("{}.example", pl.int_range(pl.len()).hash()))
        logs["a million random names"] = [site.logs[0]]
        for kind in ("dns", "ssl"):
            logs["a million random names"].append(Path(work, f"random-{kind}.log"))
            logs["a million random names"][-1].write_bytes(as_table(kind, made_up[kind]))
        table(RACE, [row for title, own in logs.items() for row in race(inputs, title, own)])


def formats(inputs):
    logs = inputs.large_site(200, 1).logs[: inputs.scaled(24)]
    with inputs.scratch() as work:
        files = in_formats(logs, Path(work))
        table(RACE, [row for format, file in files.items() for row in race(inputs, format, [file])])


PARTS = {
    part.__name__: part
    for part in (captures, outbreak, beacons, speed, cores, size, flood, delay, names, formats)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the logs and models between runs")
    parser.add_argument("--seed", type=int, default=0, help="another seed makes other sites")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the sizes, for a quick try")
    parser.add_argument("--turns", type=int, default=2, help="a time is the best of this many")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as temporary:
        inputs = Inputs(arguments.keep or Path(temporary), arguments.seed, arguments.scale, arguments.turns)
        inputs.folder.mkdir(parents=True, exist_ok=True)
        warm_up(inputs)
        for name in arguments.parts:
            print(f"## {name}\n", flush=True)
            PARTS[name](inputs)


if __name__ == "__main__":
    main()
