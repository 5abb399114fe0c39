"""Works out a log's sensor and age from its path, after rotation has added dates and numbers to it."""

import re

from fedids.flows.files.compression import SUFFIX

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = rf"(?<!\d){_YEAR}[-_]?{_MONTH}[-_]?{_DAY}(?:[-_T:.]?\d\d){{0,3}}(?:[-_.]\d+)*(?!\d)"
_EPOCH = r"(?<!\d)1\d{9}(?:\d{3})?(?!\d)"
_CLOCK = r"\d\d[:_]\d\d[:_]\d\d"
# A folder is dropped from a path only if its name is a date or part of one. Another number may name a sensor.
_DATED_LEVELS = re.compile(
    rf"(?<![^/])(?:{_EPOCH}/|(?:\w+=)?{_DATE}/(?:\d\d/){{0,2}}|{_YEAR}[-_/]{_MONTH}/(?:\d\d/){{0,3}}"
    rf"|(?:year|month|day|hour|minute|[ymdh])=\d+/)|(?<=/)current/|[-._]?{_DATE}(?=/)"
)
_STAMPS = re.compile(
    rf"(?:_\d{{8}})?[._]{_CLOCK}-{_CLOCK}(?:[-+]\d{{4}})?|[-._]?{_DATE}"
    rf"|[-._]?{_EPOCH}|(?<=\D)\.\d\d(?=\.[a-z])(?!{SUFFIX}$)"
)
# Directly under a dated folder, a name such as 05.flows or 03-05.csv continues the date.
_REST_OF_DATE = re.compile(r"^(?:[0-5]\d[-_:]?){1,3}(?=\.[a-z]|$)")
_NUMBERED = re.compile(rf"(?:(?<=\D)\.(\d+))?{SUFFIX}?$")


def undated(folder: str) -> str:
    """Return a folder's path, which must end in a slash, without the folders whose names are dates."""
    return _DATED_LEVELS.sub("", folder)


def sensor_of(source: str) -> str:
    """Return a name for a sensor whose log gives none: the log's path without what rotation has added."""
    folder, slash, name = source.rpartition("/")
    if any(level.end() > len(folder) for level in _DATED_LEVELS.finditer(folder + slash)):
        name = _REST_OF_DATE.sub("", name)
    return undated(folder + slash) + _NUMBERED.sub("", _STAMPS.sub("", name), count=1) or source


def oldest_first(names: list[str]) -> list[int]:
    """Return the indices of one log's files in the order in which they were written.

    The given order is kept, except that within a folder logrotate's numbers count down to the live file.
    """
    folders: dict[str, int] = {}

    def age(position: int) -> tuple[int, int, bool]:
        folder, _, name = names[position].rpartition("/")
        bare = _STAMPS.sub("", name)
        numbered = _NUMBERED.search(bare)
        number = int(numbered[1]) + 1 if numbered and numbered[1] else 0
        return folders.setdefault(folder, position), -number, bare == name

    return sorted(range(len(names)), key=age)
