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

_ENDS = [(CLIENT, SERVER, 50000, 80, 6, 900), (SERVER, CLIENT, 80, 50000, 5, 4200)]
_START, _END = "2024-04-19T10:00:00", "2024-04-19T10:00:01.500"


def each_way(template):
    return "".join(template.format(*ends) + "\n" for ends in _ENDS)


def azure(*tuples):
    groups = [{"aclID": "a", "flowGroups": [{"rule": "any", "flowTuples": list(tuples)}]}]
    return json.dumps({"records": [{"time": _END, "flowRecords": {"flows": groups}}]})


def gcp(src, dst, src_port, dst_port, packets, size, reporter="SRC"):
    ends = {"src_ip": src, "dest_ip": dst, "src_port": src_port, "dest_port": dst_port, "protocol": 6}
    counts = {"packets_sent": str(packets), "bytes_sent": str(size - 40 * packets), "reporter": reporter}
    return {"jsonPayload": {"connection": ends, "start_time": _START + "Z", "end_time": _END + "Z", **counts}}


def eve_netflow(src, dst, src_port, dst_port, packets, size):
    counts = {"pkts": packets, "bytes": size + 14 * packets, "start": _START + "Z", "end": _END + "Z"}
    ends = {"src_ip": src, "src_port": src_port, "dest_ip": dst, "dest_port": dst_port, "proto": "TCP"}
    return {"timestamp": _END, "flow_id": 1, "event_type": "netflow", **ends, "netflow": counts}


def pan_os(kind="TRAFFIC", subtype="end", more=""):
    when = "2024/04/19 10:00:00"
    return (
        f'1,{when},0070,{kind},{subtype},1,{when},{CLIENT},{SERVER},,,"a, b",,,web,vsys1,in,out,e1,e2,log,'
        f"{when},7,1,50000,80,0,0,0x0,tcp,allow,5100,900,4200,11,{when},1.5,,0,1,0x0,,,0,6,5,tcp-fin{more}\n"
    )


