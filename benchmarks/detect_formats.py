"""The same flows in several log formats, and how long Polars takes to read every column of such logs.

python -m benchmarks.detect_formats LOG...
python -m benchmarks.detect_formats --names CONN_LOG...

The first prints the rows and the seconds. Python's start-up is not counted. The second makes a lookup, a
handshake and a request for each flow, and prints how fast fedids reads each log for detection.
"""

import gzip
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import zstandard

from fedids.flows import ReadOptions, stream_flows
from fedids.flows.record import records_in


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
        schema=schema | {name: pl.Float64 for name in ("ts", "duration") if name in schema},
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


def as_json(records):
    """Write rows as Zeek's JSON, which leaves out a field that has no value."""
    return pl.Series([records.write_ndjson()]).str.replace_all(r',"[\w.]+":null', "").item().encode()


def as_table(log, records):
    cells = records.with_columns(
        pl.col(pl.List(pl.String)).list.join(","), pl.col(pl.Boolean).replace_strict({True: "T", False: "F"})
    )
    text = cells.write_csv(separator="\t", null_value="-", quote_style="never", float_precision=6)
    return f"#separator \\x09\n#path\t{log}\n#fields\t{text}".encode()


def name_logs(flows, name=None):
    """Make a dns.log, an ssl.log and an http.log with Zeek's usual columns, and a row for each flow."""
    server, text, unset = pl.col("id.resp_h"), pl.lit, pl.lit(None, pl.String)
    if name is None:
        name = pl.format("www.site{}.example.org", pl.int_range(pl.len()).hash() % 50_000)
    digest = pl.format("{}{}", *(pl.col("id.orig_h").hash(seed) % 50 + 10**15 for seed in (0, 1)))
    ends = flows.select("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p")
    dns = ends.with_columns(
        **{"proto": text("udp"), "trans_id": pl.col("id.orig_p"), "rtt": 0.012345, "query": name},
        **{"qclass": 1, "qclass_name": text("C_INTERNET"), "qtype": 1, "qtype_name": text("A"), "rcode": 0},
        **{"rcode_name": text("NOERROR"), "AA": False, "TC": False, "RD": True, "RA": True, "Z": 0},
        answers=pl.concat_list(text("edge.cdn.example.net"), server),
        **{"TTLs": text("300.000000,60.000000"), "rejected": False},
    )
    ssl = ends.with_columns(
        **{"version": text("TLSv13"), "cipher": text("TLS_AES_128_GCM_SHA256"), "curve": text("x25519")},
        **{"server_name": name, "resumed": False, "last_alert": unset, "next_protocol": unset},
        **{"established": True, "ssl_history": text("CsiI"), "cert_chain_fps": unset},
        **{"client_cert_chain_fps": unset, "sni_matches_cert": True, "validation_status": text("ok")},
        **{"ja3": digest, "ja3s": digest},
    )
    http = ends.with_columns(
        **{"trans_depth": 1, "method": text("GET"), "host": name},
        **{"uri": pl.format("/static/{}/page.html?v=2", "uid"), "referrer": unset, "version": text("1.1")},
        user_agent=text("Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"),
        **{"origin": unset, "request_body_len": 0, "response_body_len": 4200, "status_code": 200},
        **{"status_msg": text("OK"), "info_code": unset, "info_msg": unset, "tags": text("(empty)")},
        **dict.fromkeys(("username", "password", "proxied", "orig_fuids", "orig_filenames"), unset),
        **{"orig_mime_types": unset, "resp_fuids": pl.col("uid"), "resp_filenames": unset},
        resp_mime_types=pl.concat_list(text("text/html")),
    )
    return {"dns": dns, "ssl": ssl, "http": http}


def write_names(logs, folder):
    """Give each web flow a lookup and a handshake. A tenth of the servers have unknown names."""
    server = pl.col("id.resp_h").hash()
    name = pl.format(
        "www{}.{}",
        server % 10**5,
        pl.when(server % 10 > 0)
        .then(pl.lit("example.org"))
        .otherwise(pl.format("site{}.example", server % 10**5)),
    )
    for log in logs:
        (folder / log.name).symlink_to(log)
        flows = read_log(log).filter(pl.col("id.resp_p").is_in([80, 443])).sort("ts")
        for kind in ("dns", "ssl"):
            records = name_logs(flows, name)[kind]
            (folder / log.name.replace("conn", kind)).write_bytes(as_table(kind, records))


def print_reading_rates(logs, repeats=5):
    """Print the best rate of each log, by processor time, so that other work on the machine counts less."""
    flows = pl.concat(map(read_log, logs))
    print("| log | MB a second | rows a second |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for log, records in ({"conn": flows} | name_logs(flows)).items():
            for name, content in ((f"{log}.log", as_table(log, records)), (f"{log}.json", as_json(records))):
                (path := Path(folder) / name).write_bytes(content)
                seconds = min(_seconds_to_read(path, records.height) for _ in range(repeats))
                print(f"| {name} | {len(content) / seconds / 1e6:.0f} | {records.height / seconds:,.0f} |")


def _seconds_to_read(path, rows):
    began = time.process_time()
    read = sum(records_in(flows).rows for flows in stream_flows(path, ReadOptions(activity=True)))
    assert read == rows, f"{path.name} gave {read} of its {rows} rows"
    return time.process_time() - began


def in_formats(logs, folder):
    """Write the flows of Zeek tables as one file in each format. Return the files by the formats' names."""
    lines = [log.read_bytes().splitlines(keepends=True) for log in logs]
    header = [line for line in lines[0] if line.startswith(b"#")]
    rows = [line for some in lines for line in some if not line.startswith(b"#")]
    text, flows = b"".join(header + rows), pl.concat(map(read_log, logs))
    contents = {
        ("Zeek table", "conn.log"): text,
        ("Zeek JSON", "conn.json"): as_json(flows),
        ("EVE", "eve.json"): as_eve(flows).write_ndjson().encode(),
        ("gzip", "conn.log.gz"): gzip.compress(text, 6),
        ("zstd", "conn.log.zst"): zstandard.compress(text),
        ("1,000 lines", "short.log"): b"".join(header + rows[:1000]),
    }
    for (_, name), content in contents.items():
        (folder / name).write_bytes(content)
    return {format: folder / name for format, name in contents}


if __name__ == "__main__":
    if sys.argv[1] == "--names":
        print_reading_rates(list(map(Path, sys.argv[2:])))
    else:
        began = time.perf_counter()
        print(sum(read_log(Path(log)).height for log in sys.argv[1:]), time.perf_counter() - began)
