"""The same flows in several log formats, and how long Polars takes to read every column of such logs.

python -m benchmarks.detect_formats LOG...

This prints the rows and the seconds. Python's start-up is not counted.
"""

import gzip
import sys
import time
from pathlib import Path

import polars as pl
import zstandard


def read_log(path):
    """Read a Zeek table, which may be compressed, or JSON lines."""
    if path.suffix == ".json":
        return pl.read_ndjson(path, infer_schema_length=1000)
    with {".gz": gzip.open, ".zst": zstandard.open}.get(path.suffix, open)(path, "rt") as file:
        header = [line for line in file.read(2000).splitlines() if line.startswith("#")]
    names = next(line.split()[1:] for line in header if line.startswith("#fields"))
    schema = {name: pl.Int64 if name.endswith(("_p", "_bytes", "_pkts")) else pl.String for name in names}
    return pl.read_csv(
        path,
        schema=schema | {"ts": pl.Float64, "duration": pl.Float64},
        **{"separator": "\t", "has_header": False, "null_values": "-", "quote_char": None},
        skip_rows=len(header),
    )


def as_eve(flows):
    c = pl.col

    def moment(seconds):
        return (
            (seconds * 1e6).cast(pl.Int64).cast(pl.Datetime("us")).dt.strftime("%Y-%m-%dT%H:%M:%S%.6f+0000")
        )

    duration, answered = c("duration").fill_null(0), c("resp_pkts") > 0
    return flows.select(
        timestamp=moment(c("ts") + duration),
        flow_id=pl.int_range(pl.len()) + 10**15,
        event_type=pl.lit("flow"),
        src_ip="id.orig_h",
        src_port="id.orig_p",
        dest_ip="id.resp_h",
        dest_port="id.resp_p",
        proto=c("proto").str.to_uppercase(),
        flow=pl.struct(
            pkts_toserver="orig_pkts",
            pkts_toclient="resp_pkts",
            bytes_toserver="orig_ip_bytes",
            bytes_toclient="resp_ip_bytes",
            start=moment(c("ts")),
            end=moment(c("ts") + duration),
            age=duration.cast(pl.Int64),
            state=pl.when(answered).then(pl.lit("closed")).otherwise(pl.lit("new")),
            reason=pl.lit("timeout"),
            alerted=False,
        ),
    )


def in_formats(logs, folder):
    """Write the flows of Zeek tables as one file in each format. Return the files by the formats' names."""
    lines = [log.read_bytes().splitlines(keepends=True) for log in logs]
    header = [line for line in lines[0] if line.startswith(b"#")]
    rows = [line for some in lines for line in some if not line.startswith(b"#")]
    text, flows = b"".join(header + rows), pl.concat(map(read_log, logs))
    # Zeek leaves out a field that has no value.
    zeek_json = pl.Series([flows.write_ndjson()]).str.replace_all(r',"[\w.]+":null', "").item()
    contents = {
        ("Zeek table", "conn.log"): text,
        ("Zeek JSON", "conn.json"): zeek_json.encode(),
        ("EVE", "eve.json"): as_eve(flows).write_ndjson().encode(),
        ("gzip", "conn.log.gz"): gzip.compress(text, 6),
        ("zstd", "conn.log.zst"): zstandard.compress(text),
        ("1,000 lines", "short.log"): b"".join(header + rows[:1000]),
    }
    for (_, name), content in contents.items():
        (folder / name).write_bytes(content)
    return {format: folder / name for format, name in contents}


if __name__ == "__main__":
    began = time.perf_counter()
    print(sum(read_log(Path(log)).height for log in sys.argv[1:]), time.perf_counter() - began)
