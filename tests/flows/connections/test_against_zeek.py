"""nfdump's meter cuts real captures into records, which must join into the connections that Zeek logged."""

import shutil
import subprocess

import pytest

from fedids.flows import read_flows
from tests.flows.connections.records import COUNTS

COMPARED = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", *COUNTS, "state")


@pytest.mark.skipif(not shutil.which("nfpcapd"), reason="nfdump is not installed")
@pytest.mark.parametrize(("name", "lone_answers"), [("wikipedia", 1), ("ipv6-ftp", 0)])
def test_records_with_timeouts_of_a_second_give_zeeks_connections(name, lone_answers, shared, tmp_path):
    capture = shared / f"formats/pcap/{name}.pcap"
    subprocess.run(["nfpcapd", "-r", capture, "-w", tmp_path, "-e", "1,1"], check=True, capture_output=True)
    records = subprocess.run(["nfdump", "-R", tmp_path, "-o", "json"], check=True, capture_output=True).stdout
    (tmp_path / "flows.json").write_bytes(records)
    ours, zeeks = (
        read_flows(path).table for path in (tmp_path / "flows.json", capture.with_suffix(".conn.log"))
    )
    # Zeek takes a SYN-ACK alone for a connection to its sender. In a router's log it is mostly backscatter.
    begun = zeeks.filter(zeeks["src_packets"] > 0)
    assert set(begun[COMPARED].rows()) <= set(ours[COMPARED].rows())
    assert ours.height == begun.height + lone_answers
