"""What a model adds to the behaviours on a site's own logs: hosts named only or sooner, and false alarms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from fedids.core.text import counted, listed
from fedids.detection import wording
from fedids.detection.incidents.hosts import Host, ranked_hosts
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.severity import without_model

_LISTED = 3
_MINUTE = timedelta(minutes=1)


@dataclass(frozen=True)
class Gain:
    """What a shared model adds at one site."""

    only: Sequence[tuple[str, str]]
    """The hosts that only the model names, each with the title of its evidence."""
    sooner: Sequence[tuple[str, str, int]]
    """The hosts that the behaviours name too, each with its title and the least minutes that they lag by."""
    hosts_alone: int
    false_added: int | None = None
    """How many of the hosts in `only` are known to be clean, or None if none is and some are not judged."""
    false_saved: int | None = None
    trained_on_these: bool = True

    def sentences(self) -> list[str]:
        said = [f"Alone, the behaviours name {counted(self.hosts_alone, 'host')} in these logs."]
        if self.only:
            hosts = listed([f"{host} ({title.lower()})" for host, title in self.only], _LISTED)
            said.append(f"Only the shared model names {hosts}.")
        for host, _, minutes in self.sooner[:_LISTED]:
            said.append(f"The shared model names {host} at least {wording.span(minutes * 60)} sooner.")
        if more := len(self.sooner[_LISTED:]):
            said.append(f"It also names {counted(more, 'more host')} sooner.")
        if not (self.only or self.sooner):
            said.append("The shared model names no other host, and none sooner.")
        if self.only:
            unknown = "Nobody has judged whether those are false alarms."
            said.append(
                unknown
                if self.false_added is None
                else f"It adds {counted(self.false_added, 'false alarm')}."
            )
        if self.false_saved:
            said.append(f"It saves {counted(self.false_saved, 'false alarm')} of the model before it.")
        if self.sooner and self.trained_on_these:
            said.append("It also trained on these logs, so expect less on a new infection.")
        return said


def named_hosts(incidents: Iterable[Incident]) -> dict[tuple[str, str | None], Host]:
    """Return the hosts at medium severity or above, the most severe first, by address and tenant."""
    return {(host.address, host.tenant): host for host in ranked_hosts(incidents) if host.severity != "low"}


def gain_of(
    incidents: Sequence[Incident],
    infected: Mapping[str, bool],
    before: Sequence[Incident] | None = None,
) -> Gain:
    """Measure the gain in the incidents of a run with a shared model.

    `infected` has the answer for each host that labels or verdicts have judged. `before` is a run with the
    site's earlier model.
    """
    joined, alone = named_hosts(incidents), named_hosts(filter(None, map(without_model, incidents)))
    only = [(host.address, _title_of(host)) for key, host in joined.items() if key not in alone]
    sooner = [
        (host.address, _title_of(host), minutes)
        for key, host in joined.items()
        if key in alone and (minutes := _minutes_sooner(host))
    ]
    answers = [infected.get(address) for address, _ in only]
    added = None if None in answers and False not in answers else answers.count(False)
    no_longer = named_hosts(before or ()).keys() - joined.keys()
    saved = None if before is None else sum(infected.get(address) is False for address, _ in no_longer)
    return Gain(only, sooner, len(alone), added, saved)


def _title_of(host: Host) -> str:
    return max(host.timeline, key=lambda event: event.strength).title


def _minutes_sooner(host: Host) -> int:
    """Return how many minutes before the site's own detectors the model first named the host."""
    gains = sorted((one.gain for one in host.incidents if one.gain), key=lambda gain: gain.named)
    return (gains[0].own - gains[0].named) // _MINUTE if gains and gains[0].own else 0
