"""One made-up connection, written as each tool would write it."""

import json

from fedids.flows import read_flows

CLIENT, SERVER = "192.0.2.10", "198.51.100.7"
# 6 packets and 900 IP bytes out, 5 and 4,200 back, over 1.5 s from 2024-04-19 10:00:00 UTC.
EPOCH = 1713520800

ZEEK_FIELDS = {
    "ts": EPOCH,
    "uid": "Cx1",
    "id.orig_h": CLIENT,
    "id.orig_p": 50000,
    "id.resp_h": SERVER,
    "id.resp_p": 80,
    "proto": "tcp",
    "service": "http",
    "duration": 1.5,
    "orig_bytes": 660,
    "resp_bytes": 4000,
    "conn_state": "SF",
    "missed_bytes": 0,
    "history": "ShADadFf",
    "orig_pkts": 6,
    "orig_ip_bytes": 900,
    "resp_pkts": 5,
    "resp_ip_bytes": 4200,
}


def line(cells, separator=","):
    return separator.join(map(str, cells)) + "\n"


def table(*records, separator=","):
    return line(records[0], separator) + "".join(line(record.values(), separator) for record in records)


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zeek(*changes):
    records = [ZEEK_FIELDS | change for change in changes or [{}]]
    return "#separator \\x09\n#path\tconn\n#fields\t" + table(*records, separator="\t")


def nfdump_record(**changes):
    record = {"ts": "2024-04-19 10:00:00", "td": 1.5, "sa": CLIENT, "da": SERVER, "sp": 50000, "dp": 80}
    return record | {"pr": "TCP", "flg": "...AP.SF", "ipkt": 6, "ibyt": 900, "opkt": 0, "obyt": 0} | changes


def nfdump_reply(**changes):
    return nfdump_record(sa=SERVER, da=CLIENT, sp=80, dp=50000, ipkt=5, ibyt=4200, td=1.4) | changes


def eve_flow(flow_id=1):
    return {
        "timestamp": "2024-04-19T12:10:00.000000+0200",
        "flow_id": flow_id,
        "event_type": "flow",
        **{"src_ip": CLIENT, "src_port": 50000, "dest_ip": SERVER, "dest_port": 80, "proto": "TCP"},
        "flow": {
            **{"pkts_toserver": 6, "pkts_toclient": 5, "bytes_toserver": 984, "bytes_toclient": 4270},
            **{"start": "2024-04-19T12:00:00.000000+0200", "end": "2024-04-19T12:00:01.500000+0200"},
        },
        "tcp": {"tcp_flags_ts": "1b", "tcp_flags_tc": "1b"},
    }


def goflow2(*, back=False, **changes):
    ends = [(CLIENT, 50000), (SERVER, 80)][:: -1 if back else 1]
    return {
        **{"type": "IPFIX", "sampling_rate": 0, "proto": "TCP", "tcp_flags": 27},
        **{"time_flow_start_ns": EPOCH * 10**9, "time_flow_end_ns": EPOCH * 10**9 + 1_500_000_000},
        **{"src_addr": ends[0][0], "src_port": ends[0][1], "dst_addr": ends[1][0], "dst_port": ends[1][1]},
        **({"packets": 5, "bytes": 4200} if back else {"packets": 6, "bytes": 900}),
        **changes,
    }


_NFDUMP_JSON = [
    {
        **{"first": "2024-04-19T10:00:00.000", "last": "2024-04-19T10:00:01.500", "proto": 6},
        **{"in_packets": r["ipkt"], "in_bytes": r["ibyt"], "tcp_flags": r["flg"]},
        **{"src4_addr": r["sa"], "src_port": r["sp"], "dst4_addr": r["da"], "dst_port": r["dp"]},
    }
    for r in (nfdump_record(), nfdump_reply())
]
CIC = (
    "Src IP,Src Port,Dst IP,Dst Port,Protocol,Timestamp,Flow Duration,Tot Fwd Pkts,Tot Bwd Pkts,"
    "TotLen Fwd Pkts,TotLen Bwd Pkts,Flow Byts/s,Fwd Header Len,Bwd Header Len,Label\n"
    f"{CLIENT},50000,{SERVER},80,6,19/04/2024 10:00:00 AM,1500000,6,5,660,4000,3106.67,120,100,BENIGN\n"
)
KDD = line([2, "tcp", "http", "SF", 660, 4000, *[0] * 35, "neptune", 21])

