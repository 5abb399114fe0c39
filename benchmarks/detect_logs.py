"""What the detection benchmarks share: the real labelled Zeek logs, cut and spliced, and models of them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from fedids.models.file import load_model

FOLDER = Path(__file__).resolve().parents[2] / "shared/formats/zeek-labelled"
FILES = {
    "benign": "ctu-2023-02-20-benign.conn.log.labeled",
    "iot23": "iot23-34-1.conn.log.labeled",
    "botnet": "ctu-botnet-4.conn.log.labeled",
}
FIELDS = [
    "ts",
    "uid",
    "id.orig_h",
    "id.orig_p",
    "id.resp_h",
    "id.resp_p",
    "proto",
    "service",
    "duration",
    "orig_bytes",
    "resp_bytes",
    "conn_state",
    "local_orig",
    "local_resp",
    "missed_bytes",
    "history",
    "orig_pkts",
    "orig_ip_bytes",
    "resp_pkts",
    "resp_ip_bytes",
    "tunnel_parents",
    "label",
    "detailed-label",
]


def real_log(name):
    """The log's cells as text, except `ts`."""
    text = (FOLDER / FILES[name]).read_bytes().replace(b"   ", b"\t")
    schema = dict.fromkeys(FIELDS, pl.String) | {"ts": pl.Float64}
    return pl.read_csv(
        text, separator="\t", comment_prefix="#", has_header=False, schema=schema, quote_char=None
    )


def write_log(path, tables, labelled=False):
    """From one table, or from slices one after another."""
    with path.open("wb") as file:
        fields = FIELDS if labelled else FIELDS[:-2]
        file.write(("#separator \\x09\n#path\tconn\n#fields\t" + "\t".join(fields) + "\n").encode())
        for table in [tables] if isinstance(tables, pl.DataFrame) else tables:
            table.select(fields).write_csv(
                file, separator="\t", include_header=False, float_precision=6, quote_style="never"
            )
    return path


def simulate(folder, *arguments):
    """The shared model of a federated run with default settings, without masks, which change no result."""
    run = tempfile.mkdtemp(dir=folder)
    options = ("--out", run, "--no-secure", "--no-baselines", *arguments)
    subprocess.run(
        [sys.executable, "-m", "fedids", "simulate", *map(str, options)], check=True, capture_output=True
    )
    return load_model(Path(run, "model.safetensors"))


def train(folder, sites, seed=0):
    logs = [
        f"--site={name}={write_log(folder / f'{name}.log', log, labelled=True)}"
        for name, log in sites.items()
    ]
    return simulate(folder, "--seed", seed, *logs)


def busy_site(flows):
    """Slices of a big log: the real benign day at hundreds of hosts, and the IoT-23 day at one in forty."""
    logs = [real_log("benign").sort("ts"), real_log("iot23").sort("ts")]
    logs = [log.with_columns(pl.col("ts") - log["ts"].min()) for log in logs]
    hosts = flows // logs[0].height + 1
    # Each host starts its day at another hour, so that the site is busy around the clock.
    for hour in range(24):
        parts = []
        for host in range(hosts):
            log = logs[host % 40 == 39]
            part = log.with_columns((pl.col("ts") + host * 7919) % 86400).filter(pl.col("ts") // 3600 == hour)
            parts.append(part.with_columns(pl.lit(f"10.1.{host // 250}.{host % 250}").alias("id.orig_h")))
        yield pl.concat(parts).sort("ts").with_columns(pl.col("ts") + 1_700_006_400)
