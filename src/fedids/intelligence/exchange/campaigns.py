"""Finds campaigns in the sites' reports: one token at several sites, or one family surging at several at
once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import Field

from fedids.core.records import Digest, Name, Record
from fedids.core.times import utc
from fedids.core.versioned import Versioned, read_if_present
from fedids.detection.incidents.families import KINDS
from fedids.intelligence.exchange.listings import (
    FEWEST_WITNESSES,
    MOST_INDICATORS,
    MOST_WITNESSES,
    WINDOW_HOURS,
    Family,
    Indicator,
    Token,
    Witness,
    expiry_of,
    hour_of,
    moment_of,
)
from fedids.intelligence.exchange.messages import Sighting, Sightings, counts_at
from fedids.intelligence.exchange.subjects import SubjectKind

CAMPAIGNS_FILE = "campaigns.json"

# A site surges in an hour with this many flows of a family, and this many times its other hours' mean.
_SURGE_FLOWS, _SURGE_RATIO = 100, 5
# Among many sites a few surge in any hour by chance, so a campaign takes a share of them too.
_SURGE_SITES, _SURGE_SHARE = 3, 0.1
_KEPT = timedelta(days=30)
_MOST_KEPT = 5000
_HOW = {"address": "from one outside address", "name": "with one name", "client": "with one TLS client"}

Joined = Mapping[str, Mapping[str, Sighting]]  # by token, then by site


class Campaign(Record):
    """An attack that several sites have seen.

    `sites` has each site's number of flows. `first` and `last` are the whole hours around those flows, and
    `spans` has the same for each site, except in format version 1. `token` stands for a subject of this
    `kind`, and is None for a surge. The `withdrawn` sites have since taken their reports back, as after a
    false verdict.
    """

    families: tuple[Family, ...]
    sites: dict[Name, int]
    first: datetime
    last: datetime
    token: Token | None = None
    key: Digest | None = None
    listed_until: datetime | None = None
    spans: dict[Name, tuple[datetime, datetime]] = Field(default_factory=dict)
    kind: SubjectKind = "address"
    withdrawn: tuple[Name, ...] = ()

    @property
    def flows(self) -> int:
        return sum(self.sites.values())

    @property
    def title(self) -> str:
        what = " and ".join(KINDS[family].title.lower() for family in self.families)
        how = _HOW[self.kind] if self.token else "surging"
        title = f"{what.capitalize()} {how} at {len(self.sites)} sites"
        return f"{title}, withdrawn by {len(self.withdrawn)}" if self.withdrawn else title


class Campaigns(Versioned):
    version: int = 4
    campaigns: tuple[Campaign, ...] = ()


def read_campaigns(folder: Path | str) -> list[Campaign]:
    """Return the last month's campaigns from a coordinator's folder, with the latest first."""
    now, stored = datetime.now(UTC), read_if_present(Path(folder) / CAMPAIGNS_FILE, Campaigns) or Campaigns()
    return [_unlisted(one) if (one.listed_until or now) < now else one for one in stored.campaigns]


def last_compared(folder: Path) -> datetime | None:
    """Return when the coordinator last compared the sites' sightings, if it ever has."""
    path = folder / CAMPAIGNS_FILE
    return utc(path.stat().st_mtime) if path.exists() else None


def join(reports: Mapping[str, Sightings]) -> Joined:
    """Group the sightings by token and site, for the tokens that enough sites have seen."""
    by_token: dict[str, dict[str, Sighting]] = defaultdict(dict)
    for site, report in sorted(reports.items()):
        for sighting in report.sightings:
            by_token[sighting.token][site] = sighting
    return {token: seen for token, seen in by_token.items() if len(seen) >= FEWEST_WITNESSES}


def indicators_of(witnessed: Mapping[str, Sequence[Witness]]) -> tuple[Indicator, ...]:
    """Return an indicator for each token with enough witnesses, keeping its strongest and latest ones.

    If there are too many tokens, those with the most witnesses are kept.
    """
    tokens = [token for token, witnesses in witnessed.items() if len(witnesses) >= FEWEST_WITNESSES]
    tokens.sort(key=lambda token: (-len(witnessed[token]), token))
    latest = {
        token: sorted(witnessed[token], key=lambda one: (one.weak, -one.hour, one.site))[:MOST_WITNESSES]
        for token in tokens[:MOST_INDICATORS]
    }
    return tuple(Indicator(token=token, witnesses=tuple(witnesses)) for token, witnesses in latest.items())


def campaigns_of(
    reports: Mapping[str, Sightings], joined: Joined, listed: Iterable[Indicator], key: str
) -> list[Campaign]:
    """Return the campaigns in these reports. `key` is any digest that changes when the tokens do."""
    expiries = {indicator.token: expiry_of(indicator.witnesses) for indicator in listed}
    campaigns = []
    for token, seen in joined.items():
        first, last = _span([hour for sighting in seen.values() for hour in sighting.flows])
        campaigns.append(
            Campaign(
                families=tuple(sorted({sighting.family for sighting in seen.values()})),
                sites={site: sum(sighting.flows.values()) for site, sighting in seen.items()},
                first=first,
                last=last,
                token=token,
                key=key,
                listed_until=expiries.get(token),
                spans={site: _span(sighting.flows) for site, sighting in seen.items()},
                kind=Counter(sighting.kind for sighting in seen.values()).most_common(1)[0][0],
            )
        )
    return [*campaigns, *_surges(reports, joined)]


