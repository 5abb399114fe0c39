"""A site's checks of the coordinator's feed, and its opening of the feed's tokens."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import get_args

from fedids.core.records import require
from fedids.detection.peers.vouches import Vouch, Vouched
from fedids.intelligence.exchange.keys import HeldKey
from fedids.intelligence.exchange.listings import (
    FEWEST_WITNESSES,
    Family,
    Indicator,
    IndicatorFeed,
    VouchKind,
    expiry_of,
    hour_of,
)
from fedids.intelligence.exchange.messages import CLOCK_SKEW, MOST_TOKENS, MOST_VOUCHES, signed_statement
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.exchange.tokens import opening_of


def check_feed(
    feed: IndicatorFeed, key: HeldKey, federation: str, barred: Collection[str], now: float
) -> None:
    """Refuse the feed unless each indicator has the signed sightings of different members in
    good standing.
    """
    parties, backed = {party.name: party for party in key.members}, Counter[str]()
    for indicator in (*feed.indicators, *feed.vouched):
        sites = [witness.site for witness in indicator.witnesses]
        require(len(set(sites)) == len(sites), "an indicator counts one site twice")
        for witness in indicator.witnesses:
            site = witness.site
            backed[site] += 1
            require(site in parties, f"an indicator rests on {site}, which is not a member")
            require(site not in barred, f"an indicator rests on {site}, which is not in good standing")
            require(backed[site] <= MOST_TOKENS + MOST_VOUCHES, f"{site} backs more than a report can hold")
            require(
                witness.hour <= hour_of(now + 2 * CLOCK_SKEW), f"a sighting of {site}'s lies in the future"
            )
            said = signed_statement(
                federation, key.id, site, indicator.token, witness.family, witness.hour, witness.weak
            )
            parties[site].verify(witness.signature, said)
    for signed in feed.published:
        require(signed.sender in parties, f"{signed.sender} has published, and is not a member")
        require(signed.sender not in barred, f"{signed.sender} has published, and is not in good standing")
        signed.verify(parties[signed.sender], federation)


def listings_in(feed: IndicatorFeed, key: HeldKey, vouched: Vouched) -> dict[str, Indicator]:
    """Return the feed's listings by subject.

    Weak witnesses count only for a name that other sites do not vouch for. A TLS client that they vouch for
    is also used by ordinary software, and is left out.
    """
    names, clients = {one.name for one in vouched.services}, {one.client for one in vouched.services}
    listed = {}
    for subject, indicator in _opened(feed.indicators, key, vouched=False):
        takes_weak = subject.kind == "name" and subject.text not in names
        witnesses = tuple(one for one in indicator.witnesses if takes_weak or not one.weak)
        if len(witnesses) >= FEWEST_WITNESSES and not (subject.kind == "client" and subject.text in clients):
            listed[subject.canonical()] = Indicator(token=indicator.token, witnesses=witnesses)
    return listed


def services_in(feed: IndicatorFeed, key: HeldKey, site: str, needed: int) -> Vouched:
    """Return the subjects that `needed` other sites vouch for.

    This site's own vouch is not counted, since its detector already knows its own traffic.
    """
    services = []
    for subject, indicator in _opened(feed.vouched, key, vouched=True):
        others = [witness for witness in indicator.witnesses if witness.site != site]
        if len(others) >= needed:
            grounds = {
                vouch_kind: tuple(sorted(one.site for one in others if one.family == vouch_kind))
                for vouch_kind in get_args(VouchKind)
            }
            fields = {subject.kind: subject.text, "port": subject.port, "expires": expiry_of(others, needed)}
            services.append(Vouch.model_validate(fields | grounds))
    return Vouched(services=tuple(services))


def _opened(
    listings: Iterable[Indicator], key: HeldKey, *, vouched: bool
) -> Iterator[tuple[Subject, Indicator]]:
    """Yield each subject with the witnesses that prove that they know it, if there are enough of them."""
    families = get_args(VouchKind if vouched else Family)
    for indicator in listings:
        opening = opening_of(indicator, key)
        if opening and (subject := Subject.read(opening.subject, vouched=vouched)):
            proven = [one for one in opening.proven(indicator) if one.family in families]
            if len(proven) >= FEWEST_WITNESSES:
                witnesses = tuple(one.model_copy(update={"proof": None, "sealed": None}) for one in proven)
                yield subject, Indicator(token=indicator.token, witnesses=witnesses)
