import shutil
import socket
import struct
import subprocess
import time
from contextlib import closing

import polars as pl
import pytest

from benchmarks.datagrams import SFlow

NEEDS_PROGRAMS = pytest.mark.skipif(
    not (shutil.which("pmacct") and shutil.which("softflowd", path="/usr/sbin")),
    reason="needs pmacct and softflowd",
)


def send(port, datagrams, sender="127.0.0.1"):
    with closing(socket.socket(type=socket.SOCK_DGRAM)) as exporter:
        exporter.bind((sender, 0))
        for number, datagram in enumerate(datagrams, 1):
            exporter.sendto(datagram, ("127.0.0.1", port))
            if number % 50 == 0:  # the socket's buffer may be small
                time.sleep(0.01)


def write_capture(path, packets):
    """A pcap file of these pairs of a time and a `Flow` of one packet."""
    parts = [struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)]
    for at, packet in sorted(packets, key=lambda pair: pair[0]):
        frame = SFlow.frame(packet).ljust(packet.size + 14, b"\0")
        parts += [struct.pack("=4I", int(at), round(at % 1 * 1e6), len(frame), len(frame)), frame]
    path.write_bytes(b"".join(parts))
    return path


def softflowd(capture, port, *options):
    command = ["/usr/sbin/softflowd", "-d", "-6", "-r", capture.name, "-p", "pid", "-c", "none", *options]
    subprocess.run([*command, "-n", f"127.0.0.1:{port}"], cwd=capture.parent, check=True, capture_output=True)


def sflow_probe(capture, port, rate):
    settings = capture.with_suffix(".conf")
    settings.write_text(
        f"pcap_savefile: {capture}\nplugins: sfprobe\n"
        f"sfprobe_receiver: 127.0.0.1:{port}\nsampling_rate: {rate}\n"
    )
    # Its exit status is 1 or 0, by which of its processes ends first.
    subprocess.run(["/usr/sbin/pmacctd", "-f", settings], check=False, capture_output=True)


def until(find, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def records_of(batches):
    return pl.concat([flows.records for flows in batches if flows.records is not None], how="diagonal")