def _surges(reports: Mapping[str, Sightings], joined: Joined) -> Iterator[Campaign]:
    peaks: dict[Family, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for site, report in sorted(reports.items()):
        for family, flows in _unexplained(report, joined).items():
            for hour, count in flows.items():
                if count >= max(_SURGE_FLOWS, _SURGE_RATIO * (flows.total() - count) / (WINDOW_HOURS - 1)):
                    peaks[family][hour][site] = count
    needed = max(_SURGE_SITES, math.ceil(_SURGE_SHARE * len(reports)))
    for family, by_hour in sorted(peaks.items()):
        # Neighbouring hours count together, since an attack may straddle the full hour.
        pairs = ([hour for hour in (start, start + 1) if hour in by_hour] for start in by_hour)
        busy = {hour for pair in pairs if len(_added(by_hour[h] for h in pair)) >= needed for hour in pair}
        for run in _runs(sorted(busy)):
            sites = dict(sorted(_added(by_hour[hour] for hour in run).items()))
            spans = {site: _span([hour for hour in run if site in by_hour[hour]]) for site in sites}
            first, last = _span(run)
            yield Campaign(families=(family,), sites=sites, first=first, last=last, spans=spans)


def _span(hours: Collection[int]) -> tuple[datetime, datetime]:
    return moment_of(min(hours)), moment_of(max(hours) + 1)


def _unexplained(report: Sightings, joined: Joined) -> dict[Family, Counter[int]]:
    """Return a site's flows by family and hour, without those of any token that is a campaign of its own."""
    flows: dict[Family, Counter[int]] = defaultdict(Counter)
    for family, by_hour in report.unattributed.items():
        flows[family].update(by_hour)
    for sighting in report.sightings:
        if sighting.token not in joined and sighting.kind == "address":
            flows[sighting.family].update(sighting.flows)
    return flows


def _added(counts: Iterable[Counter[str]]) -> Counter[str]:
    return sum(counts, Counter())


def _runs(hours: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for hour in hours:
        if not runs or hour > runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(hour)
    return runs


def merge_with_stored(
    earlier: Sequence[Campaign], current: Sequence[Campaign], now: datetime
) -> list[Campaign]:
    """Merge the current campaigns with the stored ones.

    A current campaign gets back the hours that have left the reports' window. One that has ended is kept for
    a month.
    """
    left = dict(enumerate(earlier))
    by_token = {one.token: number for number, one in left.items() if one.token}
    # A change of keepers can leave an exchange without any token, so a campaign that is unlisted may return.
    window = now - timedelta(hours=WINDOW_HOURS)
    open_ended = [n for n, one in left.items() if one.token is None or one.listed_until or one.last > window]
    campaigns = []
    for campaign in current:
        number = by_token.get(campaign.token or "")
        if number is None:
            alike = (n for n in open_ended if n in left and _may_continue(left[n], campaign))
            number = min(alike, key=lambda n: _distance(left[n], campaign), default=None)
        campaigns.append(campaign if number not in left else _merged(left.pop(number), campaign))
    campaigns += (_unlisted(one) for one in left.values() if one.last > now - _KEPT)
    campaigns.sort(key=lambda one: (one.last, len(one.sites), one.flows), reverse=True)
    return campaigns[:_MOST_KEPT]


def with_withdrawals(campaign: Campaign, reports: Mapping[str, Sightings], key: str, now: float) -> Campaign:
    """Mark as withdrawn the sites whose reports still cover the campaign's hours, but no longer show it."""
    withdrawn = set(campaign.withdrawn)
    for site, (first, last) in campaign.spans.items():
        hours = range(hour_of(first.timestamp()), hour_of(last.timestamp()))
        report = reports.get(site)
        # Under another key the same subject has another token, so the reports cannot be compared.
        if not report or campaign.key not in (None, key):
            continue
        if campaign.token:
            is_known = counts_at(now, hours[-1])
            is_reported = any(one.token == campaign.token for one in report.sightings)
        else:
            family, is_known = campaign.families[0], counts_at(now, hours[0])
            counts = [one.flows for one in report.sightings if one.family == family]
            counts.append(report.unattributed.get(family, {}))
            is_reported = sum(flows.get(hour, 0) for flows in counts for hour in hours) >= _SURGE_FLOWS
        if is_reported:
            withdrawn.discard(site)
        elif is_known:
            withdrawn.add(site)
    return campaign.model_copy(update={"withdrawn": tuple(sorted(withdrawn))})


def _may_continue(old: Campaign, new: Campaign) -> bool:
    """Return whether `new` may be `old` under another token. A new key changes every token."""
    return (
        (old.token is None, old.kind) == (new.token is None, new.kind)
        and (old.key != new.key or old.token is None)
        and old.first <= new.first < old.last
        and set(new.families) <= set(old.families)
        and len(old.sites.keys() & new.sites.keys()) >= FEWEST_WITNESSES
    )


def _distance(old: Campaign, new: Campaign) -> int:
    return sum(abs(flows - old.sites.get(site, 0)) for site, flows in new.sites.items())


def _merged(old: Campaign, new: Campaign) -> Campaign:
    spans = dict(old.spans)
    for site, span in new.spans.items():
        times = (*span, *spans.get(site, ()))
        spans[site] = min(times), max(times)
    return new.model_copy(
        update={
            "families": tuple(sorted({*old.families, *new.families})),
            "sites": dict(sorted((Counter(old.sites) | Counter(new.sites)).items())),
            "first": min(old.first, new.first),
            "last": max(old.last, new.last),
            "spans": spans,
            "withdrawn": tuple(site for site in old.withdrawn if site not in new.sites),
        }
    )


def _unlisted(campaign: Campaign) -> Campaign:
    return campaign.model_copy(update={"listed_until": None})
