"""Reads the templates of NetFlow 9 and IPFIX, and uses them to count a datagram's records.

pmacct can crash on a field of an unexpected length. So each template is rewritten for it, and every field
that fedids does not read, or that has an impossible length, becomes one that pmacct does not know.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fedids.listening.datagrams import (
    IPFIX,
    MOST_RECORDS,
    NETFLOW9,
    TWO_SHORTS,
    WRONG_LENGTH,
    Datagram,
    Malformed,
)

REVERSE_BYTES, REVERSE_PACKETS, REVERSE_FLAGS = 19_001, 19_002, 19_006
"""The field numbers under which pmacct is given the reverse direction of a two-way record."""

_VARIABLE, _ENTERPRISE, _UNKNOWN, _BOOT_TIME = 0xFFFF, 0x8000, 20_000, 160
_RATES = (34, 50, 305)
# The lengths that each field may have, by its number in IANA's registry of information elements.
_LENGTHS = {
    **dict.fromkeys((8, 12, 226), (4,)),  # IPv4 addresses, also after NAT
    **dict.fromkeys((27, 28, 282), (16,)),  # IPv6 addresses
    **dict.fromkeys((7, 11, 180, 181, 182, 183, 228, 32), (2,)),  # ports, and ICMP's type and code
    **dict.fromkeys((4, 60, 61, 176), (1,)),  # protocol, IP version, direction and ICMP's type
    **dict.fromkeys((6, REVERSE_FLAGS), (1, 2)),  # TCP flags
    **dict.fromkeys((1, 2, 23, 24, 85, 86, REVERSE_BYTES, REVERSE_PACKETS), (4, 8)),  # counts
    **dict.fromkeys((21, 22, 150, 151, 158, 159, 161), (4,)),  # times
    **dict.fromkeys((152, 153, _BOOT_TIME, 323), (8,)),
    **dict.fromkeys((10, 48, 302, *_RATES, 306), (1, 2, 4, 8)),  # the input interface, and sampling
    315: (*range(14, 1500), _VARIABLE),  # the first bytes of a sampled frame
}
# Fields that mean the same as another, by enterprise and number. Enterprise 29305 is RFC 5103's reverse.
_SYNONYMS = {
    (0, 310): 34,  # the population from which one packet is sampled
    **{(0, 139): 32, (0, 178): 176},  # ICMP in IPv6
    **{(0, 231): 1, (0, 298): 2, (0, 232): REVERSE_BYTES, (0, 299): REVERSE_PACKETS},  # as firewalls count
    **{(0, 40_002): 226, (0, 40_004): 228},  # as older Cisco firewalls number NAT's fields
    **{(29_305, 1): REVERSE_BYTES, (29_305, 2): REVERSE_PACKETS, (29_305, 6): REVERSE_FLAGS},
    **{(29_305, 85): REVERSE_BYTES, (29_305, 86): REVERSE_PACKETS},
}
_TEMPLATE_SETS, _OPTIONS_SETS, _FIRST_DATA_SET = {NETFLOW9: 0, IPFIX: 2}, {NETFLOW9: 1, IPFIX: 3}, 256
_MOST_FIELDS, _LONGEST_RECORD, _LONGEST_DATAGRAM = 200, 9000, 65_507
_LONGEST_KEPT = 1500
_IMPOSSIBLE = "datagram with an impossible template"


@dataclass(frozen=True, slots=True)
class _Template:
    runs: tuple[int, ...]
    """The bytes of the fixed fields before, between and after those of variable length."""
    of_options: bool
    has_rate: bool
    written: bytes
    """The rewritten template for pmacct, as a set of its own."""
    boot_time_at: int | None
    """The offset in a record of the time at which the exporter's uptime began."""

    def measure(self, body: bytes) -> tuple[int, int]:
        """Return the number of records in a data set, and their size.

        A rest too short for a record is padding.
        """
        shortest = sum(self.runs) + len(self.runs) - 1
        if len(self.runs) == 1:
            return len(body) // shortest, len(body) - len(body) % shortest
        at = records = 0
        while at + shortest <= len(body):
            for run in self.runs[:-1]:
                (length,) = struct.unpack_from("!B", body, at + run)
                at += run + 1
                at += length if length < 255 else 2 + struct.unpack_from("!H", body, at)[0]
            at, records = at + self.runs[-1], records + 1
        if at > len(body):
            raise Malformed(WRONG_LENGTH)
        return records, at


