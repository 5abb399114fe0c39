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


def nxlog(at, id, computer="DC1.corp.example", **data):
    stamp = f"{moment(at):%Y-%m-%d %H:%M:%S}"
    return json.dumps({"EventTime": stamp, "Hostname": computer, "EventID": id, **data}) + "\n"
