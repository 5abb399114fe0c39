"""The coordinator's side of an exchange.

1. If the members' key is a day old or the members have changed, the next site in turn deals another.
2. Each site blinds the subjects that it has no token for. One that lacks the key is sent it.
3. The keepers evaluate those, and each site then reports its last 24 hours as tokens.
4. The reports of sites in good standing are joined into campaigns and listings.
5. The witnesses of a new listing seal what it stands for to the members.
6. Each site whose list is out of date is sent the feed, with the signed sightings behind it, and the
   sealed lists of indicators that sites have published on their word alone.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from pydantic import Field

from fedids.core.records import Name, Record, Refused, digest, join, require
from fedids.core.storage import write_file
from fedids.core.times import utc
from fedids.core.versioned import Versioned, read_if_present
from fedids.federation.coordinator import Coordinator
from fedids.federation.link import Answers
from fedids.intelligence.exchange import campaigns
from fedids.intelligence.exchange.campaigns import CAMPAIGNS_FILE, Campaign, Campaigns
from fedids.intelligence.exchange.committee import Committee
from fedids.intelligence.exchange.listings import (
    MOST_LIST_BYTES,
    Indicator,
    IndicatorFeed,
    Sealed,
    SealedList,
    Token,
    Witness,
)
from fedids.intelligence.exchange.messages import (
    ANSWER_SECONDS,
    FEWEST_KEEPERS,
    KEY_SECONDS,
    MOST_TOKENS,
    OVER_QUOTA,
    AskBlinded,
    AskSeals,
    AskSightings,
    Blinded,
    DrawKey,
    Grant,
    KeyDeal,
    KeyWanted,
    Point,
    Publish,
    Seals,
    Sightings,
    counts_at,
    day_of,
    signed_statement,
)
from fedids.ledger.entries import Head
from fedids.secagg.signed import Signed

SIGHTINGS_FILE = "sightings.json"
NOTICES_FILE = "notices.json"

_MOST_REPORT_BYTES = 1024 * MOST_TOKENS + 2 * MOST_LIST_BYTES


class _Period(Versioned):
    """Everything that sites have reported under one members' key, with tokens made by these `keepers`.

    `sealed` has each site's sealed subjects. `failed` says that most sites refused the key.
    """

    version: int = 3
    deal: Signed
    failed: bool = False
    keepers: dict[Name, Point] = Field(default_factory=dict)
    reports: dict[Name, Sightings] = Field(default_factory=dict)
    sealed: dict[Name, dict[Token, Sealed]] = Field(default_factory=dict)
    tokens: object = Field(default=None, exclude=True)  # format version 1 kept the quota here


class _Notices(Versioned):
    sites: dict[Name, str] = Field(default_factory=dict)


def read_notices(folder: Path | str) -> dict[str, str]:
    """Return what went wrong with each site or keeper in the last exchange, if anything did."""
    return (read_if_present(Path(folder) / NOTICES_FILE, _Notices) or _Notices()).sites


def exchange(
    coordinator: Coordinator, folder: Path, present: Collection[str] | None = None, now: float | None = None
) -> list[Campaign]:
    """Run one exchange with the members that are `present`, or with all.

    An absent site's last report counts.
    """
    now, members = time.time() if now is None else now, coordinator.chain.members.sites
    head, notices = Head.from_bytes(coordinator.ledger.head), dict[str, str]()
    sites = [site for site in members if present is None or site in present]
    period = read_if_present(folder / SIGHTINGS_FILE, _Period)
    if period is None or _has_expired(period, head, now):
        dealers = _dealer_order([site for site in sites if site not in head.barred], period)
        period = _new_period(coordinator, dealers, period, head, now, notices)
    try:
        if period is not None:
            _run(coordinator, folder, period, sites, head, now, notices)
    finally:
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
    """Run the exchange under a valid key. The steps are those in the module's docstring."""
    # Steps 2 and 3: collect the reports. Another committee gives other tokens, so older reports are dropped.
    deal = period.deal.read(KeyDeal)
    committee = Committee(coordinator, day_of(deal.made), period.keepers, notices)
    answers, failed = _collect(coordinator, period.deal, committee, sites, notices)
    committee.check()
    if committee.keys != period.keepers:
        period = _Period(deal=period.deal, keepers=committee.keys)
    period = period.updated(failed=failed)
    reports = _read_reports(coordinator, answers, deal.key)
    period.reports.update(reports)
    notices |= {site: f"its report was not taken: {no.reason}" for site, no in answers.refusals.items()}
    notices |= dict.fromkeys(head.barred, "its sightings do not count: it is not in good standing")
    counted = {
        site: _current_part(report, now) for site, report in period.reports.items() if site not in head.barred
    }
    # Step 5 works on a first join of the reports, and step 4 then repeats the join with the seals.
    _gather_seals(coordinator, period, _feed_of(counted, period), reports)
    write_file(folder / SIGHTINGS_FILE, period.to_bytes(), private=True)

    feed = _feed_of(counted, period)
    tokens = digest(join([deal.key.encode(), *sorted(period.keepers.values())]))
    current = campaigns.campaigns_of(counted, campaigns.join(counted), feed.indicators, tokens)
    _store_campaigns(folder, current, counted, tokens, now)
    # Step 6: send the feed. A site whose report was refused still gets it.
    holds, latest = {site: report.holds for site, report in reports.items()}, feed.digest
    behind = [site for site in (*reports, *answers.refusals) if holds.get(site) != latest]
    taken = _ask(
        coordinator,
        {site: Publish(credential=coordinator.credential(site), feed=feed) for site in behind},
    )
    for site, refusal in taken.refusals.items():
        notices.setdefault(site, f"it refused the indicators: {refusal.reason}")


