"""How long the console's pages take with many incidents, while a detector keeps writing more.

python -m benchmarks.console_load [--incidents 100000] [--repeats 10] [--keep FOLDER]

The detector and the console are the real commands, and the traffic is synthetic. The stored incidents are
copies of one beacon that the detector found, each with a host of its own, and one in a hundred is of high
severity. The site holds a full list of indicators.
`--keep` reuses the incidents between runs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import httpx

from fedids.deployment.response import open_responder
from fedids.detection.incidents import SEVERITIES
from fedids.detection.store import Filter, Store
from fedids.intelligence.indicators import INDICATORS_FILE, Held
from fedids.intelligence.listings import MOST_INDICATORS, Indicator, IndicatorFeed, Witness, hour_of
from fedids.models.file import save_model
from tests.detection.office import HOST, Conn, clock, found_in
from tests.detection.support import DAY, chat, detecting, ordinary, rule_model, until, write_log

GAP = 40  # seconds of log between two incidents


def host(number):
    return str(ip_address("10.16.0.0") + number)


def outside(number):
    return str(ip_address("198.18.0.0") + number)


def copy_of(beacon, number, at):
    peer, last = outside(number % 250), datetime.fromtimestamp(at, UTC)
    times = {"first": last - (beacon.last - beacon.first), "last": last}
    return replace(
        beacon,
        id=f"{number:032x}",
        host=host(number),
        severity="high" if number % 100 == 0 else SEVERITIES[number % 2],
        weight=number % 97 / 50,
        peers={peer: beacon.count},
        evidence=(replace(beacon.evidence[0], peer=peer, **times),),
        samples=tuple(replace(one, src_ip=host(number), dst_ip=peer) for one in beacon.samples),
        **times,
    )


def list_addresses(state):
    hour = hour_of(time.time())
    witnesses = [Witness(site=site, family="botnet", hour=hour, signature=bytes(64)) for site in "ab"]
    addresses = {f"{number:032x}": outside(1000 + number) for number in range(MOST_INDICATORS)}
    feed = IndicatorFeed(
        key="0" * 64, indicators=[Indicator(token=t, witnesses=witnesses) for t in addresses]
    )
    (state / INDICATORS_FILE).write_bytes(Held(own=(), feed=feed, addresses=addresses).to_bytes())
    with open_responder(state) as responder:  # as a following detector would have done all along
        responder.refresh()


def fill(folder, count):
    state, now = folder / "state", time.time()
    calls = [Conn(at, HOST, outside(0)) for at in clock(30, hours=2, jitter=0.1)]
    (beacon,) = found_in(folder / "logs", calls, hours=2, state=folder / "example")
    with Store(folder / "example") as example:
        (flows,) = example.flows(beacon.id)
    with Store(state, create=True) as store, store.transaction():
        for number in range(count):
            store.save(copy := copy_of(beacon, number, now - 3 * 86_400 - GAP * (count - number)))
            if number > count - 10_000 and number % 2:  # those that are opened below
                store.add_flows([copy.id] * flows.table.height, flows.table, flows.format)


def keep_writing(log, state, stop):
    """Goes on from the last incident, at up to 50 new ones and 2,000 ordinary flows a second."""
    with Store(state) as store:
        number, ((at,),) = store.count(), store.run("SELECT max(last) FROM incidents")
    with log.open("a") as sensor:
        while not stop.wait(0.02):
            number, at = number + 1, at + GAP
            flows = ordinary(GAP / 3600, at - DAY, seed=number, an_hour=3600)
            sensor.writelines([chat(at - DAY, host(number), outside(number % 250)), *flows])
            sensor.flush()


def count_in(state):
    with Store(state) as store:
        return store.count()


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(console, state, repeats):
    address = console.stdout.readline().strip()
    with Store(state) as store:
        ids = [one.id for one in store.incidents(Filter("medium", verdict="open"), repeats, 1000)]
    pages = {
        "hosts, first page": "hosts",
        "hosts, last page": "hosts?page=1000000",
        "a host's page": f"host?address={host(77_777)}",
        "a target of 400 incidents": f"host?address={outside(7)}",
        "incidents, first page": "incidents",
        "incidents, last page": "incidents?page=1000000",
        "one family, last week": "incidents?family=botnet&hours=168",
        "a network in every incident": "incidents?host=198.18.0.0/24",
        "a network in none": "incidents?host=172.16.0.0/12",
        "a filter that matches nothing": "incidents?verdict=true&family=scan",
        "one incident": "incidents/{id}",
        "the next open one": "incidents/{id}/next",
        "a false verdict, and the page after it": "incidents/{id}/verdict",
        "response": "response",
        "history": "history",
        "indicators": "indicators",
        "health": "health",
    }
    with httpx.Client(follow_redirects=True, timeout=120, trust_env=False) as client:
        began = time.perf_counter()
        first = client.get(address).raise_for_status()
        print(f"| the first page after starting | {1000 * (time.perf_counter() - began):.0f} | | |")
        origin = {"Origin": address.partition("/?")[0]}
        for name, path in pages.items():
            times, used = [], processor_seconds(console.pid)
            for id in ids:
                url, began = first.url.join(path.format(id=id)), time.perf_counter()
                judging = path.endswith("verdict")
                answer = (
                    client.post(url, data={"mark": "false", "seen": "open"}, headers=origin)
                    if judging
                    else client.get(url)
                )
                answer.raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            used = 1000 * (processor_seconds(console.pid) - used) / len(times)
            print(f"| {name} | {statistics.median(times):.0f} | {max(times):.0f} | {used:.0f} |")


def run(folder, repeats):
    state = folder / "state"
    list_addresses(state)
    save_model(rule_model(), folder / "model.safetensors")
    log, stop, before = write_log(folder / "conn.log"), threading.Event(), count_in(state)
    options = ("--state", state, "--to", folder / "alerts.jsonl")
    command = [sys.executable, "-m", "fedids", "console", state]
    with detecting(folder / "model.safetensors", log, *options) as detector, ExitStack() as stack:
        console = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(console.kill)
        threading.Thread(target=keep_writing, args=(log, state, stop), daemon=True).start()
        until(lambda: count_in(state) > before)
        print("| page | median, ms | slowest, ms | processor, ms |\n|---|---|---|---|")
        began, before = time.perf_counter(), count_in(state)
        measure(console, state, repeats)
        written, seconds = count_in(state) - before, time.perf_counter() - began
        stop.set()
        assert detector.poll() is None, "the detector stopped"
    print(f"\n{before:,} incidents at first. The detector wrote {written:,} more in those {seconds:.0f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if not (folder / "state").exists():
            fill(folder, arguments.incidents)
        run(folder, arguments.repeats)


if __name__ == "__main__":
    main()
