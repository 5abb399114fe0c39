"""The coordinator's side of an exchange.

1. If the key is a day old or the members have changed, the next site in turn deals another.
2. Each site reports its last 24 hours. One that lacks the key is sent the deal first.
3. The reports of sites in good standing, within their limits, are joined into campaigns.
4. Each site whose list is out of date is sent the feed, with the signed sightings behind it.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from fedids.core.records import Name, Record, Refused, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned
from fedids.federation.coordinator import Coordinator
from fedids.federation.link import Answers
from fedids.intelligence import campaigns
from fedids.intelligence.campaigns import CAMPAIGNS_FILE, Campaign, Campaigns
from fedids.intelligence.files import load
from fedids.intelligence.messages import (
    KEY_SECONDS,
    MOST_TOKENS,
    MOST_TOKENS_A_KEY,
    AskSightings,
    DrawKey,
    Grant,
    IndicatorFeed,
    KeyDeal,
    KeyWanted,
    Publish,
    Sightings,
    Token,
    counts_at,
    testimony,
)
from fedids.ledger.entries import Head
from fedids.secagg.signed import Signed

SIGHTINGS_FILE = "sightings.json"
NOTICES_FILE = "notices.json"

_MOST_REPORT_BYTES = 1024 * MOST_TOKENS
# An exchange may run between two rounds, and a frozen site must not hold the training up for long.
_ANSWER_SECONDS = 30


class _Period(Versioned):
    """All that was said under one key. `tokens` are those that each site has spent its quota on."""

    deal: Signed
    failed: bool = False
    reports: dict[Name, Sightings] = Field(default_factory=dict)
    tokens: dict[Name, set[Token]] = Field(default_factory=dict)


class _Notices(Versioned):
    sites: dict[Name, str] = Field(default_factory=dict)


def read_notices(folder: Path | str) -> dict[str, str]:
    """What went wrong with each site in the last exchange, if anything did."""
    return (load(Path(folder) / NOTICES_FILE, _Notices) or _Notices()).sites


def exchange(
    coordinator: Coordinator, folder: Path, present: Collection[str] | None = None, now: float | None = None
) -> list[Campaign]:
    """One exchange with the members that are `present`, or all. An absent site's last report counts."""
    now, members = time.time() if now is None else now, coordinator.chain.members.sites
    head, notices = Head.from_bytes(coordinator.ledger.head), dict[str, str]()
    sites = [site for site in members if present is None or site in present]
    period = load(folder / SIGHTINGS_FILE, _Period)
    if period is None or _is_spent(period, head, now):
        dealers = _in_turn([site for site in sites if site not in head.barred], period)
        period = _new_period(coordinator, dealers, head, now, notices)
    if period is not None:
        _run(coordinator, folder, period, sites, head, now, notices)
    write_file(folder / NOTICES_FILE, _Notices(sites=dict(sorted(notices.items()))).to_bytes())
    return campaigns.read_campaigns(folder)


def _run(
    coordinator: Coordinator,
    folder: Path,
    period: _Period,
    sites: list[str],
    head: Head,
    now: float,
    notices: dict[str, str],
) -> None:
    key = period.deal.read(KeyDeal).key
    answers, failed = _collect(coordinator, period.deal, sites)
    reports = _read_reports(coordinator, answers, key)
    notices |= {site: f"its report was not taken: {no.reason}" for site, no in answers.refusals.items()}
    for site, report in reports.items():
        period.reports[site] = _within_quota(report, period.tokens.setdefault(site, set()))
        if cut := len(report.sightings) - len(period.reports[site].sightings):
            notices[site] = (
                f"rate-limited: past {MOST_TOKENS_A_KEY:,} addresses under one key; sightings dropped: {cut}"
            )
    notices |= dict.fromkeys(head.barred, "its sightings do not count: it is not in good standing")
    write_file(folder / SIGHTINGS_FILE, period.model_copy(update={"failed": failed}).to_bytes(), private=True)

    counted = {
        site: _fresh(report, now) for site, report in period.reports.items() if site not in head.barred
    }
    joined = campaigns.join(counted)
    _record(folder, campaigns.campaigns_of(counted, joined, key), now)
    feed = IndicatorFeed(key=key, indicators=campaigns.indicators_of(joined))
    # A site whose report was refused is still warned.
    holds, digest = {site: report.holds for site, report in reports.items()}, feed.digest
    behind = [site for site in (*reports, *answers.refusals) if holds.get(site) != digest]
    taken = _ask(
        coordinator,
        {site: Publish(credential=coordinator.credential(site), feed=feed) for site in behind},
    )
    for site, refusal in taken.refusals.items():
        notices.setdefault(site, f"it refused the indicators: {refusal.reason}")


