"""Deciding which incident a segment of a finding belongs to.

A segment joins the nearest incident of its source and family that began within a day, if it is no more than
two hours from it. That may be earlier or later, so late rows find their incident. The time that a long
connection was open counts as no pause.
"""

from bisect import bisect_right, insort
from collections.abc import Iterable
from operator import attrgetter

from fedids.core.addresses import prefix_around
from fedids.core.bounds import BOUNDS
from fedids.detection.detector import Grouping
from fedids.detection.incidents.families import KINDS
from fedids.detection.incidents.incident import Role
from fedids.detection.incidents.periods import PERIOD, PERIODS_A_DAY, PERIODS_AN_HOUR, IncidentWindow
from fedids.detection.limits import BACKGROUND_DAYS, LONGEST_PAUSE

_LONGEST_PAUSE = LONGEST_PAUSE // PERIOD

# Many outside sources must not make many incidents. Past these numbers in 24 hours, a family's further
# sources share one incident: that of their common target, or else that of "many hosts". The sources of strong
# findings have a higher limit.
_SOURCES_A_TARGET, _STRONG_SOURCES_A_TARGET = 3, 7
_SOURCES_A_FAMILY, _SCANNERS = 100, 5
# An attack on a whole network must not either. Past this many victims in this hour and the last, further ones
# share their prefix's incident.
_VICTIMS_A_PREFIX = 3

_FIRST = attrgetter("first")
_Place = tuple[object, ...]
_Allowance = tuple[str | None, bool]
"""What the limits are counted apart for: a tenant, and whether the findings are a model's."""


def _place(
    family: str, role: Role, tenant: str | None = None, host: str | None = None, key: int | None = None
) -> _Place:
    """Return what the windows of one host's incidents of a family have in common.

    A key implies its tenant.
    """
    return (family, role, tenant, host) if key is None else (family, role, key)