def _feed_of(reports: Mapping[str, Sightings], period: _Period) -> IndicatorFeed:
    attacks, vouches = defaultdict[str, list[Witness]](list), defaultdict[str, list[Witness]](list)
    for site, report in reports.items():
        sealed = period.sealed.get(site, {})
        seen = {sighting.token: sighting.witness(site) for sighting in report.sightings}
        for witnessed, said in ((attacks, seen), (vouches, report.vouches)):
            for token, witness in said.items():
                witnessed[token].append(witness.model_copy(update={"sealed": sealed.get(token)}))
    key = period.deal.read(KeyDeal).key
    return IndicatorFeed(
        key=key,
        indicators=campaigns.indicators_of(attacks),
        vouched=campaigns.indicators_of(vouches),
        published=tuple(report.published for _, report in sorted(reports.items()) if report.published),
    )


def _gather_seals(
    coordinator: Coordinator, period: _Period, feed: IndicatorFeed, sites: Iterable[str]
) -> None:
    """Ask every witness to seal its new listings, since only the members can tell whether a seal is valid."""

    def unsealed(listings: Iterable[Indicator], site: str) -> tuple[Indicator, ...]:
        return tuple(one for one in listings if any(w.site == site and not w.sealed for w in one.witnesses))

    requests = {}
    for site in sites:
        indicators, vouched = unsealed(feed.indicators, site), unsealed(feed.vouched, site)
        if indicators or vouched:
            wanted = IndicatorFeed(key=feed.key, indicators=indicators, vouched=vouched)
            requests[site] = AskSeals(credential=coordinator.credential(site), feed=wanted)
    for site, seals in _ask(coordinator, requests).of(Seals).items():
        sealed = period.sealed.get(site, {}) | seals.sealed
        report = period.reports[site]
        tokens = {*report.vouches, *(sighting.token for sighting in report.sightings)}
        period.sealed[site] = {token: sealed[token] for token in tokens & sealed.keys()}


def _ask(coordinator: Coordinator, requests: Mapping[str, Record]) -> Answers:
    link = coordinator.link
    return link.exchange({site: link.request(site, body) for site, body in requests.items()}, ANSWER_SECONDS)


def _has_expired(period: _Period, head: Head, now: float) -> bool:
    deal = period.deal.read(KeyDeal)
    return period.failed or deal.members != head.members or not 0 <= now - deal.made < KEY_SECONDS


def _dealer_order(sites: Iterable[str], last: _Period | None) -> list[str]:
    """Order the sites as dealers of the next key, starting after the site that dealt the last one."""
    dealer = last.deal.sender if last else ""
    return sorted(sites, key=lambda site: (site <= dealer, site))


def _new_period(
    coordinator: Coordinator,
    dealers: Iterable[str],
    last: _Period | None,
    head: Head,
    now: float,
    notices: dict[str, str],
) -> _Period | None:
    parties = coordinator.chain.members.sites
    keepers = last.keepers if last and day_of(last.deal.read(KeyDeal).made) == day_of(now) else {}
    for dealer in dealers:
        request = DrawKey(
            credential=coordinator.credential(dealer), members=tuple(parties.values()), made=int(now)
        )
        answers = _ask(coordinator, {dealer: request})
        deal = answers.of(KeyDeal).get(dealer)
        expected = head.members, request.made, parties.keys()
        if deal and (deal.members, deal.made, deal.sealed.keys()) == expected:
            return _Period(deal=answers.messages[dealer].signed, keepers=keepers)
        if refusal := answers.refusals.get(dealer):
            notices[dealer] = f"it dealt no key: {refusal.reason}"
    return None


