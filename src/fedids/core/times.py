"""Times in UTC, which is the only zone that fedids stores or shows."""

from datetime import UTC, datetime

MINUTE, HOUR, DAY = 60, 3600, 86_400

TO_THE_MINUTE = "%Y-%m-%d %H:%M"
"""The format in which tables and messages show a time."""


def utc(seconds: float) -> datetime:
    """Return the time that lies this many seconds after the start of 1970."""
    return datetime.fromtimestamp(seconds, UTC)


def in_words(time: datetime) -> str:
    """Write a time for a message, such as "2024-05-01 13:07 UTC"."""
    return f"{time.astimezone(UTC):{TO_THE_MINUTE}} UTC"
