"""Real Zeek flows, written again as other sensors would have logged them, or played out as packets."""

import shutil
import socket
import subprocess

import dpkt
import polars as pl

from fedids.flows.writing import write_flows

c = pl.col
_FLAGS = {"closed": (27, 27), "reset": (30, 26), "open": (26, 26), "rejected": (2, 20), "unanswered": (2, 0)}
_MOST_PACKETS = 12


def _flags(side):
    return c("state").replace_strict({state: flags[side] for state, flags in _FLAGS.items()}, default=0)


def _prepared(table):
    table = table.filter(c("protocol").is_in([6, 17]), c("src_packets") > 0, ~c("src_ip").str.contains(":"))
    return table.with_columns(
        c("^(src|dst)_(packets|bytes)$").fill_null(0).cast(int),
        end=c("start") + pl.duration(microseconds=c("duration").fill_null(0) * 1e6),
        proto=c("protocol").replace_strict({6: "TCP", 17: "UDP"}),
    )


def zeek(flows, table, path):
    """Write the log's own lines, by way of a table that keeps Zeek's columns."""
    kept = table.join(_prepared(table), "row", "semi")
    write_flows([type(flows)(kept, flows.format, flows.source, flows.counts)], path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def suricata(_, table, path):
    """Write the flows as Suricata does, which counts Ethernet frames and gives each side's TCP flags."""
    start, end = (c(name).dt.strftime("%Y-%m-%dT%H:%M:%S%.6f+0000") for name in ("start", "end"))
    hexadecimal = {flags: f"{flags:02x}" for flags in range(32)}
    sides = {"toserver": "src", "toclient": "dst"}
    _prepared(table).select(
        "src_ip",
        "src_port",
        "proto",
        timestamp=end,
        flow_id=c("row") + 1,
        event_type=pl.lit("flow"),
        dest_ip="dst_ip",
        dest_port="dst_port",
        app_proto=c("zeek.service").replace({"ssl": "tls"}),
        flow=pl.struct(
            **{f"pkts_{name}": c(f"{side}_packets") for name, side in sides.items()},
            **{
                f"bytes_{name}": c(f"{side}_bytes") + 14 * c(f"{side}_packets")
                for name, side in sides.items()
            },
            start=start,
            end=end,
            state=pl.when(c("dst_packets") == 0).then(pl.lit("new")).otherwise(pl.lit("closed")),
            reason=pl.lit("timeout"),
        ),
        tcp=pl.when(protocol=6).then(
            pl.struct(
                tcp_flags_ts=_flags(0).replace_strict(hexadecimal),
                tcp_flags_tc=_flags(1).replace_strict(hexadecimal),
            )
        ),
    ).write_ndjson(path)
    return path


def netflow(_, table, path):
    """Write one record for each direction, with times in milliseconds, as goflow2 does."""
    records = [
        _prepared(table)
        .filter(c(f"{this}_packets") > 0)
        .select(
            "proto",
            type=pl.lit("NETFLOW_V9"),
            sampling_rate=0,
            tcp_flags=_flags(side) * (c("protocol") == 6),
            time_flow_start_ns=(c("start").dt.epoch("ms") + side) * 1_000_000,
            time_flow_end_ns=(c("end").dt.epoch("ms") + side) * 1_000_000,
            src_addr=f"{this}_ip",
            src_port=f"{this}_port",
            dst_addr=f"{other}_ip",
            dst_port=f"{other}_port",
            packets=f"{this}_packets",
            bytes=f"{this}_bytes",
        )
        for side, (this, other) in enumerate((("src", "dst"), ("dst", "src")))
    ]
    pl.concat(records).sort("time_flow_end_ns", maintain_order=True).write_ndjson(path)
    return path


def nfstream(_, table, path):
    """Write synthetic packets with the flows' times, sizes and endings, which fedids reads
    through NFStream.
    """
    packets = sorted(
        (packet for flow in _prepared(table).iter_rows(named=True) for packet in _packets(flow)),
        key=lambda packet: packet[0],
    )
    with path.with_suffix(".pcap").open("wb") as file:
        writer = dpkt.pcap.Writer(file, 65535)
        for time, frame in packets:
            writer.writepkt(frame, time)
    return path.with_suffix(".pcap")


def nfdump(flows, table, path):
    """Pass the same packets through the real nfpcapd and nfdump."""
    folder = path.with_suffix(".nfcapd")
    folder.mkdir()
    capture = nfstream(flows, table, path)
    subprocess.run(["nfpcapd", "-r", capture, "-w", folder, "-t", "86400"], check=True, capture_output=True)
    with path.open("wb") as file:
        subprocess.run(["nfdump", "-R", folder, "-o", "json"], stdout=file, check=True)
    shutil.rmtree(folder)
    return path


def _packets(flow):
    counts = [min(flow[f"{side}_packets"], _MOST_PACKETS) for side in ("src", "dst")]
    turns = sorted((n, side) for side, count in enumerate(counts) for n in range(count))
    ends = [(socket.inet_aton(flow[f"{side}_ip"]), flow[f"{side}_port"]) for side in ("src", "dst")]
    failed = flow["state"] in ("unanswered", "rejected")
    for place, (n, side) in enumerate(turns):
        (source, source_port), (target, port), name = ends[side], ends[1 - side], ("src", "dst")[side]
        data = bytes(min(max(flow[f"{name}_bytes"] // flow[f"{name}_packets"] - 40, 0), 1460))
        if flow["protocol"] == 17:
            segment = dpkt.udp.UDP(sport=source_port, dport=port, ulen=8 + len(data), data=data)
        else:
            last = {"closed": 17, "reset": 4}.get(flow["state"], 24) if n == counts[side] - 1 else 24
            flags = (2, 20 if failed else 18)[side] if n == 0 or failed else last
            segment = dpkt.tcp.TCP(sport=source_port, dport=port, flags=flags, data=data * (flags == 24))
        frame = dpkt.ethernet.Ethernet(
            data=dpkt.ip.IP(src=source, dst=target, p=flow["protocol"], data=segment)
        )
        yield (
            flow["start"].timestamp() + (flow["duration"] or 0) * place / max(len(turns) - 1, 1),
            bytes(frame),
        )


SENSORS = {writer.__name__: writer for writer in (zeek, suricata, netflow, nfstream, nfdump)}