def _collect(
    coordinator: Coordinator,
    deal: Signed,
    committee: Committee,
    sites: Iterable[str],
    notices: dict[str, str],
) -> tuple[Answers, bool]:
    """Return the sites' reports, and whether the key has failed.

    A key fails only if most sites refuse it, and never because of one site.
    """
    key = deal.read(KeyDeal).key

    def ask(kind: type[Record], fields: Mapping[str, Mapping[str, object]]) -> Answers:
        common = {"key": key, "keepers": committee.keys}
        requests = {
            site: kind.model_validate({"credential": coordinator.credential(site), **common, **own})
            for site, own in fields.items()
        }
        return _ask(coordinator, requests if len(committee.keys) >= FEWEST_KEEPERS else {})

    answers = ask(AskBlinded, {site: {} for site in sites})
    grant = Grant(deal=deal, members=tuple(coordinator.chain.members.sites.values()))
    granted = ask(AskBlinded, {site: {"grant": grant} for site in answers.of(KeyWanted)})
    answers.update(granted)
    failed, blinded = len(granted.refusals) > max(len(answers.messages), 1), answers.of(Blinded)
    for site, one in blinded.items():
        if one.withheld:
            notices[site] = f"{OVER_QUOTA}; left out: {one.withheld}"
    given = committee.evaluate(
        {site: answers.messages[site].signed for site in blinded if blinded[site].points}
    )
    reports = ask(AskSightings, {site: {"evaluations": given.get(site, ())} for site in blinded})
    return Answers(reports.messages, answers.refusals | reports.refusals), failed


def _read_reports(coordinator: Coordinator, answers: Answers, key: str) -> dict[str, Sightings]:
    """Return the reports that pass every check. The others are added to the refusals in `answers`."""
    reports = {}
    for site, message in list(answers.messages.items()):
        try:
            require(len(message.signed.body) <= _MOST_REPORT_BYTES, "rate-limited: the report is too long")
            report, party = message.signed.read(Sightings), coordinator.chain.members.keys_of(site)
            require(
                len(report.sightings) <= MOST_TOKENS, f"rate-limited: it has over {MOST_TOKENS} sightings"
            )
            require(report.key == key, "it is under another key")
            # One bad signature in a feed would make every site refuse all of it.
            seen = [(sighting.token, sighting.witness(site)) for sighting in report.sightings]
            for token, witness in (*seen, *report.vouches.items()):
                require(witness.site == site, "it speaks for another site")
                said = signed_statement(
                    coordinator.charter.id, key, site, token, witness.family, witness.hour, witness.weak
                )
                party.verify(witness.signature, said)
            if report.published:
                report.published.verify(party, coordinator.charter.id)
                report.published.read(SealedList)
            reports[site] = report
        except Refused as error:
            answers.refuse(site, error)
    return reports


def _current_part(report: Sightings, now: float) -> Sightings:
    """Return the report without the sightings that have since expired, or that lie in the future."""

    def counted(flows: Mapping[int, int]) -> dict[int, int]:
        return {hour: count for hour, count in flows.items() if counts_at(now, hour)}

    sightings = tuple(
        sighting.model_copy(update={"flows": counted(sighting.flows)})
        for sighting in report.sightings
        if counts_at(now, max(sighting.flows))
    )
    unattributed = {family: counted(flows) for family, flows in report.unattributed.items()}
    vouches = {token: witness for token, witness in report.vouches.items() if counts_at(now, witness.hour)}
    return report.model_copy(
        update={"sightings": sightings, "unattributed": unattributed, "vouches": vouches}
    )


def _store_campaigns(
    folder: Path, current: list[Campaign], reports: Mapping[str, Sightings], key: str, now: float
) -> None:
    earlier = (read_if_present(folder / CAMPAIGNS_FILE, Campaigns) or Campaigns()).campaigns
    kept = campaigns.merge_with_stored(earlier, current, utc(now))
    kept = [campaigns.with_withdrawals(one, reports, key, now) for one in kept]
    write_file(folder / CAMPAIGNS_FILE, Campaigns(campaigns=tuple(kept)).to_bytes())
