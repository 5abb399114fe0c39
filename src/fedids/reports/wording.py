"""Names and numbers as people read them, the same in the report, the console and the terminal."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedids.features.families import FAMILIES

Metrics = Mapping[str, Any]

MISSING = "\N{EN DASH}"

KINDS = {
    "local": "each site alone",
    "federated": "the shared model",
    "personalised": "the model that each site keeps",
    "centralised": "all rows pooled, for reference",
}


def kinds_in(metrics: Metrics) -> list[str]:
    return [kind for kind in KINDS if metrics["models"].get(kind)]


def in_family_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (FAMILIES.index(name) if name in FAMILIES else 99, name))


def percent(fraction: float | None, digits: int = 2) -> str:
    """Rounding never turns "nearly all" into 100%, or "a few" into 0%."""
    if fraction is None:
        return MISSING
    step = 10.0**-digits
    shown = min(max(100 * fraction, step), 100 - step) if 0 < fraction < 1 else 100 * fraction
    return f"{shown:.{digits}f}%"


def points(difference: float) -> str:
    return f"{100 * difference:+.2f}".replace("-", "\N{MINUS SIGN}")


def decimal(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def whole(value: float | None) -> str:
    return decimal(value, 0)


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return MISSING
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} B"


def span(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    for unit, scale in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return capital(text) + ("" if text.endswith(".") else ".")
