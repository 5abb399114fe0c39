"""The screening contract: verdicts on updates from their sketches alone, and each site's trust.

An update that fails a check is excluded, and its site loses trust. A site with too little is barred: it goes
on sending updates, which are checked but not summed, until enough of them have passed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import Field, JsonValue, TypeAdapter

from fedids.core.records import Record
from fedids.defence.checks import CHECKS, Conduct, Peers, Screening, first_impression
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.secagg.readings import Reading, Sketch, read

__all__ = ["Screened", "Screening", "Standing", "Verdict", "screen"]

Standing = dict[str, JsonValue]

_BARRED_BELOW, _READMITTED_AT = 0.2, 0.6
_RECOVERY = 0.1  # for each update that passes, divided by the number of times that the site has been barred


class Verdict(Record):
    accepted: bool
    reason: str = ""
    trust: float = Field(default=1.0, ge=0, le=1)


@dataclass(frozen=True)
class Screened:
    verdicts: Mapping[str, Verdict]  # one for each sketch
    standing: Standing  # what the next round's screening is given
    barred: frozenset[str] = frozenset()  # members not in good standing, whether or not they took part


@dataclass(frozen=True)
class _Memory:
    reset: int  # the round in which control variates last started afresh
    sites: dict[str, Conduct]


_STORED = TypeAdapter(_Memory)


def screen(
    settings: Screening, standing: Standing, plan: Plan, state: State, sketches: Mapping[str, Sketch]
) -> Screened:
    """Sketches arrive sorted by site, and within ring.SKETCH_LIMIT. A training starts with empty standing."""
    readings, reset = read(plan, state, sketches), int(state.resets[0])
    conduct = dict.fromkeys(readings, Conduct()) | _recall(standing, reset)
    good = {site: reading for site, reading in readings.items() if not conduct[site].barred_for} or readings
    counted = {site: past for site, past in conduct.items() if not past.barred_for}
    counted |= {site: conduct[site].after(reading) for site, reading in good.items()}
    peers = Peers(settings, plan.training, state.round, good, counted)

    verdicts = {}
    for site, reading in readings.items():
        now, reason = _judge(peers, reading, conduct[site])
        if now.likeness is None:
            now = first_impression(peers, reading, now)
        conduct[site] = replace(now, seen=state.round)
        verdicts[site] = Verdict(accepted=not reason, reason=reason, trust=now.trust)
    memory = _Memory(reset, dict(sorted(conduct.items())))
    barred = frozenset(site for site, past in conduct.items() if past.barred_for)
    return Screened(verdicts, _STORED.dump_python(memory, exclude_defaults=True), barred)


def _recall(standing: Standing, reset: int) -> dict[str, Conduct]:
    memory = _STORED.validate_python(standing) if standing else _Memory(reset, {})
    if memory.reset == reset:
        return memory.sites
    return {site: past if past.barred_for else past.afresh() for site, past in memory.sites.items()}


def _judge(peers: Peers, reading: Reading, conduct: Conduct) -> tuple[Conduct, str]:
    """The site's conduct from now on, and the reason for excluding its update, if there is one."""
    for name, check in CHECKS.items():
        if reason := check.objection(peers, reading, conduct):
            trust = round(conduct.trust * check.keeps, 3)
            if conduct.barred_for:
                return replace(conduct.failing(reading), trust=round(conduct.trust / 2, 3)), reason
            if trust < _BARRED_BELOW:
                barred = replace(conduct.afresh(), trust=trust, barred_for=name, bars=conduct.bars + 1)
                return barred.failing(reading), reason
            return replace(conduct, trust=trust), reason
    conduct = replace(conduct, trust=min(1.0, round(conduct.trust + _RECOVERY / max(1, conduct.bars), 3)))
    if not conduct.barred_for:
        return conduct.after(reading), ""
    if conduct.trust < _READMITTED_AT:
        return conduct.after(reading), "its update passes, but it has not yet earned back enough trust"
    return replace(conduct.afresh(), barred_for="").after(reading), ""
