"""A log format, and a detector."""

from fedids.detection.detector import Finding
from fedids.flows import mapped

FORMAT = mapped(
    "example",
    start="seen",
    src_ip="talker",
    dst_ip="listener",
    dst_port="door",
    protocol="kind",
    src_packets="sent",
    src_bytes="size",
    dst_packets="heard",
    dst_bytes="echo",
)


def telnet(batch):
    flows = batch.contacts.filter("answered", dst_port=23)
    yield Finding(
        "other", "Telnet", "in Telnet, which sends passwords in the clear", 1.0, flows, least_flows=1
    )
