"""Runs pmacct as a child process, which is given datagrams and returns their records as CSV.

It opens no port. It reads the datagrams from a pipe as a packet capture, so it loses none, and it ends when
the pipe does. Its memory plugin is emptied after each batch, because its other plugins write once a second at
most, which is too seldom for a flood.
"""

import os
import shutil
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, starmap
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.text import how_it_ended
from fedids.listening.datagrams import MOST_RECORDS, flow_sample, sflow_datagram
from fedids.listening.templates import REVERSE_BYTES, REVERSE_FLAGS, REVERSE_PACKETS

_FIELDS = "src_host,dst_host,src_port,dst_port,proto,tcpflags,sampling_rate,export_proto_seqno,flows"
_NETFLOW_FIELDS = "timestamp_start,timestamp_end,post_nat_dst_host,post_nat_dst_port,in_iface"
# pmacct has no names for these fields, so they are defined by information element or by their offset in the
# packet. `raw` accepts any length.
_MORE_OF_NETFLOW = {
    "first_uptime": "field_type=22 len=4 semantics=u_int",
    "last_uptime": "field_type=21 len=4 semantics=u_int",
    "icmp": "field_type=32 len=2 semantics=u_int",
    "direction": "field_type=61 len=1 semantics=u_int",
    "icmp_type": "field_type=176 len=1 semantics=u_int",
    "reverse_bytes": f"field_type={REVERSE_BYTES} len=8 semantics=raw",
    "reverse_packets": f"field_type={REVERSE_PACKETS} len=8 semantics=raw",
    "reverse_flags": f"field_type={REVERSE_FLAGS} len=2 semantics=raw",
}
_MORE_OF_SFLOW = {"icmp": "packet_ptr=l4:1+0 packet_ptr=l4:58+0 len=2 semantics=u_int"}
_SETTINGS = """\
pcap_savefile: -
plugins: memory
aggregate: {fields}
aggregate_primitives: fields
imt_path: socket
imt_buckets: 8191
imt_mem_pools_number: 0
imt_mem_pools_size: 1048576
plugin_buffer_size: {buffer_bytes}
plugin_pipe_size: {queue_bytes}
nfacctd_disable_opt_scope_check: true
"""
# pmacct hands records to its plugin only in full buffers, so each batch ends with a buffer of filler.
_BUFFER_BYTES = 1 << 18
# A record takes 340 to 540 bytes of a buffer in pmacct 1.7.7.
_LEAST_RECORD_BYTES, _MOST_RECORD_BYTES = 300, 600
_FILLER_RECORDS = _BUFFER_BYTES // _LEAST_RECORD_BYTES
_TIMEOUT, _LONGEST_LOG = 20.0, 1 << 16
_CAPTURE_HEADER = struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 17, 101)  # of raw IP packets
_PACKET_HEADER, _IP_AND_UDP = struct.Struct("=8xII"), struct.Struct("!BxH4xBB2xIIHHH2x")
_LOOPBACK = 0x7F000001


class CollectorFailed(Exception):
    pass


def find_programs(is_sflow: bool) -> tuple[str, str]:
    """Return the paths of pmacct's daemon and client. A user's PATH often lacks the daemon's folder."""
    name, client = "sfacctd" if is_sflow else "nfacctd", shutil.which("pmacct")
    daemon = client and (shutil.which(name) or shutil.which(name, path=Path(client).parents[1] / "sbin"))
    if not (client and daemon):
        raise FedidsError(
            f"listening to routers needs pmacct, whose {name} decodes their datagrams. Install it: "
            "apt install pmacct"
        )
    return str(Path(daemon).absolute()), str(Path(client).absolute())


