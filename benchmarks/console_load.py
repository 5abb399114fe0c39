"""How long the console's pages and `fedids traffic` take, while a detector keeps writing.

python -m benchmarks.console_load [PART...] [--hosts 5000] [--incidents 100000] [--repeats 10] [--keep FOLDER]

day        a day of a large site, made from real captures. The web flows of its last two hours get synthetic
           names, and the detector follows its first hour again, as the next day's, at 2,000 flows a second.
incidents  many stored copies of one synthetic beacon, each with a host of its own. One in a hundred is of
           high severity, and the detector finds up to 50 more a second.

Both run by default, and in both the site holds a full list of indicators. The detector, the console and the
command are the real ones. Every kind of page that links lead to is timed, and so are some chosen ones.
`--keep` reuses the logs and the states between runs.
"""

import argparse
import os
import re
import resource
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import polars as pl

from benchmarks.common import FEDIDS, table
from benchmarks.detect_formats import write_names
from benchmarks.detect_site import HOME, Inputs
from fedids.deployment.response import open_responder
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.search import Filter
from fedids.detection.store.database import Store
from fedids.detection.traffic import Traffic
from fedids.intelligence.exchange.listings import MOST_INDICATORS, Indicator, IndicatorFeed, Witness, hour_of
from fedids.intelligence.indicators import INDICATORS_FILE, StoredIndicators
from fedids.models.file import save_model
from tests.console.support import Page
from tests.detection.office import HOST, Conn, clock, found_in
from tests.detection.support import DAY, detecting, ordinary, rule_model, scan, until, write_log

GAP = 40  # seconds of log between two incidents
NAMED_HOURS, FLOWS_A_SECOND = 2, 2000
HEADINGS = ("median, ms", "slowest, ms", "processor, ms")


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
    (state / INDICATORS_FILE).write_bytes(StoredIndicators(own=(), feed=feed, addresses=addresses).to_bytes())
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
    """Go on from the last incident, with up to 50 new hosts' sweeps and 2,000 ordinary flows a second."""
    with Store(state) as store:
        number, ((at,),) = store.count(), store.run("SELECT max(last) FROM incidents")
    with write_log(log).open("a") as sensor:
        while not stop.wait(0.02):
            number, at = number + 1, at + GAP
            flows = ordinary(GAP / 3600, at - DAY, seed=number, an_hour=3600)
            sensor.writelines([*scan(at - DAY, host(number), 60), *flows])
            sensor.flush()


def keep_replaying(hour, log, stop):
    """Append an hour's log as the next day's."""
    with hour.open() as lines, log.open("a") as sensor:
        for number, line in enumerate(lines):
            start, _, rest = line.partition("\t")
            sensor.write(line if line.startswith("#") else f"{float(start) + 86_400:.6f}\t{rest}")
            if number % (FLOWS_A_SECOND // 50) == 0:
                sensor.flush()
                if stop.wait(0.02):
                    return


def status_of(state):
    with Store(state) as store:
        return store.status()


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(name, steps, processor):
    """Time steps that are alike, and return a table's row for them."""
    times, used = [], processor()
    for step in steps:
        began = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - began))
    figures = statistics.median(times), max(times), 1000 * (processor() - used) / len(times)
    return name, *(f"{figure:.0f}" for figure in figures)


