"""Tracks lost datagrams and clock errors for a stream, which is one version and domain of one exporter."""

from collections.abc import Callable

from fedids.listening.datagrams import IPFIX, NETFLOW9, SFLOW, Datagram
from fedids.listening.templates import Templates

# A longer jump of the sequence number is a restart of the exporter, and not a loss.
_LONGEST_GAP = 1 << 24
_MOST_SESSIONS = 16
# A clock is corrected once it has been wrong by more than this many seconds, for half as many seconds.
_CLOCK_TOLERANCE = 5.0


class Stream:
    """One stream, which the collector knows by the number `sender`.

    `reserve` is called for each new template, and raises `Malformed` if there are too many.
    """

    def __init__(self, sender: int, version: int, reserve: Callable[[], None]) -> None:
        self.sender, self._version = sender, version
        self.templates = Templates(version, reserve) if version in (NETFLOW9, IPFIX) else None
        # By source port, the last datagram's sequence number and its records, if those are known.
        self._sessions: dict[int, tuple[int, int | None]] = {}
        self._datagrams = self._records = 0
        self._skew = self._skew_since = 0.0
        self.correction = 0.0
        """The seconds to add to the exporter's times."""

    def missed_before(self, datagram: Datagram, source_port: int) -> float:
        """Return how many records are missing before this datagram. For a late one, the result is negative.

        NetFlow 9 and sFlow number their datagrams and not their records, so for them this is an estimate.
        """
        records = None if datagram.lacks_template else datagram.records + datagram.options
        self._datagrams, self._records = self._datagrams + 1, self._records + datagram.records
        last, last_records = self._sessions.pop(source_port, (0, None))
        self._sessions[source_port] = datagram.sequence, records
        if len(self._sessions) > _MOST_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        step = (datagram.sequence - last + 2**31) % 2**32 - 2**31
        if last_records is None or abs(step) > _LONGEST_GAP or datagram.sequence <= 1:
            return 0
        # Some exporters count a datagram's own records in its number, and some do so in NetFlow 9 too.
        if self._version != SFLOW and step in (last_records, datagram.records):
            return 0
        if self._version in (NETFLOW9, SFLOW):
            return (step - 1) * self._records / self._datagrams
        return step - last_records

    def time_of(self, datagram: Datagram, arrived: float) -> float | None:
        """Return when the datagram was sent, by its exporter's clock.

        NetFlow 9 gives only whole seconds, so the time of arrival supplies the fraction where it fits.
        """
        if self._version == NETFLOW9 and 0 <= arrived - self.correction - (datagram.exported or 0) < 1:
            return arrived - self.correction
        return datagram.exported

    def set_clock(self, datagram: Datagram, arrived: float) -> None:
        """Correct a clock that is steadily wrong. A replay's clock races, so its times stay as they are."""
        if datagram.exported is None:
            return
        skew = arrived - datagram.exported
        if abs(skew - self._skew) > _CLOCK_TOLERANCE or not self._skew_since:
            self._skew, self._skew_since = skew, arrived
        if abs(self._skew) <= _CLOCK_TOLERANCE:
            self.correction = 0.0
        elif arrived - self._skew_since >= _CLOCK_TOLERANCE / 2:
            self.correction = self._skew
