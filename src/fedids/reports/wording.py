"""Names and numbers as people read them, the same in the report, the console and the terminal."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedids.core.times import DAY, HOUR, MINUTE
from fedids.features.families import FAMILIES

Metrics = Mapping[str, Any]

MISSING = "\N{EN DASH}"

KINDS = {
    "local": "each site alone",
    "federated": "the shared model",
    "personalised": "the model that each site keeps",
    "centralised": "all rows pooled, for reference",
}

# Each page explains the terms that it uses, beside their first use.
TERMS = {
    "Flow": "one connection in a sensor's log",
    "Round": "every site trains a little on its own flows, and the updates are added up",
    "Family": "a kind of attack, such as scan or botnet",
    "Accuracy": "the share of flows rightly called attack or harmless",
    "Precision": "the share of flagged flows that are attacks",
    "Recall": "the share of attack flows that are flagged",
    "Recall of a family": "the share of its flows that are given that very family",
    "F1": "precision and recall in one figure, where 1 is best",
    "False positives": "the share of harmless flows that are flagged",
    "Family accuracy": "the share of flows given the right family, with harmless as one",
    "Macro F1": "the mean of each family's F1, so a rare family counts as much as a common one",
    "Loss": "how far the model's answers are from the labels, where lower is better",
    "Validation rows": "flows that each site keeps out of training, to measure on",
    "Trust": "how far the defence relies on a site's updates, from 0 to 1",
    "Excluded": "the site's update was left out of a round, which is no proof of bad intent",
    "Barred": "the site is no longer asked for updates, and still gets the model",
    "Candidate": "a model that was trained without some of the sites",
    "Objection": "a site's signed word that a model is clearly worse on its flows than one that it has",
    "Void round": "one that could not be completed, and left the model as it was",
    "Secure aggregation": "updates are masked, so that the coordinator sees only their sum",
    "Epsilon": "the bound of differential privacy on what a model reveals of one row, where lower is safer",
}


def kinds_in(metrics: Metrics) -> list[str]:
    return [kind for kind in KINDS if metrics["models"].get(kind)]


def in_family_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (FAMILIES.index(name) if name in FAMILIES else 99, name))


def percent(fraction: float | None, digits: int = 2) -> str:
    """Write a percentage, with more digits where rounding would turn "nearly all" into 100% or "a few" into
    0%.
    """
    if fraction is None:
        return MISSING
    for places in range(digits, max(digits, 2) + 1):
        if round(100 * fraction, places) not in (0, 100) or not 0 < fraction < 1:
            return f"{100 * fraction:.{places}f}%"
    return "<0.01%" if fraction < 0.5 else ">99.99%"


def per_10_000(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return f"{10_000 * fraction:.2g}" if fraction < 1e-3 else whole(10_000 * fraction)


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
    for unit, scale in (("days", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return capital(text) + ("" if text.endswith(".") else ".")
