"""Charts and summaries of a training's rounds, which the report and the console share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedids.reports import charts
from fedids.reports.charts import Chart, Line
from fedids.reports.wording import Metrics

_MOST_TRUST_LINES = 7


@dataclass(frozen=True)
class Exclusion:
    site: str
    rounds: Sequence[int]
    last_reason: str

    @property
    def when(self) -> str:
        """The rounds as ranges, such as "3-7, 12"."""
        runs = np.split(self.rounds, np.flatnonzero(np.diff(self.rounds) != 1) + 1)
        return ", ".join(f"{run[0]}\N{EN DASH}{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def curve(rounds: Sequence[Metrics], key: str, title: str, *, fractions: bool = False) -> Chart | None:
    """Chart one value over the rounds. Return None if no round has it, as with the loss under privacy."""
    known = {entry["round"]: entry[key] for entry in rounds if entry.get(key) is not None}
    if not known:
        return None
    line = Line(key, charts.PALETTE[0], tuple(known), tuple(known.values()))
    return charts.over_rounds(title, (line,), fractions=fractions)


def since_restart(rounds: Sequence[Metrics]) -> Sequence[Metrics]:
    """Return the rounds since the training last began again from fresh weights."""
    last = [entry for entry in rounds if entry.get("candidate") == rounds[-1].get("candidate")]
    return last[max((place for place, entry in enumerate(last, 1) if entry.get("restart")), default=0) :]


def convergence(rounds: Sequence[Metrics]) -> list[Chart]:
    drawn = (
        curve(rounds, "loss", "Loss on the sites' validation rows"),
        curve(rounds, "accuracy", "Agreement with the sites' labels, by family", fractions=True),
    )
    return [chart for chart in drawn if chart]


def safety(rounds: Sequence[Metrics]) -> list[Chart]:
    """Chart the sites' trust, and either the privacy spent or the number of sites in each sum."""
    beside = curve(rounds, "epsilon", "Epsilon spent") or curve(rounds, "accepted", "Sites in the sum")
    return [chart for chart in (_trust(rounds), beside) if chart]


def _trust(rounds: Sequence[Metrics]) -> Chart | None:
    """Chart a line for each of the least trusted sites, and one for the median of the rest."""
    history: dict[str, dict[int, float]] = defaultdict(dict)
    for entry in rounds:
        for site, value in (entry.get("trust") or {}).items():
            history[site][entry["round"]] = value
    if not history:
        return None
    # Sites with one history share a line, since theirs would hide one another.
    alike: dict[tuple[tuple[int, float], ...], list[str]] = defaultdict(list)
    for site in sorted(history, key=lambda site: (min(history[site].values()), site)):
        alike[tuple(history[site].items())].append(site)
    groups = list(alike.values())
    shown = len(groups) if len(groups) <= len(charts.PALETTE) else _MOST_TRUST_LINES
    lines = [
        Line(_named(sites), colour, tuple(history[sites[0]]), tuple(history[sites[0]].values()))
        for sites, colour in zip(groups[:shown], charts.PALETTE, strict=False)
    ]
    if rest := [history[site] for sites in groups[shown:] for site in sites]:
        numbers = sorted({number for values in rest for number in values})
        medians = (float(np.median([values[n] for values in rest if n in values])) for n in numbers)
        lines.append(
            Line(f"median of the other {len(rest):,}", charts.NEUTRAL, tuple(numbers), tuple(medians))
        )
    return charts.over_rounds("Trust", tuple(lines))


def _named(sites: Sequence[str]) -> str:
    return ", ".join(sites) if len(sites) <= 3 else f"{sites[0]} and {len(sites) - 1:,} others"


def exclusions(rounds: Sequence[Metrics]) -> list[Exclusion]:
    """List the excluded sites, beginning with the most often excluded."""
    reasons: dict[str, dict[int, str]] = defaultdict(dict)
    for entry in rounds:
        for site in entry["excluded"]:
            reasons[site][entry["round"]] = (entry.get("reasons") or {}).get(site, "")
    found = (Exclusion(site, list(why), why[max(why)]) for site, why in reasons.items())
    return sorted(found, key=lambda exclusion: (-len(exclusion.rounds), exclusion.site))