# name: (the format that it must be recognised as, content)
SAMPLES = {
    "zeek-tsv": ("zeek", zeek()),
    "zeek-json": ("zeek", json_lines(ZEEK_FIELDS)),
    "suricata": ("suricata", json_lines(eve_flow())),
    "argus": (
        "argus",
        "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,SrcPkts\n"
        f"2024/04/19 10:00:00.000000,1.5,tcp,{CLIENT},50000,   ->,{SERVER},80,FSPA_FSPA,11,5254,984,6\n",
    ),
    "nfdump-csv": ("nfdump", table(nfdump_record(), nfdump_reply())),
    "nfdump-1.7.5": (
        "nfdump",
        "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"
        f"2024-04-19 10:00:00.100,1.400,6,{SERVER},80,{CLIENT},50000,5,4200,1\n"
        f"2024-04-19 10:00:00.000,1.450,6,{CLIENT},50000,{SERVER},80,6,900,1\n",
    ),
    "nfdump-json": ("nfdump", json.dumps(_NFDUMP_JSON, indent=1) + "\n"),
    "goflow2": ("goflow2", json_lines(goflow2(back=True), goflow2())),
    "nfstream": (
        "nfstream",
        "src_ip,src_port,dst_ip,dst_port,protocol,bidirectional_first_seen_ms,bidirectional_duration_ms,"
        "src2dst_packets,src2dst_bytes,dst2src_packets,dst2src_bytes\n"
        f"{CLIENT},50000,{SERVER},80,6,{EPOCH}000,1500,6,984,5,4270\n",
    ),
    "cicflowmeter": ("cicflowmeter", CIC),
    **{
        f"cicflowmeter-python-{unit}": (
            "cicflowmeter-python",
            "src_ip,dst_ip,src_port,dst_port,protocol,timestamp,flow_duration,flow_byts_s,flow_pkts_s,"
            "tot_fwd_pkts,tot_bwd_pkts,totlen_fwd_pkts,totlen_bwd_pkts\n"
            f"{CLIENT},{SERVER},50000,80,6,2024-04-19 10:00:00,{duration},3502.7,7.333,6,5,984,4270\n",
        )
        for unit, duration in (("seconds", 1.5), ("microseconds", 1500000))
    },
    "netflow-v2": (
        "netflow-v2",
        "IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,L7_PROTO,IN_BYTES,IN_PKTS,OUT_BYTES,"
        "OUT_PKTS,CLIENT_TCP_FLAGS,SERVER_TCP_FLAGS,FLOW_DURATION_MILLISECONDS,Label,Attack,Dataset\n"
        f"{CLIENT},50000.0,{SERVER},80.0,6.0,7.178,900,6,4200,5,27,27,4293467,1.0,xss,NF-ToN\n",
    ),
    "unsw-nb15": (
        "unsw-nb15",
        line([CLIENT, 50000, SERVER, "0x0050", "tcp", "FIN", 1.5, 900, 4200, *[0] * 4, "http", 0, 0, 6, 5])[
            :-1
        ]
        + line(["", *[0] * 10, EPOCH, *[0] * 18, " Backdoors ", 1]),
    ),
    "nsl-kdd": ("nsl-kdd", KDD.replace("2,", "1.5,", 1)),
    "common": (
        "common",
        "start,duration,src_ip,src_port,dst_ip,dst_port,protocol,src_packets,dst_packets,src_bytes,dst_bytes\n"
        f"2024-04-19T10:00:00Z,1.5,{CLIENT},50000,{SERVER},80,6,6,5,900,4200\n",
    ),
}


def read(folder, content, options=None, name="input"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_flows(path, options)
