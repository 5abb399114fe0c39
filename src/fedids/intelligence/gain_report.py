"""Reports what a site has gained from the federation, from the events that `detection.incidents.gains`
recorded.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from fedids.core.text import counted
from fedids.detection.incidents.incident import Gain, GainSource, Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME

SOURCES: dict[GainSource, str] = {
    "model": "the shared model",
    "listing": "a campaign's listing",
    "one-witness": "an indicator with one witness",
    "client": "a listed TLS client",
}
_VERDICTS = {"true": "true", "false": "false", None: "open"}


@dataclass(frozen=True)
class NamedHost:
    """A host that the federation named first.

    `minutes_sooner` is None while the site's own detectors have not named it. `verdict` is "true", "false" or
    "open".
    """

    host: str
    tenant: str | None
    home: bool
    source: GainSource
    named: datetime
    minutes_sooner: int | None
    verdict: str
    incident: str
    own_incident: str | None

    @classmethod
    def of(cls, incident: Incident, gain: Gain) -> "NamedHost":
        minutes = (gain.own - gain.named) // timedelta(minutes=1) if gain.own else None
        about = str(incident.host), incident.tenant, incident.home is not False
        verdict = _VERDICTS[incident.verdict]
        return cls(*about, gain.source, gain.named, minutes, verdict, incident.id, gain.own_incident)

    @property
    def title(self) -> str:
        facts = [f"tenant {self.tenant}"] if self.tenant else []
        if not self.home:
            facts.append("outside")
        return f"{self.host} ({', '.join(facts)})" if facts else self.host

    @property
    def named_by(self) -> str:
        return SOURCES[self.source]

    @property
    def outcome(self) -> str:
        if self.verdict == "false":
            return "none: a false alarm"
        if self.minutes_sooner is None:
            return "not named by this site's own detectors"
        return f"{counted(self.minutes_sooner, 'minute')} sooner"


@dataclass(frozen=True)
class GainReport:
    """The hosts that the federation named first, with the latest first.

    `lowered` counts the incidents that are one step less severe because of other sites' vouches.
    """

    hosts: tuple[NamedHost, ...] = ()
    lowered: int = 0

    @property
    def summary(self) -> list[str]:
        """Sentences that hold only counts. A false alarm is reported as a cost, and not as a gain."""
        sentences = []
        for home, noun in ((True, "home host"), (False, "outside host")):
            named = [one for one in self.hosts if one.home == home and one.verdict != "false"]
            if only := [one for one in named if one.minutes_sooner is None]:
                what = f"{_counted(only, noun)} that this site's own detectors have not named"
                sentences.append(f"The federation named {what} ({_verdicts(only)}).")
            if sooner := [one for one in named if one.minutes_sooner]:
                minutes = sorted(one.minutes_sooner or 0 for one in sooner)
                span = f"{minutes[0]:,} to " if minutes[0] < minutes[-1] else ""
                what = f"{_counted(sooner, noun)} {span}{counted(minutes[-1], 'minute')} sooner"
                sentences.append(f"The federation named {what} than this site did ({_verdicts(sooner)}).")
        if false := [one for one in self.hosts if one.verdict == "false"]:
            sentences.append(f"The federation named {_counted(false, 'host')} that an analyst then cleared.")
        if self.lowered:
            sentences.append(
                f"Other sites' vouches lowered the main finding of {counted(self.lowered, 'incident')}."
            )
        return sentences or ["The federation has not yet named a host here before this site's own detectors."]


def read_gain(state: Path | str) -> GainReport:
    """Report on all the incidents that the state folder still holds."""
    if not (Path(state) / FILE_NAME).exists():
        return GainReport()
    with Store(state) as store:
        incidents = store.incidents(Filter(gained=True), limit=-1)
    named = (NamedHost.of(one, one.gain) for one in incidents if one.gain)
    # The site would have had the same alert within a minute, which is neither a gain nor a cost.
    hosts = [one for one in named if one.minutes_sooner != 0]
    return GainReport(
        tuple(sorted(hosts, key=lambda one: one.named, reverse=True)), sum(map(_is_lowered, incidents))
    )


def _is_lowered(incident: Incident) -> bool:
    return any(int(item.unvouched or 0) > int(incident.strongest) for item in incident.evidence)


def _counted(hosts: list[NamedHost], noun: str) -> str:
    return counted(len({(one.host, one.tenant) for one in hosts}), noun)


def _verdicts(hosts: list[NamedHost]) -> str:
    """Count the hosts by verdict.

    A host that was named several times is confirmed if any of those times was.
    """
    verdicts = {(one.host, one.tenant): one.verdict for one in sorted(hosts, key=lambda one: one.verdict)}
    counts = Counter(verdicts.values())
    return f"{counts['true']:,} confirmed, {counts['open']:,} without a verdict"
