"""Logs that the releases have read. tests/stored/router-marks.json has what each of them stored."""

from tests.flows.connections.records import (
    HOST,
    aws,
    azure_parts,
    both,
    by_export,
    elastic_fortigate,
    fortigate,
    lines,
    mixed,
)


def logs(later=False):
    """By name, each log as the releases saw it. A `later` one has gone on with three more connections."""
    records = mixed(1, 700)[0] + by_export(
        one for n in range(3 * later) for one in both(70_000 + n, port=n + 2000)
    )
    ports = range(2000, 2005 + 3 * later)
    translated = [
        one | {"dst_addr": one["dst_addr"].replace(HOST, "198.51.100.1"), "DstAddrNAT": one["dst_addr"]}
        for one in records
    ]
    return {
        "goflow2.json": lines(records),
        "translated.json": lines(translated),
        "aws.log": lines(aws(one, interface) for one in records for interface in (1, 2)),
        "azure.json": azure_parts(*((port + n, port, "BCE"[n]) for port in ports for n in range(3))).encode(),
        "fortigate.log": lines(fortigate(120 * n, n < 3, port, port) for port in ports for n in (1, 2, 3)),
        "elastic.json": lines(elastic_fortigate(120 * n, n < 3, port) for port in ports for n in (1, 2, 3)),
    }
