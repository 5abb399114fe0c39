"""Queues the datagrams that wait for the collector, and counts what became of each exporter's datagrams."""

import json
import struct
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from fedids.core.addresses import parse_address
from fedids.listening.datagrams import SFLOW, WRONG_LENGTH, Datagram, Malformed, read_header
from fedids.listening.ports import Exporters
from fedids.listening.streams import Stream
from fedids.listening.templates import Templates

SEQUENCE_NUMBERS = 2**31
"""The collector's sequence numbers run from 1 to this, and then begin again."""

# An entry is an exporter, a stream or a template. These limit their total, and their number for one exporter.
_MOST_ENTRIES, _MOST_OF_AN_EXPORTER = 8192, 512
# Python takes this many bytes for a waiting datagram, in addition to its content.
_OVERHEAD = 500


@dataclass
class Counts:
    """What one exporter has sent since the last report."""

    datagrams: int = 0
    """Datagrams that were well formed."""
    records: int = 0
    lost: float = 0
    """Records that never arrived, judging by the sequence numbers."""
    dropped: int = 0
    """Records that arrived while the backlog was full, or that the collector had when it failed."""
    without_template: int = 0
    """Datagrams with records whose template has not come yet."""
    malformed: dict[str, int] = field(default_factory=dict)
    """Datagrams that were skipped, by cause."""
    clock_error: float = 0
    """The seconds by which the exporter's clock is ahead. They have been subtracted from its times."""


class Origin(NamedTuple):
    """The facts about a datagram that the collector's text does not include."""

    exporter: str
    arrived: float
    correction: float
    """The seconds to add to the times in the datagram."""
    exported: float | None
    uptime: int | None
    records: int


@dataclass
class Report:
    """What a receiver tells its listener with each batch."""

    exporters: dict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    unlisted: int = 0
    """Datagrams from senders that are not listed. `last_unlisted` is the latest such sender."""
    last_unlisted: str = ""
    datagrams: list[Origin] = field(default_factory=list)
    """The batch's datagrams. The collector was given them with new sequence numbers, starting at `first`."""
    first: int = 1
    failure: str = ""
    """What went wrong with the collector or the receiver."""

    def drop_batch(self, failure: str) -> None:
        """Count the batch's records as dropped, for this reason."""
        for datagram in self.datagrams:
            self.exporters[datagram.exporter].dropped += datagram.records
        self.datagrams, self.failure = [], failure


def pack(reports: list[Report], text: bytes) -> bytes:
    """Encode a message to the listener: the reports of successive batches, and the collector's text
    for them.
    """
    return json.dumps(reports, default=vars).encode() + b"\n" + text


def unpack(message: bytes) -> tuple[list[Report], bytes]:
    head, _, text = message.partition(b"\n")
    reports = json.loads(head)
    for fields in reports:
        fields["exporters"] = {name: Counts(**own) for name, own in fields["exporters"].items()}
        fields["datagrams"] = list(map(Origin._make, fields["datagrams"]))
    return [Report(**fields) for fields in reports], text


@lru_cache(_MOST_ENTRIES)
def _exporter_name(sender: str) -> str:
    return str(parse_address(sender))


