"""Reads a datagram's header, and checks the framing of NetFlow 5 and sFlow, which have no templates.

The layouts are those of RFC 3954, RFC 7011 and sflow.org's version 5. No flow's fields are read here.
"""

import struct
from dataclasses import dataclass

NETFLOW5, NETFLOW9, IPFIX, SFLOW = 5, 9, 10, 0
"""The value of a datagram's first two bytes in each protocol."""
MOST_RECORDS = 4096
"""The most records that one datagram may have."""
WRONG_LENGTH = "datagram with a wrong length"
TWO_SHORTS = struct.Struct("!HH")

_V5, _V9, _IPFIX, _SFLOW = map(struct.Struct, ("!HHIIIIHH", "!HHIIII", "!HHIII", "!IIII"))
_TWO_LONGS = struct.Struct("!II")
_V5_RECORD_BYTES, _V5_MOST_RECORDS = 48, 30
_SFLOW_ADDRESS_BYTES = {0: 0, 1: 4, 2: 16}
# These unpack the sampling rate and the number of records, from each of the two kinds of flow sample.
_FLOW_SAMPLES = {1: struct.Struct("!8xI16xI"), 3: struct.Struct("!12xI24xI")}
_FLOW_SAMPLE, _SFLOW_HEADER = struct.Struct("!II8xI16xI"), struct.Struct("!III12xI")
# A sample's record has the first bytes of the packet, or else a summary of an IPv4 or IPv6 one.
_PACKET, _SUMMARY_BYTES = 1, {3: 32, 4: 56}


class Malformed(Exception):
    """The datagram must be skipped, for the reason given.

    One that is too short raises `struct.error` instead.
    """


@dataclass(slots=True)
class Datagram:
    version: int
    domain: int
    """A number that tells apart the line cards or processes of one exporter."""
    sequence: int
    exported: int | None
    """The exporter's time, in seconds since 1970."""
    content: bytes
    """The bytes to give to the collector. The sequence number lies at the offset `sequence_at`."""
    sequence_at: int
    records: int = 0
    """The number of flow records. In NetFlow 9 and IPFIX, `Templates.apply` counts them."""
    uptime: int | None = None
    """The exporter's uptime in milliseconds, by which its records may give their times."""
    options: int = 0
    """The number of records about the exporter itself, such as its sampling rate."""
    lacks_template: bool = False
    announces: bool = False
    """Whether it holds templates or options, which later datagrams depend on."""

    def renumbered(self, sequence: int) -> bytes:
        return self.content[: self.sequence_at] + sequence.to_bytes(4) + self.content[self.sequence_at + 4 :]


def read_header(content: bytes) -> Datagram:
    version = TWO_SHORTS.unpack_from(content)[0]
    if version == NETFLOW5:
        _, records, _, exported, _, sequence, engine, _ = _V5.unpack_from(content)
        end = _V5.size + records * _V5_RECORD_BYTES
        if records > _V5_MOST_RECORDS or end > len(content):
            raise Malformed(WRONG_LENGTH)
        return Datagram(version, engine, sequence, exported, content[:end], 16, records)
    if version == NETFLOW9:
        *_, uptime, exported, sequence, domain = _V9.unpack_from(content)
        return Datagram(version, domain, sequence, exported, content, 12, uptime=uptime)
    if version == IPFIX:
        _, length, exported, sequence, domain = _IPFIX.unpack_from(content)
        if not _IPFIX.size <= length <= len(content):
            raise Malformed(WRONG_LENGTH)
        return Datagram(version, domain, sequence, exported, content[:length], 8)
    version, address_type = _TWO_LONGS.unpack_from(content)
    if version == 5 and address_type in _SFLOW_ADDRESS_BYTES:
        return _read_sflow(content, 8 + _SFLOW_ADDRESS_BYTES[address_type])
    raise Malformed("datagram of an unknown version")


def _read_sflow(content: bytes, header_at: int) -> Datagram:
    """Rebuild an sFlow datagram with only the packet of each flow sample. The rest can crash pmacct."""
    subagent, sequence, _, count = _SFLOW.unpack_from(content, header_at)
    end, samples = header_at + _SFLOW.size, []
    for _ in range(count):
        kind, length = _TWO_LONGS.unpack_from(content, end)
        at, end = end + 8, end + 8 + length
        if layout := _FLOW_SAMPLES.get(kind):
            rate, records = layout.unpack_from(content, at)
            if record := _packet_record(content, at + layout.size, end, records):
                samples.append(flow_sample(rate, record))
    if end > len(content):
        raise Malformed(WRONG_LENGTH)
    domain = hash(content[4:header_at]) ^ subagent
    return Datagram(SFLOW, domain, sequence, None, sflow_datagram(samples), 16, len(samples))


def _packet_record(content: bytes, at: int, end: int, records: int) -> bytes:
    summary = b""
    for _ in range(records):
        kind, length = _TWO_LONGS.unpack_from(content, at)
        first, at = at, at + 8 + length
        if at > end or length % 4:
            raise Malformed(WRONG_LENGTH)
        if kind == _PACKET:
            if not 0 <= length - 16 - _TWO_LONGS.unpack_from(content, first + 16)[1] < 4:
                raise Malformed(WRONG_LENGTH)
            return content[first:at]
        if length == _SUMMARY_BYTES.get(kind):
            summary = content[first:at]
    return summary


def flow_sample(rate: int, record: bytes) -> bytes:
    return _FLOW_SAMPLE.pack(1, _FLOW_SAMPLE.size - 8 + len(record), rate, 1) + record


def sflow_datagram(samples: list[bytes]) -> bytes:
    """Build an sFlow datagram. Its agent address is always the same, since pmacct keeps a table for each."""
    return b"".join([_SFLOW_HEADER.pack(5, 1, 0x7F000001, len(samples)), *samples])
