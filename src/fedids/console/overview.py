"""The latest training and its sites, as a ledger records them. Nothing here checks a signature."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from fedids.core.records import Refused
from fedids.federation.history import Measures, RoundRecord, record_of
from fedids.ledger.charter import Charter
from fedids.ledger.entries import Founding, Head, Membership, Opening, Outcome
from fedids.ledger.store import BlockStore


@dataclass(frozen=True)
class SiteStanding:
    """`state` is what became of it in the last round, and `reason` why it was last left out."""

    name: str
    state: str
    trust: float | None
    accepted: int
    excluded: int
    reason: str | None
    spent: float | None


@dataclass(frozen=True)
class Overview:
    charter: Charter
    head: Head
    opening: Opening | None
    rounds: Sequence[RoundRecord]
    sites: Sequence[SiteStanding]


def read_overview(ledger: Path) -> Overview | None:
    """None until the federation is founded."""
    if not ledger.is_file():
        return None
    with closing(BlockStore(ledger, writable=False)) as store:
        checkpoint = store.note(store.agreed() - 1)
    return _overview(ledger, checkpoint) if checkpoint else None


def charter_of(store: BlockStore) -> Charter:
    return Founding.from_bytes(_entry(store, 0)).charter


# A live page asks every few seconds, and the answer changes only with the latest checkpoint.
@lru_cache(maxsize=1)
def _overview(ledger: Path, _checkpoint: str) -> Overview:
    with closing(BlockStore(ledger, writable=False)) as store:
        founding = Founding.from_bytes(_entry(store, 0))
        revoked = {party.name: False for party in founding.sites}
        latest: list[tuple[Head, str, str | None]] = []
        for content, outcome, measures in store.outcomes():
            head = Head.from_bytes(content)
            if head.kind == "Membership":
                change = Membership.from_bytes(_entry(store, head.number))
                revoked[change.party.name] = change.action == "revoke"
            elif head.kind == "Opening":
                latest.clear()
            latest.append((head, outcome, measures))
        first = latest[0][0]
        opening = Opening.from_bytes(_entry(store, first.number)) if first.kind == "Opening" else None

    rounds, spent = [], dict[str, float]()
    for head, outcome, measures in latest:
        concluded = Outcome.from_bytes(outcome)
        spent |= concluded.spent or {}
        if concluded.summary and concluded.summary.round:
            rounds.append(record_of(head.training, concluded.summary, Measures.from_bytes(measures or "{}")))
    return Overview(founding.charter, latest[-1][0], opening, rounds, _standings(revoked, rounds, spent))


def _standings(
    revoked: Mapping[str, bool], rounds: Sequence[RoundRecord], spent: Mapping[str, float]
) -> list[SiteStanding]:
    """The sites that need a look come first."""
    accepted = Counter(site for record in rounds for site in record.accepted)
    left_out = [(site, record.round, why) for record in rounds for site, why in reasons_in(record).items()]
    excluded = Counter(site for site, _, _ in left_out)
    reasons = {site: f"Round {number}: {why}" for site, number, why in left_out}
    trust = {site: value for record in rounds for site, value in record.trust.items()}
    states = dict.fromkeys(revoked, "waiting")
    if rounds:
        last = rounds[-1]
        states = dict.fromkeys(revoked, "round void" if last.void else "absent")
        states |= dict.fromkeys(last.accepted, "accepted") | dict.fromkeys(reasons_in(last), "excluded")
    states |= {site: "revoked" for site in revoked if revoked[site]}
    standings = (
        SiteStanding(s, states[s], trust.get(s), accepted[s], excluded[s], reasons.get(s), spent.get(s))
        for s in revoked
    )
    return sorted(standings, key=lambda site: (site.state != "excluded", site.state == "accepted", site.name))


def reasons_in(record: RoundRecord) -> dict[str, str]:
    return {**record.refused, **record.excluded}


def _entry(store: BlockStore, number: int) -> bytes:
    if block := store.block(number):
        return block.entry
    raise Refused(f"block {number} of {store.path} is missing. Run `fedids ledger verify` on its folder.")