class Backlog:
    """A queue of datagrams that takes at most `most_bytes`.

    It is not thread-safe, so its caller holds a lock.
    """

    def __init__(self, is_sflow: bool, exporters: Exporters, most_bytes: int) -> None:
        self._is_sflow, self._exporters, self._room = is_sflow, exporters, most_bytes
        self._waiting: deque[tuple[Datagram, Stream, Origin]] = deque()
        self._streams: dict[str, dict[tuple[int, int], Stream]] = defaultdict(dict)
        # Some routers announce their sampling rate in one domain, for all the others.
        self._rates_of: dict[str, Templates] = {}
        self._entries, self._all_entries = Counter[str](), 0
        self._unannounced: dict[Stream, str] = {}
        self._report, self._taken = Report(), 0
        self.records = 0
        """How many records wait."""

    @property
    def has_news(self) -> bool:
        return bool(self._waiting or self._report.exporters or self._report.unlisted)

    def add(self, content: bytes, sender: str, source_port: int, arrived: float) -> None:
        exporter = _exporter_name(sender)
        if exporter not in self._entries and not self._accept(exporter):
            self._report.unlisted += 1
            self._report.last_unlisted = exporter
            return
        counts = self._report.exporters[exporter]
        try:
            datagram, stream = self._read(content, exporter)
        except (Malformed, struct.error) as error:
            cause = str(error) if isinstance(error, Malformed) else WRONG_LENGTH
            counts.malformed[cause] = counts.malformed.get(cause, 0) + 1
            return
        stream.set_clock(datagram, arrived)
        counts.datagrams += 1
        counts.records += datagram.records
        counts.lost += stream.missed_before(datagram, source_port)
        counts.without_template += datagram.lacks_template
        counts.clock_error = -stream.correction
        if (size := len(datagram.content) + _OVERHEAD) > self._room:
            counts.dropped += datagram.records
            if datagram.announces:
                self._unannounced[stream] = exporter
        elif datagram.records or datagram.announces:
            times = arrived, stream.correction, stream.time_of(datagram, arrived), datagram.uptime
            self._waiting.append((datagram, stream, Origin(exporter, *times, datagram.records)))
            self._room, self.records = self._room - size, self.records + datagram.records

    def take(self, most_records: int) -> tuple[Report, list[tuple[int, bytes]]]:
        """Return the counts since the last call, and the oldest datagrams in the form that the collector
        takes.
        """
        report, self._report = self._report, Report()
        report.first = self._taken % SEQUENCE_NUMBERS + 1
        batch = [
            (stream.sender, datagram)
            for stream, exporter in self._unannounced.items()
            for templates in self._needed_by(stream, exporter)
            for datagram in templates.announcements()
        ]
        self._unannounced.clear()
        while self._waiting and most_records > 0:
            datagram, stream, origin = self._waiting.popleft()
            report.datagrams.append(origin)
            batch.append((stream.sender, datagram.renumbered(self._taken % SEQUENCE_NUMBERS + 1)))
            self._taken += 1
            self._room += len(datagram.content) + _OVERHEAD
            self.records -= datagram.records
            most_records -= datagram.records or 1
        return report, batch

    def announce_again(self) -> None:
        """Begin the next batch with every known template, for a collector that has just started."""
        self._unannounced = {
            stream: exporter for exporter, streams in self._streams.items() for stream in streams.values()
        }

    def _needed_by(self, stream: Stream, exporter: str) -> list[Templates]:
        if not stream.templates:
            return []
        shared = None if stream.templates.rates else self._rates_of.get(exporter)
        return [shared, stream.templates] if shared else [stream.templates]

    def _accept(self, exporter: str) -> bool:
        if self._all_entries >= _MOST_ENTRIES or self._exporters.rate_of(exporter) is None:
            return False
        self._reserve(exporter)
        return True

    def _reserve(self, exporter: str) -> None:
        if self._all_entries >= _MOST_ENTRIES or self._entries[exporter] >= _MOST_OF_AN_EXPORTER:
            raise Malformed("datagram past the limit on templates and domains")
        self._entries[exporter] += 1
        self._all_entries += 1

    def _read(self, content: bytes, exporter: str) -> tuple[Datagram, Stream]:
        datagram = read_header(content)
        if (datagram.version == SFLOW) != self._is_sflow:
            raise Malformed("NetFlow on an sFlow port" if self._is_sflow else "sFlow on a NetFlow port")
        streams, key = self._streams[exporter], (datagram.version, datagram.domain)
        if (stream := streams.get(key)) is None:
            self._reserve(exporter)
            stream = streams[key] = Stream(self._all_entries, key[0], partial(self._reserve, exporter))
            if exporter in self._rates_of:
                self._unannounced[stream] = exporter
        if stream.templates:
            stream.templates.apply(datagram)
            if datagram.options and stream.templates.rates:
                self._rates_of[exporter] = stream.templates
                for other in streams.values():
                    if other.templates and not other.templates.rates:
                        self._unannounced[other] = exporter
        return datagram, stream
