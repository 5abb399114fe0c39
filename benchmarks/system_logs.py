"""How fast fedids turns system logs into incidents.

python -m benchmarks.system_logs [LINES]

It writes a synthetic log of each form, with a million lines unless told otherwise, and runs `fedids detect`
on it with a state. Times include the start of Python. One line in ten is an attacker's.
"""

import json
import random
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from subprocess import DEVNULL, run

from benchmarks.common import table

BROWSER = (
    "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0.0.0 Safari/537.36"
)


def ssh_message(src, hostile, dice):
    user, port = f"user{dice.randrange(50)}", dice.randrange(32768, 61000)
    if hostile:
        return f"Failed password for invalid user {user} from {src} port {port} ssh2"
    return dice.choice(
        [
            f"Accepted publickey for {user} from {src} port {port} ssh2: ED25519 SHA256:{port:043}",
            f"pam_unix(sshd:session): session opened for user {user}(uid=1000) by (uid=0)",
            f"Received disconnect from {src} port {port}:11: disconnected by user",
        ]
    )


def syslog(at, src, hostile, dice):
    return f"{at:%b %e %H:%M:%S} gate sshd[{dice.randrange(4_000_000)}]: {ssh_message(src, hostile, dice)}"


def journald(at, src, hostile, dice):
    fields = {"__REALTIME_TIMESTAMP": f"{at.timestamp() * 1e6:.0f}", "_HOSTNAME": "gate", "_COMM": "sshd"}
    fields |= {"_PID": str(dice.randrange(4_000_000)), "_SYSTEMD_UNIT": "ssh.service", "PRIORITY": "6"}
    return json.dumps({**fields, "MESSAGE": ssh_message(src, hostile, dice)})


def page(hostile, dice):
    """Make up an ordinary page. Half of them have a query that no other request has."""
    if hostile:
        return dice.choice([f"/old{dice.randrange(300)}.bak", f"/?id={dice.randrange(15)}%27+or+1=1--+"]), 404
    query = dice.choice(["", f"?session={dice.getrandbits(64):x}"])
    return f"/shop/item-{dice.randrange(20_000)}{query}", 200


def combined(at, src, hostile, dice):
    (url, status), agent = page(hostile, dice), BROWSER.format(dice.randrange(100, 130))
    request = f'"GET {url} HTTP/1.1" {status} {dice.randrange(90_000)}'
    return f'{src} - - [{at:%d/%b/%Y:%H:%M:%S %z}] {request} "https://shop.example/" "{agent}"'


def caddy(at, src, hostile, dice):
    (url, status), headers = page(hostile, dice), {"User-Agent": [BROWSER.format(dice.randrange(100, 130))]}
    request = {
        "remote_ip": src,
        "remote_port": str(dice.randrange(32768, 61000)),
        "method": "GET",
        "uri": url,
    }
    return json.dumps({"ts": at.timestamp(), "request": {**request, "headers": headers}, "status": status})


def windows(at, src, hostile, dice):
    data = {"TargetUserName": f"user{dice.randrange(50)}", "TargetDomainName": "CORP", "LogonType": "3"}
    data |= {"IpAddress": src, "IpPort": str(dice.randrange(49152, 65535)), "WorkstationName": "-"}
    data |= {"Status": "0xc000006d"} if hostile else {"AuthenticationPackageName": "Kerberos"}
    winlog = {"event_id": 4625 if hostile else 4624, "computer_name": "dc1.corp.example", "event_data": data}
    return json.dumps({"@timestamp": at.isoformat(), "winlog": {"channel": "Security", **winlog}})


def write(path, form, lines):
    dice, start = random.Random(0), time.time() - 86_400
    with path.open("w") as file:
        for n in range(lines):
            hostile, host = dice.random() < 0.1, dice.randrange(5000)
            src = f"198.51.{host % 2}.{host % 251}" if hostile else f"10.1.{host // 250}.{host % 250}"
            print(
                form(datetime.fromtimestamp(start + n * 86_400 / lines, UTC), src, hostile, dice), file=file
            )


def timed(log):
    with tempfile.TemporaryDirectory() as state:
        began, before = time.monotonic(), sum(getrusage(RUSAGE_CHILDREN)[:2])
        run([sys.executable, "-m", "fedids", "detect", log, "--state", state], stdout=DEVNULL, check=True)
        return time.monotonic() - began, sum(getrusage(RUSAGE_CHILDREN)[:2]) - before


def main(lines=1_000_000):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "host.log")
        write(log, syslog, 100)
        timed(log)  # the first run compiles
        for form in (syslog, journald, combined, caddy, windows):
            write(log, form, lines)
            seconds, cpu = timed(log)
            size = log.stat().st_size // lines
            rows.append([form.__name__, size, f"{seconds:.1f}", f"{cpu:.1f}", f"{lines / seconds:,.0f}"])
    table(["form", "bytes a line", "seconds", "CPU seconds", "lines a second"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