class Collector:
    """One run of pmacct's daemon, in a private `folder`. It can hold two batches of `most_records` each."""

    def __init__(self, is_sflow: bool, folder: Path, most_records: int) -> None:
        daemon, self._client = find_programs(is_sflow)
        self._is_sflow, self._folder = is_sflow, folder
        more = _MORE_OF_SFLOW if is_sflow else _MORE_OF_NETFLOW
        (folder / "fields").write_text("".join(f"name={name} {how}\n" for name, how in more.items()))
        settings = _SETTINGS.format(
            fields=",".join([_FIELDS, *([] if is_sflow else [_NETFLOW_FIELDS]), *more]),
            buffer_bytes=_BUFFER_BYTES,
            queue_bytes=2 * (most_records + MOST_RECORDS + _FILLER_RECORDS) * _MOST_RECORD_BYTES,
        )
        (folder / "settings").write_text(settings)
        (folder / "log").write_bytes(b"")
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [daemon, "-f", "settings"],
                cwd=folder,
                # It allocates twice for each record, and this spares it a sixth of its time.
                env={"GLIBC_TUNABLES": "glibc.malloc.tcache_count=65535", **os.environ},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._marker = self._fill = b""
        self._write(_CAPTURE_HEADER)

    def close(self) -> None:
        self._kill()
        self._process.communicate()

    def check(self) -> None:
        """Raise `CollectorFailed` if the daemon has ended."""
        log = self._folder / "log"
        if (status := self._process.poll()) is not None:
            errors = [line for line in log.read_text(errors="replace").splitlines() if "ERROR" in line]
            raise CollectorFailed(how_it_ended(status) + (f" ({errors[-1][:200]})" if errors else ""))
        if log.stat().st_size > _LONGEST_LOG:
            os.truncate(log, 0)

    def submit(self, datagrams: Iterable[tuple[int, bytes]]) -> None:
        """Give the daemon a batch of (stream number, datagram) pairs. Each stream has its own templates."""
        ends = os.urandom(8)
        self._marker = f"{socket.inet_ntoa(ends[:4])},{socket.inet_ntoa(ends[4:])},".encode()
        filler = _sflow_filler(ends) if self._is_sflow else _netflow_filler(ends)
        self._fill = _packet(0, filler) * (1 + _FILLER_RECORDS // 30)
        self._write(b"".join([*starmap(_packet, datagrams), self._fill]))

    def collect(self, meanwhile: Callable[[], object]) -> tuple[bytes, bool]:
        """Return the submitted records as CSV, and whether a further batch is still to be collected.

        The records are in no order, and include filler whose sequence number is 0. Printing them takes as
        long as decoding them did, so `meanwhile` is called during that time and may submit the next batch. If
        that batch is not still to be collected, its records are among these.
        """
        parts: list[bytes] = []
        with self._watchdog():
            for attempt in count():
                marker, text = self._marker, self._take(None if attempt else meanwhile)
                self.check()
                if b"SRC_IP," in text:
                    parts.append(text.partition(b"\n")[2] if parts else text)
                    if marker in text:
                        break
                    if len(parts) % 10 == 0:  # another release of pmacct may fit more records in a buffer
                        self._write(self._fill)
                time.sleep(0.01)
        return b"".join(parts), marker != self._marker

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        timer = threading.Timer(_TIMEOUT, self._kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _write(self, capture: bytes) -> None:
        assert self._process.stdin
        with self._watchdog(), suppress(BrokenPipeError):  # `check` reports the cause
            self._process.stdin.write(capture)
            self._process.stdin.flush()

    def _take(self, meanwhile: Callable[[], object] | None) -> bytes:
        """Empty the plugin's table. The options ask for times and protocols as numbers."""
        command = [self._client, "-p", "socket", "-s", "-e", "-O", "csv", "-I", "-u"]
        with (
            subprocess.Popen(command, cwd=self._folder, stdout=subprocess.PIPE) as client,
            ThreadPoolExecutor(1) as thread,
        ):
            assert client.stdout
            header = client.stdout.readline()  # it prints nothing until it has the whole table
            rows = thread.submit(client.stdout.read)
            if meanwhile:
                meanwhile()
            text = header + rows.result()
        return text[: text.rfind(b"\n") + 1]

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _packet(sender: int, datagram: bytes) -> bytes:
    size = _IP_AND_UDP.size + len(datagram)
    headers = _IP_AND_UDP.pack(
        0x45, size, 64, socket.IPPROTO_UDP, _LOOPBACK + sender, _LOOPBACK, 1, 1, size - 20
    )
    return _PACKET_HEADER.pack(size, size) + headers + datagram


def _netflow_filler(ends: bytes) -> bytes:
    """Return thirty NetFlow 5 records of one packet each, between the two addresses in `ends`."""
    record = ends + struct.pack("!8xII24x", 1, 1)
    return struct.pack("!HH20x", 5, 30) + 30 * record


def _sflow_filler(ends: bytes) -> bytes:
    """Return thirty sFlow samples of an Ethernet frame between the two addresses in `ends`."""
    frame = struct.pack("!12xHBxH5xB2x", 0x800, 0x45, 20, 255) + ends + bytes(2)
    record = struct.pack("!6I", 1, 16 + len(frame), 1, 64, 4, len(frame)) + frame
    return sflow_datagram(30 * [flow_sample(1, record)])