class Grouper:
    """Keeps the windows of recent incidents, and finds or opens the one that some flows belong in."""

    def __init__(self, windows: Iterable[IncidentWindow] = ()) -> None:
        self.opened = 0
        self._buffer_texts(windows)

    def place(
        self,
        family: str,
        source: str | None,
        peer: str | None,
        began: int,
        period: int,
        grouping: Grouping,
        strong: bool,
        tenant: str | None = None,
        key: int | None = None,
        of_model: bool = False,
    ) -> IncidentWindow:
        """Return the window of flows that `began` in one period and ended in `period`.

        A new one has no id yet.

        The source is known by its `key`, if that is given. A model's findings have their own allowance of
        sources and victims, so that they cannot use up that of the behaviours.
        """
        own = _place(family, "source", tenant, source, key)
        window = self._join(own, began, period) if grouping in ("usual", "own") else None
        if window is None:
            hour = period // PERIODS_AN_HOUR
            role = self._role(family, peer, hour, grouping, strong, (tenant, of_model))
            if role == "target" and family == "dos" and peer:
                peer = self._victim(peer, hour, (tenant, of_model))
            host = {"source": source, "target": peer, "many": None}[role]
            # A shared incident lasts through its day, whatever the pauses.
            shared = _place(family, role, tenant, host)
            window = self._join(shared, began - PERIODS_A_DAY, period) if role != "source" else None
            if window is None:
                window = IncidentWindow(
                    family, role, host, peer, hour, period, period, "", grouping == "own", tenant
                )
                window.key, window.of_model = key if role == "source" else None, of_model
                self._open(window)
        return self._used(window)

    def place_background(self, family: str, period: int, tenant: str | None) -> IncidentWindow:
        """Return the window that the Internet's failed attempts share for some days, whatever the pauses."""
        longest = BACKGROUND_DAYS * PERIODS_A_DAY
        window = self._join(_place(family, "many", tenant), period - longest, period, longest)
        if window is None:
            window = IncidentWindow(
                family, "many", None, None, period // PERIODS_AN_HOUR, period, period, tenant=tenant
            )
            self._open(window)
        return self._used(window)

    def _open(self, window: IncidentWindow) -> None:
        self._add(window)
        self.opened += 1

    def _used(self, window: IncidentWindow) -> IncidentWindow:
        self._recent.pop(window, None)
        self._recent[window] = None
        if len(self._recent) > 2 * BOUNDS.spans:
            self._buffer_texts(list(self._recent)[-BOUNDS.spans :])
        return window

    def of_source(self, key: int) -> list[IncidentWindow]:
        """Return the recent windows of the host that has this key."""
        return [
            window for family in KINDS for window in self._windows.get(_place(family, "source", key=key), ())
        ]

    def _role(
        self,
        family: str,
        peer: str | None,
        hour: int,
        grouping: Grouping,
        strong: bool,
        allowance: _Allowance,
    ) -> Role:
        if grouping != "usual":
            return "source" if grouping == "own" else "target" if grouping == "target" and peer else "many"

        def sources(*key: str | None) -> int:
            return self._opened_in((allowance, *key), hour - 23, hour + 23)

        if family == "scan":
            return "many" if sources(family) >= _SCANNERS else "source"
        if peer and sources(family, peer) >= (_STRONG_SOURCES_A_TARGET if strong else _SOURCES_A_TARGET):
            return "target"
        return "many" if sources(family) >= _SOURCES_A_FAMILY else "source"

    def _victim(self, target: str, hour: int, allowance: _Allowance) -> str:
        """Return the target of a flood, or the prefix around it if others there have just been flooded."""
        prefix = prefix_around(target)
        windows = self._windows.get(_place("dos", "target", allowance[0], target), ())
        goes_on = any(window.last // PERIODS_AN_HOUR >= hour - 1 for window in windows)
        others = self._opened_in((allowance, "victims", prefix), hour - 1, hour)
        return (
            self._victim(prefix, hour, allowance)
            if prefix and others >= _VICTIMS_A_PREFIX and not goes_on
            else target
        )

    def _opened_in(self, key: _Place, first: int, last: int) -> int:
        """Count this key's windows that were opened from the first hour to the last."""
        hours = self._hours.get(key, [])
        return bisect_right(hours, last) - bisect_right(hours, first - 1)

    def _join(
        self, place: _Place, began: int, period: int, longest: int = PERIODS_A_DAY
    ) -> IncidentWindow | None:
        """Extend the nearest window that can take these periods, and return it, or None if there is none."""
        windows = self._windows.get(place)
        if windows is None:
            return None
        after = bisect_right(windows, period, key=_FIRST)
        neighbours = windows[max(after - 1, 0) : after + 1]
        for window in sorted(neighbours, key=lambda s: max(s.first - period, period - s.last)):
            first, last = min(window.first, period), max(window.last, period)
            early = window.first - period if window.role == "source" else 0
            # An incident ends after a day at most, so that a host that never goes quiet is reported again.
            if max(early, began - window.last) <= _LONGEST_PAUSE and last - first < longest:
                window.first, window.last = first, last
                return window
        return None

    def _add(self, window: IncidentWindow) -> None:
        place = _place(window.family, window.role, window.tenant, window.host, window.key)
        insort(self._windows.setdefault(place, []), window, key=_FIRST)
        self._recent[window] = None
        if window.id:
            self.windows[window.id] = window
        allowance = window.tenant, window.of_model
        if window.role == "source" and not window.own:
            for key in ((window.family,), (window.family, window.peer)):
                insort(self._hours.setdefault((allowance, *key), []), window.hour)
        elif (window.role, window.family) == ("target", "dos") and window.host:
            insort(
                self._hours.setdefault((allowance, "victims", prefix_around(window.host)), []), window.hour
            )

    def _buffer_texts(self, windows: Iterable[IncidentWindow]) -> None:
        self._windows: dict[_Place, list[IncidentWindow]] = {}
        self._recent: dict[IncidentWindow, None] = {}
        self.windows: dict[str, IncidentWindow] = {}
        """The windows by their ids. Whoever gives a new window its id must add it here."""
        self._hours: dict[_Place, list[int]] = {}
        for window in windows:
            self._add(window)