def _ask(coordinator: Coordinator, requests: Mapping[str, Record]) -> Answers:
    link = coordinator.link
    return link.exchange({site: link.request(site, body) for site, body in requests.items()}, _ANSWER_SECONDS)


def _is_spent(period: _Period, head: Head, now: float) -> bool:
    deal = period.deal.read(KeyDeal)
    return period.failed or deal.members != head.members or not 0 <= now - deal.made < KEY_SECONDS


def _in_turn(sites: Iterable[str], last: _Period | None) -> list[str]:
    dealer = last.deal.sender if last else ""
    return sorted(sites, key=lambda site: (site <= dealer, site))


def _new_period(
    coordinator: Coordinator, dealers: Iterable[str], head: Head, now: float, notices: dict[str, str]
) -> _Period | None:
    parties = coordinator.chain.members.sites
    for dealer in dealers:
        request = DrawKey(
            credential=coordinator.credential(dealer), members=tuple(parties.values()), made=int(now)
        )
        answers = _ask(coordinator, {dealer: request})
        deal = answers.of(KeyDeal).get(dealer)
        if deal and (deal.members, deal.made, deal.sealed.keys()) == (
            head.members,
            request.made,
            parties.keys(),
        ):
            return _Period(deal=answers.messages[dealer].signed)
        if refusal := answers.refusals.get(dealer):
            notices[dealer] = f"it dealt no key: {refusal.reason}"
    return None


def _collect(coordinator: Coordinator, deal: Signed, sites: Iterable[str]) -> tuple[Answers, bool]:
    """The sites' answers, and whether the deal has failed.

    It takes most of the sites to fail it: one alone could otherwise force new keys, and new quotas with them.
    """
    key = deal.read(KeyDeal).key

    def ask(names: Iterable[str], grant: Grant | None) -> Answers:
        return _ask(
            coordinator,
            {
                site: AskSightings(credential=coordinator.credential(site), key=key, grant=grant)
                for site in names
            },
        )

    answers = ask(sites, None)
    granted = ask(
        answers.of(KeyWanted), Grant(deal=deal, members=tuple(coordinator.chain.members.sites.values()))
    )
    answers.update(granted)
    return answers, len(granted.refusals) > max(len(answers.messages), 1)


def _read_reports(coordinator: Coordinator, answers: Answers, key: str) -> dict[str, Sightings]:
    """The reports that pass every check. The others join the refusals."""
    reports = {}
    for site, message in list(answers.messages.items()):
        if message.signed.kind == KeyWanted.__name__:
            continue
        try:
            require(len(message.signed.body) <= _MOST_REPORT_BYTES, "rate-limited: the report is too long")
            report, party = message.signed.read(Sightings), coordinator.chain.members.keys_of(site)
            require(
                len(report.sightings) <= MOST_TOKENS, f"rate-limited: it has over {MOST_TOKENS} sightings"
            )
            require(report.key == key, "it is under another key")
            # One bad signature in a feed would make every site refuse all of it.
            for seen in report.sightings:
                said = testimony(coordinator.charter.id, key, site, seen.token, seen.family, max(seen.flows))
                party.verify(seen.signature, said)
            reports[site] = report
        except Refused as error:
            answers.refuse(site, error)
    return reports


def _within_quota(report: Sightings, spent: set[str]) -> Sightings:
    """Otherwise a site could try address after address, to list or learn what one other site has seen."""
    for sighting in report.sightings:
        if len(spent) < MOST_TOKENS_A_KEY:
            spent.add(sighting.token)
    return report.model_copy(update={"sightings": tuple(s for s in report.sightings if s.token in spent)})


def _fresh(report: Sightings, now: float) -> Sightings:
    """The report without what has aged out since, or lies in the future."""

    def counted(flows: Mapping[int, int]) -> dict[int, int]:
        return {hour: count for hour, count in flows.items() if counts_at(now, hour)}

    sightings = tuple(
        sighting.model_copy(update={"flows": counted(sighting.flows)})
        for sighting in report.sightings
        if counts_at(now, max(sighting.flows))
    )
    unattributed = {family: counted(flows) for family, flows in report.unattributed.items()}
    return report.model_copy(update={"sightings": sightings, "unattributed": unattributed})


def _record(folder: Path, current: list[Campaign], now: float) -> None:
    earlier = (load(folder / CAMPAIGNS_FILE, Campaigns) or Campaigns()).campaigns
    kept = campaigns.carried_on(earlier, current, datetime.fromtimestamp(now, UTC))
    write_file(folder / CAMPAIGNS_FILE, Campaigns(campaigns=tuple(kept)).to_bytes())