class Console:
    def __init__(self, process, client, repeats):
        self.client, self.repeats, self.processor = client, repeats, partial(processor_seconds, process.pid)
        address = process.stdout.readline().strip()
        self.opening = timed("the first page after starting", [partial(self.get, address)], self.processor)
        self.first, self.origin = self.get(address).url, {"Origin": address.partition("/?")[0]}

    def get(self, url):
        return self.client.get(url).raise_for_status()

    def row(self, name, path):
        return timed(name, [partial(self.get, self.first.join(path))] * self.repeats, self.processor)

    def kinds_of_page(self):
        """Follow links, and give the first page of each kind. A kind is a path and its parameters' names."""
        found, waiting = {}, deque([str(self.first)])
        while waiting:
            parts = urlsplit(url := waiting.popleft())
            path = re.sub(r"^/\w+/(sites/[^/]+/)?", "", re.sub(r"[0-9a-f]{16,}", "ID", parts.path))
            # The filters of a list go along to its incidents, and change nothing there.
            names = [] if "ID" in path else sorted({*dict(parse_qsl(parts.query))} - {"tenant", "token"})
            kind = "?".join(filter(None, [path, "&".join(names)]))
            if kind not in found and parts.scheme == "http" and not path.endswith((".css", ".js")):
                found[kind] = url
                waiting += Page(self.get(url)).links
        return found

    def judge(self, state, id):
        """Mark an incident false, get the page after that, and see that the store has it."""
        url, form = self.first.join(f"incidents/{id}/verdict"), {"mark": "false", "seen": "open"}
        self.client.post(url, data=form, headers=self.origin).raise_for_status()
        with Store(state) as store:
            assert store.incident(id).verdict == "false"

    def print_pages(self, state, chosen, judged):
        linked = (self.row(f"`{kind}`", url) for kind, url in sorted(self.kinds_of_page().items()))
        rows = [self.opening, *linked, *(self.row(name, path) for name, path in chosen.items())]
        verdicts = [partial(self.judge, state, id) for id in judged]
        table(
            ("page", *HEADINGS),
            [*rows, timed("a false verdict, and the page after it", verdicts, self.processor)],
        )


@contextmanager
def running(prepared, arguments, keep_going, repeats):
    """Run a detector and a console on a copy of a state, while `keep_going` writes the detector's log."""
    with tempfile.TemporaryDirectory(dir=prepared.parent) as scratch, ExitStack() as stack:
        state, log, stop = (
            shutil.copytree(prepared, Path(scratch, "state")),
            Path(scratch, "conn.log"),
            threading.Event(),
        )
        list_addresses(state)
        before, options = status_of(state), ("--state", state, "--to", Path(scratch, "alerts.jsonl"))
        writer = threading.Thread(target=keep_going, args=(log, state, stop))
        writer.start()
        stack.callback(writer.join)
        stack.callback(stop.set)
        detector = stack.enter_context(detecting(*arguments, log, *options))
        console = stack.enter_context(
            subprocess.Popen([*FEDIDS, "console", state], stdout=subprocess.PIPE, text=True)
        )
        stack.callback(console.kill)
        until(lambda: status_of(state).rows_read > before.rows_read, 600)
        client = stack.enter_context(httpx.Client(follow_redirects=True, timeout=120, trust_env=False))
        began, before = time.perf_counter(), status_of(state)
        yield state, Console(console, client, repeats)
        after, seconds = status_of(state), time.perf_counter() - began
        assert detector.poll() is None, "the detector stopped"
    flows, incidents = after.rows_read - before.rows_read, after.incidents - before.incidents
    print(
        f"In those {seconds:.0f} s the detector read {flows:,} flows and wrote {incidents:,} new incidents.\n"
    )


def detect_day(site, state):
    with tempfile.TemporaryDirectory(dir=state.parent) as named:
        write_names(site.logs[-NAMED_HOURS:], Path(named))
        logs = [*site.logs[:-NAMED_HOURS], *sorted(Path(named).iterdir())]
        options = ("--home", HOME, "--state", draft := Path(named, "state"), "--to", os.devnull)
        subprocess.run([*FEDIDS, "detect", *logs, *options], check=True)
        draft.rename(state)


def hardest_ends(state):
    """Choose the ends with the most conversations, each as an option of `fedids traffic` and its value."""
    every = Traffic(state).conversations()
    outbound = every.filter(pl.col("direction") == "outbound")

    def most(column):
        return column.drop_nulls().value_counts(name="rows").sort("rows", column.name).item(-1, 0)

    print(f"{every.height:,} conversations of {every['host'].n_unique():,} hosts are remembered.\n")
    return {
        "the busiest host": ("host", busiest := most(every["host"])),
        "the most popular peer": ("peer", most(every["peer"])),
        "the most popular name": ("peer", most(every["name"])),
        "a domain with most of the names": ("peer", "*.example.org"),
        "the busiest /16 of peers": ("peer", most(outbound["peer"].str.replace(r"\d+\.\d+$", "0.0/16"))),
        "the /16 with every host": ("host", str(ip_network(f"{busiest}/16", strict=False))),
    }


