"""Rates, stages, memory and delay of `detect`, on the campus capture repeated in time as one Zeek log.

python -m benchmarks.detect_speed [rates] [cores] [stages] [memory] [delay] [score] [--keep FOLDER]

All but `score` run by default, in about four minutes. It needs .venv-bench, with fedids, pandas and torch.
`--keep` reuses the logs and models between runs.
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
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import table
from benchmarks.detect_logs import FOLDER, campus, real_log, simulate, train, write_log
from fedids.detection.model.calibration import calibrate
from fedids.flows import stream_flows
from fedids.models.evaluation import score_rows, write_scores
from fedids.models.file import load_model, save_model
from fedids.models.scoring import reading_options
from tests.detection.support import alerts_in, detecting, until

TORCH_PYTHON = Path(__file__).parents[1] / ".venv-bench/bin/python"
MILLION, HOME = 1_000_000, "147.32.0.0/16"
# A process reads its own peak: its parent's memory would count in wait4's figure.
DETECT = "from fedids.cli.main import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"
PARSE = """
import sys, time
import polars as pl
names = open(sys.argv[1]).read(999).split("#fields")[1].splitlines()[0].split()
schema = {name: pl.Int64 if name.endswith(("_p", "_bytes", "_pkts")) else pl.String for name in names}
schema |= {"ts": pl.Float64, "duration": pl.Float64}
plain = {"separator": "\\t", "has_header": False, "null_values": "-", "quote_char": None, "skip_rows": 3}
began = time.perf_counter()
if sys.argv[2] == "whole":
    rows = pl.read_csv(sys.argv[1], schema=schema, **plain).height
else:
    rows = sum(map(len, pl.scan_csv(sys.argv[1], schema=schema, **plain).collect_batches()))
