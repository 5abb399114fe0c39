"""What the detection benchmarks share: the real labelled Zeek logs, cut and spliced, and models of them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from fedids.flows import read_flows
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
    """Read a real log with every column as text, except `ts`."""
    text = (FOLDER / FILES[name]).read_bytes().replace(b"   ", b"\t")
    schema = dict.fromkeys(FIELDS, pl.String) | {"ts": pl.Float64}
    return pl.read_csv(
        text, separator="\t", comment_prefix="#", has_header=False, schema=schema, quote_char=None
    )


def write_log(path, tables, labelled=False):
    """Write a Zeek log from one table, or from slices one after another."""
    with path.open("wb") as file:
        fields = FIELDS if labelled else FIELDS[:-2]
        file.write(("#separator \\x09\n#path\tconn\n#fields\t" + "\t".join(fields) + "\n").encode())
        for table in [tables] if isinstance(tables, pl.DataFrame) else tables:
            table.select(fields).write_csv(
                file,
                separator="\t",
                include_header=False,
                float_precision=6,
                quote_style="never",
                null_value="-",
            )
    return path


def simulate(folder, *arguments):
    """Train a federation with default settings, and return its model.

    Masks are off, as they change no result.
    """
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


def campus(flows):
    """Yield slices of a big Zeek log: the real campus capture, with its 72,000 sources, repeated in time."""
    table, c = read_flows(FOLDER.parents[1] / "captures/ctu13-6-menti.binetflow.gz").table, pl.col
    states = {"unanswered": "S0", "rejected": "REJ", "reset": "RSTO", "closed": "SF", "open": "S1"}
    names = {"src_ip": "id.orig_h", "src_port": "id.orig_p", "dst_ip": "id.resp_h", "dst_port": "id.resp_p"}
    for side, zeek in (("src", "orig"), ("dst", "resp")):
        names |= {f"{side}_packets": f"{zeek}_pkts", f"{side}_bytes": f"{zeek}_ip_bytes"}
    log = table.filter(c("protocol").is_in([1, 6, 17])).select(
        *((c(old) if old.endswith("ip") else c(old).cast(int)).alias(new) for old, new in names.items()),
        ts=c("start").dt.epoch("us") / 1e6,
        duration="duration",
        proto=c("protocol").replace_strict({1: "icmp", 6: "tcp", 17: "udp"}),
        conn_state=c("state").replace_strict(states, default="OTH"),
    )
    log = log.with_columns(pl.lit("-").alias(name) for name in FIELDS if name not in log)
    length = log["ts"].max() - log["ts"].min()
    for turn in range(-(-flows // log.height)):
        uid = pl.format("C{}x{}", pl.lit(turn), pl.int_range(10**14, 10**14 + log.height))
        yield log.with_columns(c("ts") + turn * length, uid=uid)
