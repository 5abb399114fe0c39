"""Listening to routers: a race with FastNetMon, throughput, and a flood from ten million sources.

    python -m benchmarks.listening [race] [throughput] [forged] [--quick]

All traffic is synthetic, and goes over loopback. It needs Debian's pmacct and fastnetmon.
"""

import argparse
import json
import random
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import FEDIDS, table
from benchmarks.datagrams import ACK, EXPORTERS, FIN, SYN, Flow, Ipfix, NetFlow5, SFlow, beacon, free_udp_port
from fedids.detection.store.database import Store
from harness.processes import Processes

RATE, TICK, PATIENCE = 1000, 0.02, 4.0
PREFIXES = [f"10.{n}.0" for n in range(250)]  # one for each trial
# FastNetMon has the floors of fedids, and its quickest settings: it takes rates each second,
# which is the least that it allows, and averages them over no more.
FASTNETMON = """\
disable_usage_report = on
enable_api = off
prometheus = off
gobgp = off
exabgp = off
monitor_local_ip_addresses = off
enable_connection_tracking = off
networks_list_path = {folder}/networks
white_list_path = {folder}/none
cli_stats_file_path = {folder}/stats
cli_stats_ipv6_file_path = {folder}/stats6
notify_script_path = {folder}/none
netflow = on
netflow_host = 127.0.0.1
netflow_port = {netflow}
netflow_sampling_ratio = {rate}
sflow = on
sflow_host = 127.0.0.1
sflow_port = {sflow}
process_incoming_traffic = on
process_outgoing_traffic = on
speed_calculation_delay = 1
average_calculation_time = 1
check_period = 1
enable_ban = on
ban_time = 1900
ban_details_records_count = 0
ban_for_pps = on
threshold_pps = 20000
ban_for_bandwidth = on
threshold_mbps = 100
"""