FORTIGATE = (
    f'date=2024-04-19 time=12:00:01 eventtime={EPOCH + 1}500000000 tz="+0200" logid="0000000013" '
    f'type="traffic" subtype="forward" msg="a srcip=203.0.113.9" srcip={CLIENT} srcport=50000 '
    f"dstip={SERVER} dstport=80 proto=6 "
    'action="close" duration=1.5 sentbyte=900 rcvdbyte=4200 sentpkt=6 rcvdpkt=5\n'
)
ECS = {
    "@timestamp": _START + "Z",
    "event": {"dataset": "zeek.connection", "duration": 1_500_000_000},
    "source": {"ip": CLIENT, "port": 50000, "packets": 6, "bytes": 900},
    "destination": {"ip": SERVER, "port": 80, "packets": 5, "bytes": 4200},
    "network": {"transport": "tcp"},
}
_SECURITY_ONION = ECS | {
    "event": {"dataset": "zeek.conn", "duration": 1.5},
    **{"source": {"ip": CLIENT, "port": 50000}, "destination": {"ip": SERVER, "port": 80}},
    "client": {"packets": 6, "bytes": 660, "ip_bytes": 900},
    "server": {"packets": 5, "bytes": 4000, "ip_bytes": 4200},
    "connection": {"state": "SF"},
}
AWS = each_way(f"2 111122223333 eni-1 {{}} {{}} {{}} {{}} 6 {{}} {{}} {EPOCH} {EPOCH + 1}500 ACCEPT OK")
SAMPLES |= {
    "aws-default": ("aws-vpc", AWS),
    "aws-custom": (
        "aws-vpc",
        "srcaddr pkt-srcaddr dstaddr srcport dstport packets bytes protocol tcp-flags start end\n"
        + each_way(f"10.0.0.1 {{}} {{}} {{}} {{}} {{}} {{}} 6 19 {EPOCH} {EPOCH + 1}.5"),
    ),
    "azure-vnet": (
        "azure",
        azure(
            f"{EPOCH}000,{CLIENT},{SERVER},50000,80,6,O,B,NX,0,0,0,0",
            f"{EPOCH + 1}000,{CLIENT},{SERVER},50000,80,6,O,C,NX,4,800,4,4000",
            f"{EPOCH + 1}500,{CLIENT},{SERVER},50000,80,6,O,E,NX,2,100,1,200",
        ),
    ),
    "azure-nsg": (
        "azure",
        azure(
            f"{EPOCH},{CLIENT},{SERVER},50000,80,T,O,A,B,,,,",
            f"{EPOCH + 1}500,{CLIENT},{SERVER},50000,80,T,O,A,E,6,900,5,4200",
        ),
    ),
    "gcp": ("gcp-vpc", json_lines(*(gcp(*ends, reporter) for ends in _ENDS for reporter in ("SRC", "DEST")))),
    "eve-netflow": ("suricata", json_lines(*(eve_netflow(*ends) for ends in _ENDS))),
    "ecs": ("ecs", json_lines(ECS)),
    "security-onion": ("security-onion", json_lines(_SECURITY_ONION)),
    "splunk-cim": (
        "splunk-cim",
        "_time,src,src_port,dest,dest_port,transport,duration,packets_out,packets_in,bytes_out,bytes_in\n"
        f"{_START}.000+0000,{CLIENT},50000,{SERVER},80,tcp,1.5,6,5,900,4200\n",
    ),
    "fortigate": ("fortigate", FORTIGATE),
    "pan-os": (
        "pan-os",
        pan_os("THREAT", "url", ",x" * 70) + pan_os(subtype="start") + pan_os(more=",0" * 60),
    ),
    "goflow2-1": (
        "goflow2",
        each_way(
            f'{{{{"Type":"IPFIX","TimeFlowStart":{EPOCH},"TimeFlowEndMs":{EPOCH + 1}500,"Proto":6,'
            '"SrcAddr":"{}","DstAddr":"{}","SrcPort":{},"DstPort":{},"Packets":{},"Bytes":{}}}'
        ),
    ),
    "nprobe": (
        "nprobe",
        "IPV4_SRC_ADDR|IPV4_DST_ADDR|L4_SRC_PORT|L4_DST_PORT|IN_PKTS|IN_BYTES|PROTOCOL|"
        "FIRST_SWITCHED|LAST_SWITCHED\n" + each_way(f"{{}}|{{}}|{{}}|{{}}|{{}}|{{}}|6|{EPOCH}|{EPOCH + 1}.5"),
    ),
    "pmacct": (
        "pmacct",
        "SRC_IP   DST_IP   SRC_PORT  DST_PORT  PACKETS  BYTES  PROTOCOL  TIMESTAMP_START  TIMESTAMP_END\n"
        + each_way("{}  {}  {}  {}  {}  {}  tcp  2024-04-19 10:00:00.000000  2024-04-19 10:00:01.500000")
        + "For a total of: 2 entries\n",
    ),
    "silk": (
        "silk",
        "  sIP|  dIP|sPort|dPort|pro| packets| bytes| flags| sTime| duration|\n"
        + each_way("  {}|  {}|{}|{}|  6|  {}|  {}|FS PA  |2024/04/19T10:00:00.000|  1.500|"),
    ),
    "nfdump-text": (
        "nfdump",
        "Date first seen  Duration Proto Src IP Addr:Port Dst IP Addr:Port Flags Tos Packets Bytes Flows\n"
        + each_way("2024-04-19 10:00:00.000  00:00:01.500 TCP  {0}:{2} ->  {1}:{3}  ...AP.SF  0  {4}  {5}  1")
        + "Summary: total flows: 2\nTime window: 2024-04-19 10:00:00 - 2024-04-19 10:00:01\n",
    ),
    "cidds": (
        "cidds",
        "Date first seen,Duration,Proto,Src IP Addr,Dst IP Addr,Src Pt,Dst Pt,Packets,Bytes,"
        "class,attackType\n"
        + each_way("2024-04-19 10:00:00.000,  1.500,TCP  ,{},{},{},{}.0,  {},  {},normal,---"),
    ),
    "ton-iot": (
        "ton-iot",
        "ts,src_ip,src_port,dst_ip,dst_port,proto,duration,src_bytes,src_pkts,src_ip_bytes,"
        "dst_pkts,dst_ip_bytes\n"
        f"{EPOCH},{CLIENT},50000,{SERVER},80,tcp,1.5,660,6,900,5,4200\n",
    ),
}


def read(folder, content, options=None, name="input"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_flows(path, options)
