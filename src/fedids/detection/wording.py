"""Phrases for durations, sizes, rates and services, as the text of a finding gives them."""

from fedids.detection.ingest.ports import ICMP, ICMPV6, UDP
from fedids.detection.limits import DAY, HOUR, MINUTE

_LIMITS = ((2 * DAY, DAY, "days"), (2 * HOUR, HOUR, "hours"), (2 * MINUTE, MINUTE, "minutes"))


def span(seconds: float) -> str:
    """Write a duration, such as "45 s" or "3 hours"."""
    value, unit = next(
        ((seconds / one, name) for least, one, name in _LIMITS if seconds >= least), (seconds, "s")
    )
    return f"{value:,.0f} {unit}" if value >= 10 else f"{max(value, 0.1):.2g} {unit}"


def size(count: float) -> str:
    for one, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= one:
            return f"{count / one:,.0f} {unit}" if count >= 10 * one else f"{count / one:.1f} {unit}"
    return f"{count:.0f} bytes"


def bit_rate(bits: float) -> str:
    one, unit = (1e9, "Gbit/s") if bits >= 1e9 else (1e6, "Mbit/s")
    return f"{bits / one:,.0f} {unit}" if bits >= 10 * one else f"{bits / one:.1f} {unit}"


def rounded(count: float) -> str:
    """Write an estimate with two significant digits."""
    return f"{float(f'{count:.2g}'):,.0f}"


def service(address: str, port: int | None = None, protocol: int | None = None) -> str:
    if protocol in (ICMP, ICMPV6):
        return f"{address} (ICMP)"
    if port is None:
        return address
    return f"{f'[{address}]' if ':' in address else address}:{port}{'/udp' if protocol == UDP else ''}"


def port(number: int | None, protocol: int | None) -> str:
    if protocol in (ICMP, ICMPV6) or number is None:
        return "ICMP"
    return f"{'UDP ' if protocol == UDP else ''}port {number}"


def uncapitalised(title: str) -> str:
    """Put a title inside a sentence. One that begins with an abbreviation, such as DNS or P2P, stays."""
    return title if title[1:2].isupper() or title[1:2].isdigit() else title[:1].lower() + title[1:]