class Templates:
    """The templates of one stream. `reserve` is called for each new one, and may refuse it by raising."""

    def __init__(self, version: int, reserve: Callable[[], None]) -> None:
        self._version, self._reserve = version, reserve
        self._templates: dict[int, _Template] = {}
        self.rates: dict[int, bytes] = {}
        """For each template, the latest set of options that announced a sampling rate."""
        self._header = b""
        self._boot_time: int | None = None

    def apply(self, datagram: Datagram) -> None:
        """Learn the datagram's templates, count its records, and remove the sets that cannot be read."""
        templates: dict[int, _Template] = {}
        header, options, sets = datagram.content[: datagram.sequence_at + 8], {}, []
        for number, body in _sets(datagram.content, len(header)):
            if number in (_TEMPLATE_SETS[self._version], _OPTIONS_SETS[self._version]):
                for own, new in self._read(number, body):
                    templates[own] = new
                    sets.append(new.written)
            elif number < _FIRST_DATA_SET:
                raise Malformed("datagram with an unknown kind of set")
            elif (template := templates.get(number) or self._templates.get(number)) is None:
                datagram.lacks_template = True
            else:
                records, size = template.measure(body)
                if records:
                    sets.append(_set(number, body[:size]))
                if not template.of_options:
                    datagram.records += records
                elif records:
                    datagram.options += records
                    options[number] = template, sets[-1]
        if datagram.records > MOST_RECORDS or len(header) + sum(map(len, sets)) > _LONGEST_DATAGRAM:
            raise Malformed(WRONG_LENGTH)
        self._header = header
        if templates or options:
            self._learn(templates, options)
            datagram.announces = True
        datagram.content = self._datagram(*sets)
        if self._boot_time is not None and datagram.uptime is None and datagram.exported is not None:
            datagram.uptime = (1000 * datagram.exported - self._boot_time) % 2**32

    def announcements(self) -> list[bytes]:
        """Return datagrams that tell a collector all the templates and the latest sampling rates."""
        sets = *(template.written for template in self._templates.values()), *self.rates.values()
        return list(map(self._datagram, sets))

    def _learn(self, templates: dict[int, _Template], options: dict[int, tuple[_Template, bytes]]) -> None:
        for _ in templates.keys() - self._templates.keys():
            self._reserve()
        for number, template in templates.items():
            if template != self._templates.get(number):
                self.rates.pop(number, None)
        self._templates |= templates
        for number, (template, written) in options.items():
            if template.has_rate and template == self._templates[number] and len(written) <= _LONGEST_KEPT:
                self.rates[number] = written
            if template.boot_time_at is not None:
                self._boot_time = int.from_bytes(written[4 + template.boot_time_at :][:8])

    def _read(self, set_number: int, body: bytes) -> Iterator[tuple[int, _Template]]:
        """Yield the number and the rewritten form of each template in a set of templates."""
        at, of_options = 0, set_number == _OPTIONS_SETS[self._version]
        while len(body) - at >= 4 and body[at : at + 4] != bytes(4):
            head = body[at : at + (6 if of_options else 4)]
            number, count = TWO_SHORTS.unpack_from(head)
            scopes = TWO_SHORTS.unpack_from(head, 2)[1] if of_options else 0
            if of_options and self._version == NETFLOW9:  # it gives the bytes of its two lists of fields
                scopes, count = count // 4, count // 4 + scopes // 4
                head = struct.pack("!3H", number, 4 * scopes, 4 * (count - scopes))
            if number < _FIRST_DATA_SET or not scopes <= count <= _MOST_FIELDS:
                raise Malformed(_IMPOSSIBLE)
            at, fields = at + len(head), dict[int, int]()
            for place in range(count):
                field, length = TWO_SHORTS.unpack_from(body, at)
                at, enterprise = at + 4, 0
                if field & _ENTERPRISE and self._version == IPFIX:
                    at, field, enterprise = at + 4, field ^ _ENTERPRISE, *struct.unpack_from("!I", body, at)
                field = _SYNONYMS.get((enterprise, field), 0 if enterprise else field)
                is_scope = place < scopes and self._version == NETFLOW9  # these are numbered in their own way
                is_read = length in _LENGTHS.get(field, ()) and field not in fields and not is_scope
                fields[field if is_read else _UNKNOWN + place] = length
            written = head + b"".join(TWO_SHORTS.pack(*field) for field in fields.items())
            yield number, _template(fields, of_options, _set(set_number, written))

    def _datagram(self, *sets: bytes) -> bytes:
        """Build a datagram of these sets, with a correct length or count in its header.

        pmacct reads no more sets than a NetFlow 9 header counts, and some exporters count too few.
        """
        size = len(self._header) + sum(map(len, sets)) if self._version == IPFIX else len(sets)
        return b"".join([TWO_SHORTS.pack(self._version, size), self._header[4:], *sets])


def _template(fields: dict[int, int], of_options: bool, written: bytes) -> _Template:
    runs, boot_time_at = [0], None
    for field, length in fields.items():
        if field == _BOOT_TIME and len(runs) == 1:
            boot_time_at = runs[0]
        if length == _VARIABLE:
            runs.append(0)
        else:
            runs[-1] += length
    if runs == [0] or sum(runs) > _LONGEST_RECORD:
        raise Malformed(_IMPOSSIBLE)
    return _Template(tuple(runs), of_options, any(field in fields for field in _RATES), written, boot_time_at)


def _set(number: int, body: bytes) -> bytes:
    return TWO_SHORTS.pack(number, 4 + len(body)) + body


def _sets(content: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    while len(content) - at >= 4:
        number, length = TWO_SHORTS.unpack_from(content, at)
        if not (number or length or any(content[at:])):  # padding
            return
        if not 4 <= length <= len(content) - at:
            raise Malformed(WRONG_LENGTH)
        yield number, content[at + 4 : at + length]
        at += length
