"""Shortens an alert for a receiver that would otherwise cut it off, and leave half a JSON document."""

import json
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from itertools import islice
from typing import Any

from fedids.detection.incidents.incident import Incident

# Texts are first cut to a length that no detector's own words reach, and last to little more than an address.
_LONG_TEXT, _SHORT_TEXTS = 1200, (400, 150, 50)
_FEW = 3


def render_within(incident: Incident, render: Callable[[Incident], str], most_bytes: int) -> str:
    """Render the incident in at most `most_bytes`, leaving out as little as possible.

    A note in the alert says that it was shortened.
    """
    for shorter in _ever_shorter(incident, render, most_bytes):
        if len((line := render(shorter)).encode()) <= most_bytes:
            break
    return line


def with_fewer_hosts(incident: Incident, render: Callable[[Incident], str], most_bytes: int) -> Incident:
    """Shorten a shared alert's list of hosts until `render` gives few enough bytes. The count stays."""
    while len(incident.hosts) > 1 and (size := len(render(incident).encode())) > most_bytes:
        incident = replace(incident, hosts=incident.hosts[: max(1, len(incident.hosts) * most_bytes // size)])
    return incident


def _ever_shorter(incident: Incident, render: Callable[[Incident], str], most: int) -> Iterator[Incident]:
    """Yield ever shorter versions of the incident.

    They lose hosts, then overlong texts, sample flows, the weakest findings, and finally the ends of all
    texts.
    """
    yield with_fewer_hosts(incident, render, most)
    findings = len(incident.evidence)

    def marked(shorter: Incident) -> Incident:
        note = "this alert was shortened to fit its receiver"
        if len(shorter.evidence) < findings:
            note += f", and has the {len(shorter.evidence)} strongest of {findings} findings"
        return with_fewer_hosts(replace(shorter, notes=(*shorter.notes, note)), render, most)

    yield marked(incident := _cut(incident, _LONG_TEXT))
    yield marked(incident := replace(incident, samples=incident.samples[:1]))
    for count in range(findings - 1, 0, -1):
        yield marked(incident := replace(incident, evidence=incident.evidence[:count]))
    for length in _SHORT_TEXTS:
        yield marked(_cut(incident, length, _FEW))


def _cut(value: Any, length: int, items: int | None = None) -> Any:
    """Cut every text within a value to this length in JSON, and every collection to this many items."""
    if isinstance(value, str):
        kept = value[:length]
        while len(json.dumps(kept)) > length:
            kept = kept[: len(kept) * 9 // 10]
        return value if kept == value else f"{kept}..."
    if isinstance(value, tuple):
        return tuple(_cut(one, length, items) for one in value[:items])
    if isinstance(value, dict):
        return {_cut(key, length): one for key, one in islice(value.items(), items)}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{one.name: _cut(getattr(value, one.name), length, items) for one in fields(value)}
        )
    return value