class Program:
    """A detector that listens on two ports, and writes a line for each alert."""

    def __init__(self, name, processes, alerts):
        self.name, self.processes, self.alerts = name, processes, alerts
        self.ports = {"netflow": free_udp_port(), "sflow": free_udp_port()}
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._read = 0

    def close(self):
        self._socket.close()

    def send(self, exporter, datagrams):
        port = self.ports["sflow" if isinstance(exporter, SFlow) else "netflow"]
        for datagram in datagrams:
            self._socket.sendto(datagram, ("127.0.0.1", port))

    def new_lines(self):
        with suppress(FileNotFoundError), self.alerts.open("rb") as file:
            file.seek(self._read)
            text = file.read().rpartition(b"\n")[0]
            self._read += len(text) + bool(text)
            return text.decode().splitlines()
        return []

    def family(self):
        process = psutil.Process(self.processes.running[self.name].pid)
        return [process, *process.children(recursive=True)]

    def cpu_seconds(self):
        """With those of the children that have ended."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def megabytes(self):
        return self._total(lambda process: process.memory_full_info().pss) / 1e6

    def _total(self, figure):
        total = 0
        for process in self.family():
            with suppress(psutil.Error):
                total += figure(process)
        return total


class Fedids(Program):
    def __init__(self, processes, folder, *options, schemes=("netflow", "sflow")):
        super().__init__("fedids", processes, folder / "alerts")
        self.state = folder / "state"
        ports = [f"{scheme}://:{self.ports[scheme]}" for scheme in schemes]
        words = ["detect", *ports, "--home", "10.0.0.0/8", "--state", self.state, "--to", self.alerts]
        processes.start(self.name, [*FEDIDS, *words, *options])
        processes.wait_for("fedids listens", lambda: "listening on" in processes.log(self.name))
        for scheme in schemes:  # a first flood, so that all is compiled and loaded
            exporter = (SFlow if scheme == "sflow" else NetFlow5)(RATE, domain=99)
            self.send(exporter, exporter.datagrams(syn_flood(f"10.255.{len(scheme)}", 600_000, 1)))
            processes.wait_for("its first alert", self.new_lines)

    def status(self):
        with Store(self.state) as store:
            return store.status()

    def has_reported(self, prefix):
        alerts = (json.loads(line)["fedids"] for line in self.new_lines())
        return any(alert["family"] == "dos" and alert["host"].startswith(f"{prefix}.") for alert in alerts)


class FastNetMon(Program):
    def __init__(self, processes, folder):
        super().__init__("fastnetmon", processes, folder / "fastnetmon.alerts")
        (folder / "networks").write_text("".join(f"{prefix}.0/24\n" for prefix in PREFIXES))
        (folder / "settings").write_text(FASTNETMON.format(folder=folder, rate=RATE, **self.ports))
        options = [
            "--configuration_file",
            folder / "settings",
            "--log_file",
            self.alerts,
            "--disable_pid_logic",
        ]
        processes.start(self.name, ["/usr/sbin/fastnetmon", *options])
        time.sleep(3)

    def has_reported(self, prefix):
        """By the first line that it logs of a flood, which does not name the victim."""
        return any("We run execute_ip_ban" in line for line in self.new_lines())


def outside():
    return str(IPv4Address(random.randrange(0xAC100000, 0xAC200000)))


def syn_flood(prefix, rate, seconds, hosts=1):
    """The samples of so many seconds."""
    return [
        Flow(outside(), f"{prefix}.{random.randint(1, hosts)}", random.randrange(1024, 65536), 80)
        for _ in range(np.random.poisson(rate * seconds / RATE))
    ]


def reflection(prefix, seconds):
    count = np.random.poisson(1e9 / 8 / 468 * seconds / RATE)
    return [Flow(outside(), f"{prefix}.1", 123, 40_000, 17, 0, size=468) for _ in range(count)]


def download(prefix, seconds):
    """1 Gbit/s of full segments, and an acknowledgement for every second one."""
    segments = 1e9 / 8 / 1500 * seconds / RATE
    data = Flow("172.16.0.9", f"{prefix}.1", 443, 50_000, flags=ACK, size=1500)
    acknowledgement = Flow(f"{prefix}.1", "172.16.0.9", 50_000, 443, flags=ACK, size=52)
    return [data] * np.random.poisson(segments) + [acknowledgement] * np.random.poisson(segments / 2)


ATTACKS = {
    "600,000 SYNs a second": lambda prefix, seconds: syn_flood(prefix, 600_000, seconds),
    "60,000 SYNs a second": lambda prefix, seconds: syn_flood(prefix, 60_000, seconds),
    "1 Gbit/s of reflected NTP": reflection,
    "600,000 SYNs a second over 200 hosts": lambda prefix, seconds: syn_flood(prefix, 600_000, seconds, 200),
    "a download of 1 Gbit/s": download,
}


def trial(programs, exporter, traffic, prefix):
    """The seconds from the traffic's start to each program's alert. Both get each datagram at once."""
    time.sleep(random.random())  # so that neither's timer is favoured
    for program in programs:
        program.new_lines()
    began = sent = time.monotonic()
    delays = {}
    while len(delays) < len(programs) and (now := time.monotonic()) < began + PATIENCE:
        if now - sent >= TICK:
            datagrams, sent = exporter.datagrams(traffic(prefix, now - sent)), now
            for program in programs:
                program.send(exporter, datagrams)
        for program in programs:
            if program.has_reported(prefix):
                delays.setdefault(program, time.monotonic() - began)
        time.sleep(0.005)
    return [delays.get(program) for program in programs]


def race(folder, quick):
    rows, prefixes = [], iter(PREFIXES)
    with Processes(folder) as processes, ExitStack() as stack:
        programs = [stack.enter_context(closing(kind(processes, folder))) for kind in (Fedids, FastNetMon)]
        for kind in ("sFlow", "NetFlow 5") if quick else EXPORTERS:
            exporter = EXPORTERS[kind](RATE)
            for program in programs:
                program.send(exporter, exporter.announcement())
            for number, (name, traffic) in enumerate(ATTACKS.items()):
                trials = 1 if number > 2 else 4 if quick else 15
                delays = [trial(programs, exporter, traffic, next(prefixes)) for _ in range(trials)]
                first = sum(
                    ours is not None and (theirs is None or ours <= theirs) for ours, theirs in delays
                )
                rows.append([kind, name, *map(described, zip(*delays, strict=True)), f"{first} of {trials}"])
    print(f"Seconds to the alert, median (longest), at 1 in {RATE:,} and with records exported at once:\n")
    table(["datagrams", "traffic", "fedids", "FastNetMon", "fedids first"], rows)


def described(delays):
    found = [delay for delay in delays if delay is not None]
    if not found:
        return "no alert"
    missed = f", {len(delays) - len(found)} missed" if len(found) < len(delays) else ""
    return f"{statistics.median(found):.2f} ({max(found):.2f}){missed}"


def numbers(values, dtype):
    return np.ascontiguousarray(values, dtype).view(np.uint8).reshape(-1, np.dtype(dtype).itemsize)


class Bulk:
    """Makes IPFIX with NumPy, so that sending takes little of the cores that are measured."""

    def __init__(self):
        self.exporter, self.random = Ipfix(), np.random.default_rng(0)
        self.made = 0

    def datagrams(self, count, fill):
        """`fill` gives each record's addresses, ports, flags, packets and bytes."""
        count -= count % self.exporter.most
        rows = np.tile(np.frombuffer(self.exporter.record(Flow("0.0.0.0", "0.0.0.0")), np.uint8), (count, 1))
        places = ((0, ">u4"), (4, ">u4"), (8, ">u2"), (10, ">u2"), (13, "u1"), (14, ">u4"), (18, ">u8"))
        for (at, dtype), values in zip(places, fill(count), strict=True):
            rows[:, at : at + np.dtype(dtype).itemsize] = numbers(np.broadcast_to(values, count), dtype)
        self.made += count
        sets = rows.reshape(count // self.exporter.most, self.exporter.most * rows.shape[1])
        return [self.exporter.datagram_of(one.tobytes(), self.exporter.most) for one in sets]

    def browsing(self, count):
        """Both directions of finished connections, from 20,000 hosts to 200,000 servers."""
        half, draw = count // 2, self.random.integers
        clients = 0x0A000000 + draw(1, 20_000, half)
        servers = 0xAC100000 + self.random.zipf(1.3, half) % 200_000
        ports, packets = draw(32_768, 61_000, half), draw(5, 40, half)

        def both(ours, theirs):
            return np.column_stack(np.broadcast_arrays(ours, theirs)).ravel()

        sizes = both(packets * draw(60, 200, half), packets * draw(200, 1400, half))
        ends = both(clients, servers), both(servers, clients), both(ports, 443), both(443, ports)
        return *ends, SYN | ACK | FIN, both(packets, packets), sizes

    def forged(self, count):
        """One SYN from each of ever new sources."""
        sources = 0x64400000 + (self.made + np.arange(count)) * 7 % (1 << 27)
        return sources, 0x0A640001, self.random.integers(1024, 65_536, count), 80, SYN, 1, 40


def offer(program, bulk, fill, rate, seconds, each_second=lambda: None):
    began, first, ticks = time.monotonic(), bulk.made, 0
    while bulk.made - first < rate * seconds - bulk.exporter.most:
        due = int(rate * min(time.monotonic() - began, seconds)) - (bulk.made - first)
        program.send(bulk.exporter, bulk.datagrams(min(due, rate // 50), fill))
        time.sleep(0.002 if due > rate // 50 else 0.01)
        if time.monotonic() - began > ticks:
            ticks += 1
            each_second()
    return bulk.made - first


def settled(fedids, bulk):
    """The exporter's counts, once all that was sent is examined or counted as lost."""

    def counts():
        fedids.send(bulk.exporter, bulk.datagrams(bulk.exporter.most, bulk.browsing))  # it shows the last gap
        status = fedids.status()
        own = status.exporters["127.0.0.1"]
        return own if own["records"] + own["lost"] >= sent and status.lag < 1 else None

    sent = bulk.made
    return fedids.processes.wait_for("all is examined", counts)


def through_fedids(folder, rate, seconds):
    with Processes(folder) as processes, closing(Fedids(processes, folder, schemes=["netflow"])) as fedids:
        bulk, lags = Bulk(), []
        fedids.send(bulk.exporter, bulk.exporter.announcement())
        cpu = fedids.cpu_seconds()
        sent = offer(fedids, bulk, bulk.browsing, rate, seconds, lambda: lags.append(fedids.status().lag))
        counts, cpu = settled(fedids, bulk), fedids.cpu_seconds() - cpu
        taken = sent - counts["lost"] - counts["dropped"]
        figures = (
            f"{counts['lost']:,}",
            f"{counts['dropped']:,}",
            f"{max(lags):.1f}",
            f"{1e6 * cpu / taken:.1f}",
        )
        return ["fedids", f"{rate:,}", *figures]


def through_pmacct(folder, rate, seconds):
    """nfacctd by itself, which writes the plainest fields of each record as CSV every second."""
    with Processes(folder) as processes, closing(Program("nfacctd", processes, folder / "csv")) as pmacct:
        (folder / "settings").write_text(
            f"nfacctd_ip: 127.0.0.1\nnfacctd_port: {pmacct.ports['netflow']}\nnfacctd_pipe_size: 4194304\n"
            "plugins: print\nprint_output: csv\nprint_refresh_time: 1\nprint_cache_entries: 65537\n"
            f"print_output_file: {folder}/%s.csv\nprint_output_file_append: true\n"
            "timestamps_since_epoch: true\nplugin_buffer_size: 102400\nplugin_pipe_size: 102400000\n"
            "aggregate: src_host,dst_host,src_port,dst_port,proto,tcpflags,timestamp_start,timestamp_end\n"
        )
        processes.start(pmacct.name, ["/usr/sbin/nfacctd", "-f", folder / "settings"])
        processes.wait_for("pmacct listens", lambda: "waiting for" in processes.log(pmacct.name))
        bulk = Bulk()
        pmacct.send(bulk.exporter, bulk.exporter.announcement())
        sent = offer(pmacct, bulk, bulk.browsing, rate, seconds)
        offer(pmacct, bulk, bulk.forged, 2000, 5)  # these push the last records out of its buffer
        processes.wait_for("its writers have ended", lambda: len(pmacct.family()) == 2)
        taken = sum(path.read_bytes().count(b",443,") for path in folder.glob("*.csv"))
        return ["pmacct alone", f"{rate:,}", f"{max(0, sent - taken):,}", "0", "", ""]


def throughput(folder, quick):
    """Each program gets ever higher rates, until it loses records."""
    seconds, rows = 20 if quick else 60, []
    through_fedids(folder, 100_000, 12)  # so that all is compiled
    for measure in (through_fedids, through_pmacct):
        for rate in (100, 125, 150, 175, 200, 250, 300, 400, 600)[:: 2 if quick else 1]:
            with tempfile.TemporaryDirectory(dir=folder) as own:
                rows.append(measure(Path(own), 1000 * rate, seconds))
            if rows[-1][2:4] != ["0", "0"]:
                break
    print(f"{seconds} seconds of IPFIX records, whose sender shares the cores:\n")
    table(["program", "records a second", "lost", "dropped", "longest lag, s", "CPU a record, µs"], rows)


def forged(folder, quick):
    sources, rate, limit = 1_000_000 if quick else 10_000_000, 100_000, "300MB"
    with (
        Processes(folder) as processes,
        closing(Fedids(processes, folder, "--memory", limit, schemes=["netflow"])) as fedids,
    ):
        bulk, calls, sizes = Bulk(), list(beacon("10.0.0.7")), [fedids.megabytes()]
        fedids.send(bulk.exporter, bulk.exporter.announcement())

        def each_second():
            sizes.append(fedids.megabytes())
            due, calls[:] = calls[:step], calls[step:]
            fedids.send(bulk.exporter, bulk.exporter.datagrams(due))

        step = 2 * -(-len(calls) * rate // sources // 2) + 2
        offer(fedids, bulk, bulk.forged, rate, sources / rate, each_second)
        counts = settled(fedids, bulk)
        processes.stop([fedids.name])
        found = {
            (one["family"], one.get("host"))
            for one in (json.loads(line)["fedids"] for line in fedids.new_lines())
        }
        disk = sum(path.stat().st_size for path in fedids.state.iterdir()) / 1e6
    print(
        f"SYNs from {sources:,} sources, {rate:,} a second, and a beacon among them, with --memory {limit}:\n"
    )
    hosts = ", ".join(f"{family} {host}" for family, host in sorted(found, key=str) if host)
    row = f"{sizes[0]:.0f}", f"{max(sizes):.0f}", f"{disk:.0f}", counts["lost"] + counts["dropped"], hosts
    table(["all processes before, MB", "at most, MB", "state, MB", "records lost", "incidents"], [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, throughput, forged)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](Path(work), arguments.quick)