def largest_in(state):
    """Return the pages of the case with the most incidents, and of each role's incident with the
    most flows.
    """
    with Store(state) as store:
        ((case,),) = store.run("SELECT case_id FROM incidents GROUP BY 1 ORDER BY count(*) DESC LIMIT 1")
        largest = store.run("SELECT role, id, max(json_extract(body, '$.count')) FROM incidents GROUP BY 1")
    return {
        "the largest case": f"cases/{case}",
        "that case, exported": f"export/{case}.html",
        **{f"the largest incident whose role is `{role}`": f"incidents/{id}" for role, id, _ in largest},
    }


def print_commands(state, ends, repeats):
    # An installed package has its byte code, whatever this environment says about writing any.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables["PYTHONPYCACHEPREFIX"] = str(state.parent / "byte-code")

    def row(name, *arguments):
        step = partial(subprocess.run, [*FEDIDS, *arguments], env=variables, check=True, capture_output=True)
        step()
        return timed(name, [step] * repeats, children_seconds)

    rows = [row("`fedids --version`, for comparison", "--version"), row("everything", "traffic", state)]
    for name, (option, value) in ends.items():
        rows.append(row(name, "traffic", state, f"--{option}", value))
        rows.append(row(f"{name}, as JSON", "traffic", state, f"--{option}", value, "--json"))
    table(("`fedids traffic`", *HEADINGS), rows)


def day(folder, options):
    site, prepared = Inputs(folder).large_site(options.hosts), folder / f"day-of-{options.hosts}"
    if not prepared.exists():
        detect_day(site, prepared)
    ends = hardest_ends(prepared)
    chosen = {name: f"host?{urlencode({'address': value})}" for name, (_, value) in ends.items()}
    chosen["that /16 by bytes sent, last page"] = (
        f"{chosen['the /16 with every host']}&show=from&sort=sent&page=1000000"
    )
    for name in ("the most popular peer", "a domain with most of the names", "the /16 with every host"):
        chosen[f"what a suppression of {name} covers"] = f"suppressions?{urlencode([ends[name]])}"
    chosen["what a suppression of port 443 covers"] = "suppressions?port=443"
    chosen |= largest_in(prepared)
    with running(
        prepared, (), lambda log, _, stop: keep_replaying(site.logs[0], log, stop), options.repeats
    ) as (state, console):
        with Store(state) as store:
            judged = [one.id for one in store.incidents(Filter(verdict="open"), options.repeats)]
        print_commands(state, ends, options.repeats)
        console.print_pages(state, chosen, judged)


def incidents(folder, options):
    if not (prepared := folder / "state").exists():
        fill(folder, options.incidents)
    save_model(rule_model(), model := folder / "model.safetensors")
    chosen = {
        "hosts, last page": "hosts?page=1000000",
        "a target of 400 incidents": f"host?address={outside(7)}",
        "incidents, last page": "incidents?page=1000000",
        "one family, last week": "incidents?family=botnet&hours=168",
        "a network in every incident": "incidents?host=198.18.0.0/24",
        "a network in none": "incidents?host=172.16.0.0/12",
        "a filter that matches nothing": "incidents?verdict=true&family=scan",
    }
    with running(prepared, (model,), keep_writing, options.repeats) as (state, console):
        with Store(state) as store:
            judged = [
                one.id for one in store.incidents(Filter("medium", verdict="open"), options.repeats, 1000)
            ]
        console.print_pages(state, chosen, judged)


def main():
    parts, parser = {"day": day, "incidents": incidents}, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(parts))
    parser.add_argument("--hosts", type=int, default=5000)
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        for name in options.parts or parts:
            parts[name](folder, options)


if __name__ == "__main__":
    main()
