"""Rates, memory and delay of `score` and `detect`.

python -m benchmarks.detect_speed [rates] [score] [memory] [delay] [--keep FOLDER]

`score` needs .venv-bench, with fedids, pandas and torch. `--keep` reuses the logs and models between runs.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.detect_logs import FIELDS, FOLDER, campus, real_log, simulate, train, write_log
from fedids.detection.calibration import calibrate
from fedids.detection.run import detect
from fedids.flows import stream_flows
from fedids.models.evaluation import score_rows, write_scores
from fedids.models.file import load_model, save_model
from fedids.models.scoring import reading_options
from tests.detection.support import alerts_in, detecting, until

TORCH_PYTHON = Path(__file__).parents[1] / ".venv-bench/bin/python"
MILLION, HOME = 1_000_000, ["147.32.0.0/16"]
# The peak is read by the process itself: its parent's memory would count in wait4's figure.
PEAK = "from fedids.cli.main import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"


def prepare(folder):
    if (folder / "site.safetensors").exists():
        return
    rows = pl.read_csv(FOLDER.parents[1] / "data/cicids2017/cicids2017-subset.csv.gz", infer_schema=False)
    rows.columns = [*(f"x{n}" for n in range(rows.width - 1)), "label"]
    rows.write_csv(folder / "labelled.csv")
    table_model = simulate(folder, "--data", folder / "labelled.csv", "--sites", 3, "--rounds", 3)
    save_model(table_model, folder / "table.safetensors")
    rows.drop("label").sample(MILLION // 2, with_replacement=True, seed=0).write_csv(folder / "table.csv")
    model = train(folder, {name: real_log(name) for name in ("benign", "iot23")})
    save_model(model, folder / "model.safetensors")
    save_model(
        calibrate(model, write_log(folder / "conn.log", campus(2 * MILLION)), home=HOME),
        folder / "site.safetensors",
    )


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def best_of(works, turns=3):
    """Taking turns, so that a busy moment of the machine falls on all alike."""
    times = [{name: work() for name, work in works.items()} for _ in range(turns)]
    return {name: min(turn[name] for turn in times) for name in works}


def rates(folder):
    log, site = folder / "conn.log", folder / "site.safetensors"
    plain = {"separator": "\t", "has_header": False, "null_values": "-", "quote_char": None}
    numbers = [name for name in FIELDS if name.endswith(("_p", "_bytes", "_pkts"))]
    schema = dict.fromkeys(FIELDS[:-2], pl.String) | dict.fromkeys(numbers, pl.Int64)
    schema |= {"ts": pl.Float64, "duration": pl.Float64}
    works = {
        "Polars alone": lambda: pl.read_csv(log, skip_rows=3, schema=schema, **plain),
        "behaviours alone": lambda: detect(None, log, to=folder / "alerts.jsonl", home=HOME),
        **{
            name: lambda model=model: detect(
                model, log, to=folder / "alerts.jsonl", state=tempfile.mkdtemp(dir=folder), home=HOME
            )
            for name, model in (("behaviours, --state", None), ("with a model, --state", site))
        },
    }
    rows = works["Polars alone"]().height
    best = best_of({name: lambda work=work: seconds(work) for name, work in works.items()}, turns=2)
    for name, took in best.items():
        print(f"{name}: {rows / took:,.0f} flows a second, {best['Polars alone'] / took:.2f} of Polars")


def score(folder):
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
    logs = {"ten million flows": campus(10 * MILLION), "a million sources": many_sources()}
    for name, slices in logs.items():
        log, out = folder / "big.log", Path(tempfile.mkdtemp(dir=folder), "alerts.jsonl")
        write_log(log, slices)
        for model in ([], [folder / "site.safetensors"]):
            home = ["--home", HOME[0]] * ("flows" in name)
            arguments = (*model, log, *home, "--state", tempfile.mkdtemp(dir=folder), "--to", out)
            done = subprocess.run(
                [sys.executable, "-c", PEAK, "detect", *arguments],
                capture_output=True,
                text=True,
                check=True,
            )
            peak = int(done.stdout.split("VmHWM:")[1].split()[0]) * 1024
            print(f"{name}, {len(model)} model: {peak / 1e6:,.0f} MB; {done.stderr.splitlines()[0]}")
        log.unlink()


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
    parts = {part.__name__: part for part in (rates, score, memory, delay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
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