print(rows, time.perf_counter() - began)
"""


class Run(NamedTuple):
    seconds: float
    flows: int
    megabytes: float = 0

    @property
    def rate(self):
        return self.flows / self.seconds


def prepare(folder):
    if not (folder / "site.safetensors").exists():
        model = train(folder, {name: real_log(name) for name in ("benign", "iot23")})
        save_model(model, folder / "model.safetensors")
        once = write_log(folder / "once.log", campus(1))
        write_log(folder / "conn.log", campus(2 * MILLION))
        save_model(calibrate(model, once, home=[HOME]), folder / "site.safetensors")


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def best_of(works, turns=3):
    """Taking turns, so that a busy moment of the machine falls on all alike."""
    times = [{name: work() for name, work in works.items()} for _ in range(turns)]
    return {name: min(turn[name] for turn in times) for name in works}


def python(*arguments, cores=None):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = ["taskset", "-c", ",".join(map(str, allowed)), sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done


def parsed(log, how):
    """Polars reads every column, `whole` or as a `stream` that it discards. Its start-up is not counted."""
    rows, took = python("-c", PARSE, log, how).stdout.split()
    return Run(float(took), int(rows))


def detected(log, *model, home=HOME, program=("-c", DETECT), cores=None):
    """The whole process, from its start to the last alert, with a new state folder."""
    with tempfile.TemporaryDirectory(dir=log.parent) as work:
        arguments = (
            *model,
            log,
            "--home",
            home,
            "--state",
            Path(work, "state"),
            "--to",
            Path(work, "alerts.jsonl"),
        )
        began = time.perf_counter()
        done = python(*program, "detect", *arguments, cores=cores)
        took = time.perf_counter() - began
    if "VmHWM:" not in done.stdout:
        return json.loads(done.stdout)
    flows = re.search(r" in ([\d,]+) flows", done.stderr)[1].replace(",", "")
    return Run(took, int(flows), int(done.stdout.split("VmHWM:")[1].split()[0]) * 1024 / 1e6)


def race(log, site, turns):
    works = {
        "Polars, read_csv": partial(parsed, log, "whole"),
        "Polars, streaming": partial(parsed, log, "stream"),
        "behaviours": partial(detected, log),
        "with a model": partial(detected, log, site),
    }
    best = best_of(works, turns)
    whole, stream, *_ = best.values()
    assert len({run.flows for run in best.values()}) == 1
    table(
        [f"{whole.flows:,} flows", "flows a second", "of read_csv", "of streaming", "peak MB"],
        [
            [
                name,
                f"{run.rate:,.0f}",
                *(f"{run.rate / peer.rate:.2f}" for peer in (whole, stream)),
                round(run.megabytes) or "",
            ]
            for name, run in best.items()
        ],
    )


def rates(folder):
    race(folder / "conn.log", folder / "site.safetensors", turns=2)


def cores(folder):
    most = len(os.sched_getaffinity(0))
    counts = sorted({most, *(1 << n for n in range(most.bit_length()))})
    runs = {count: detected(folder / "conn.log", cores=count) for count in counts}
    table(
        ["cores", "flows a second, behaviours"], [[count, f"{run.rate:,.0f}"] for count, run in runs.items()]
    )


def stages(folder):
    log, program = folder / "conn.log", ("-m", "benchmarks.detect_stages")
    flows = parsed(log, "stream").flows
    runs = [detected(log, *model, program=program) for model in ([], [folder / "site.safetensors"])]
    table(
        ["processor seconds for a million flows", "behaviours", "with a model"],
        [[stage, *(f"{run[stage] / flows * MILLION:.2f}" for run in runs)] for stage in runs[0]],
    )


def score(folder):
    rows = pl.read_csv(FOLDER.parents[1] / "data/cicids2017/cicids2017-subset.csv.gz", infer_schema=False)
    rows.columns = [*(f"x{n}" for n in range(rows.width - 1)), "label"]
    rows.write_csv(folder / "labelled.csv")
    table_model = simulate(folder, "--data", folder / "labelled.csv", "--sites", 3, "--rounds", 3)
    save_model(table_model, folder / "table.safetensors")
    rows.drop("label").sample(MILLION // 2, with_replacement=True, seed=0).write_csv(folder / "table.csv")
    for model_file, log in (("model.safetensors", "conn.log"), ("table.safetensors", "table.csv")):
        compare_scores(folder / model_file, folder / log, folder / "ours.csv", folder / "theirs.csv")


def compare_scores(model_file, log, ours, theirs):
    def with_fedids():
        model = load_model(model_file)
        write_scores(score_rows(model, stream_flows(log, reading_options(model))), ours)

    command = [TORCH_PYTHON, "-m", "benchmarks.detect_pandas", model_file, log, theirs]
    works = {"ours": lambda: seconds(with_fedids), "theirs": lambda: float(subprocess.check_output(command))}
    best = best_of(works, turns=2)
    same = pl.read_csv(ours)["family"] == pl.read_csv(theirs)["family"]
    print(
        f"{log.name}: score {len(same) / best['ours']:,.0f} rows a second, pandas and PyTorch "
        f"{len(same) / best['theirs']:,.0f}: {best['theirs'] / best['ours']:.1f} times; "
        f"the same family for {same.mean():.3%} of rows"
    )


def many_sources():
    """A million sources within an hour, each sending one of IoT-23's flood flows, to a thousand targets."""
    flood = real_log("iot23").filter(pl.col("detailed-label") != "-")
    for part in range(10):
        number = pl.int_range(MILLION // 10) + part * MILLION // 10
        yield flood.sample(MILLION // 10, with_replacement=True, seed=part).with_columns(
            (1_700_006_400 + number * 0.0036).alias("ts"),
            pl.format("100.{}.{}.{}", 64 + number // 65536, number // 256 % 256, number % 256).alias(
                "id.orig_h"
            ),
            pl.format("10.2.{}.{}", number % 4, number // 4 % 250).alias("id.resp_h"),
        )


def memory(folder):
    site = folder / "site.safetensors"
    race(write_log(folder / "big.log", campus(10 * MILLION)), site, turns=1)
    run = detected(write_log(folder / "big.log", many_sources()), site, home="10.0.0.0/8")
    print(f"a million outside sources, with a model: {run.megabytes:,.0f} MB, {run.rate:,.0f} flows a second")
    (folder / "big.log").unlink()


def delay(folder):
    """A new host's command traffic is appended twenty times, among 2,000 ordinary flows each time."""
    iot, benign, random = real_log("iot23"), real_log("benign"), np.random.default_rng(0)
    attack, work = (
        iot.filter(pl.col("detailed-label") == "C&C")[1000:1020],
        Path(tempfile.mkdtemp(dir=folder)),
    )
    log, out, delays = write_log(work / "conn.log", benign[:10]), work / "alerts.jsonl", []
    with detecting(
        folder / "model.safetensors", log, "--state", work / "state", "--to", out, stderr=subprocess.PIPE
    ) as process:
        process.stderr.readline()
        for turn in range(20):
            host = f"10.3.0.{turn}"
            flows = pl.concat([benign[3000:5000], attack.with_columns(pl.lit(host).alias("id.orig_h"))])
            text = write_log(work / "part", flows.with_columns(pl.col("ts") + turn * 86400)).read_bytes()
            time.sleep(random.random() / 2)
            with log.open("ab") as file:
                file.write(text.split(b"\n", 3)[3])
            delays.append(
                seconds(lambda h=host: until(lambda: h in [a["fedids"].get("host") for a in alerts_in(out)]))
            )
    print(f"arrival to alert: median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s")


def main():
    parts = {part.__name__: part for part in (rates, cores, stages, memory, delay, score)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1])
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        prepare(folder)
        for name in arguments.parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
