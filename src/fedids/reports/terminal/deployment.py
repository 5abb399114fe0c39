"""A party's status and a site's models, as text for a terminal."""

from collections.abc import Iterator, Sequence

from fedids.core.text import printable
from fedids.core.times import TO_THE_MINUTE
from fedids.deployment.models.store import Entry, Figures, Shadow
from fedids.deployment.running.status import PartyStatus
from fedids.detection.model.gain import Gain

_MODEL_ROW = "{:<6} {:<12} {:<17} {:>6} {:>6} {:>7} {:>7} {:>7} {:>14}"
_SHOWN_HOSTS = 20


def describe_status(status: PartyStatus, facts: Sequence[tuple[str, str]] = ()) -> str:
    rounds = f"{status.round} of {status.rounds}" if status.rounds else str(status.round)
    failed = f" ({status.last_error_at:%Y-%m-%d %H:%M:%S} UTC)" if status.last_error_at else ""
    stopped = f"not running (last: {status.activity})" if status.updated else "not running"
    lines = [
        (status.role, status.name),
        ("state", status.activity if status.running else stopped),
        ("connected", ", ".join(status.connected) or "nobody"),
        *([("missing", ", ".join(status.missing))] if status.missing else []),
        ("round", rounds + (f", in training {status.training}" if status.training else "")),
        ("last error", f"{status.last_error}{failed}" if status.last_error else "none"),
        *facts,
        *(("warning", warning) for warning in status.warnings),
    ]
    return "\n".join(f"{label:<12} {printable(text)}" for label, text in lines)


def describe_models(entries: Sequence[Entry]) -> str:
    if not entries:
        return "No model has reached this site yet. One comes when a training ends."
    titles = ("model", "status", "received (UTC)", "block", "rows", "F1", "recall", "FPR", "incidents/day")
    lines = [_MODEL_ROW.format(*titles)]
    for entry in entries:
        facts = (entry.number, entry.standing, f"{entry.received:{TO_THE_MINUTE}}", entry.block)
        lines.append(_MODEL_ROW.format(*facts, *_cells(entry.comparison.candidate)))
        if entry.comparison.active:
            lines.append(_MODEL_ROW.format("", "then active", "", "", *_cells(entry.comparison.active)))
        lines += [f"{'':<7}{caveat}" for caveat in entry.comparison.caveats]
        if entry.comparison.gain:
            lines += [f"{'':<7}{printable(said)}" for said in Gain(**entry.comparison.gain).sentences()]
        if shadow := entry.comparison.shadow:
            lines += [f"{'':<7}{printable(said)}" for said in _shadow_lines(shadow, entry is entries[-1])]
    quality = "Quality is on held-out rows that people or signatures labelled, and never on self-labels."
    return "\n".join([*lines, f"{quality} Incidents a day are before calibration."])


def _shadow_lines(shadow: Shadow, with_hosts: bool) -> Iterator[str]:
    yield shadow.summary
    for one in shadow.hosts[:_SHOWN_HOSTS] if with_hosts else ():
        host = f"{one.host} (confirmed)" if one.confirmed else one.host
        yield f"  {one.severity:<9} {host}: {' '.join(one.reasons)}"
    if with_hosts and shadow.count > _SHOWN_HOSTS:
        yield f"  and {shadow.count - _SHOWN_HOSTS:,} more. --json lists {len(shadow.hosts):,}."


def _cells(figures: Figures) -> list[str]:
    shares = (figures.f1, figures.recall, figures.false_positive_rate)
    count = "-" if figures.incidents_per_day is None else f"{figures.incidents_per_day:.1f}"
    return [str(figures.rows), *("-" if share is None else f"{share:.2%}" for share in shares), count]
