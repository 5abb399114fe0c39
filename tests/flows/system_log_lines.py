"""Synthetic lines of system logs, each in its maker's form."""

import json
from datetime import UTC, datetime

DAY = 1_700_006_400  # a midnight, UTC
BROWSER = "Mozilla/5.0 (X11; Linux x86_64; rv:120.0) Gecko/20100101 Firefox/120.0"


def moment(at):
    return datetime.fromtimestamp(DAY + at, UTC)


def syslog(at, message, program="sshd", pid=700, host="gate"):
    return f"{moment(at).isoformat()} {host} {program}[{pid}]: {message}\n"


def login(at, src, user="root", result="Failed password", port=None, host="gate"):
    port = port or 30_000 + int(at * 7) % 30_000
    return syslog(at, f"{result} for {user} from {src} port {port} ssh2", pid=port, host=host)


def request(at, src, url="/", status=200, method="GET", agent=BROWSER, user="-", referrer="-"):
    stamp = f"{moment(at):%d/%b/%Y:%H:%M:%S %z}"
    return f'{src} - {user} [{stamp}] "{method} {url} HTTP/1.1" {status} 512 "{referrer}" "{agent}"\n'


def router_records(connections):
    """nfdump's CSV, with a record for each direction of each (time, client, its port, server, its port)."""
    lines = ["ts,te,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n"]
    for at, src, src_port, dst, dst_port in connections:
        times = f"{moment(at - 1):%Y-%m-%d %H:%M:%S},{moment(at + 1):%Y-%m-%d %H:%M:%S},2.000"
        for ends in (f"{src},{dst},{src_port},{dst_port}", f"{dst},{src},{dst_port},{src_port}"):
            lines.append(f"{times},{ends},TCP,...AP.SF,14,2000,0,0\n")
    return "".join(lines)


def nxlog(at, id, computer="DC1.corp.example", **data):
    stamp = f"{moment(at):%Y-%m-%d %H:%M:%S}"
    return json.dumps({"EventTime": stamp, "Hostname": computer, "EventID": id, **data}) + "\n"
