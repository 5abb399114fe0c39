"""The latest training and its sites, as far as a ledger's sound blocks record them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from fedids.core.records import Refused
from fedids.federation.history import Measures, RoundRecord, record_of
from fedids.ledger.contracts import read_entry
from fedids.ledger.entries import Founding, Head, Membership, Opening, Outcome
from fedids.ledger.store import BlockStore
from fedids.reports.integrity import Damage, Integrity, check, version_of, whole_block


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
    """It ends before any `integrity.damage`. `head` is the latest of the training, if there is any."""

    integrity: Integrity
    head: Head | None = None
    opening: Opening | None = None
    rounds: Sequence[RoundRecord] = ()
    sites: Sequence[SiteStanding] = ()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rounds as metrics.json has them. Each is measured in the next, so the last has no loss."""
        measured = [(record.loss, record.accuracy) for record in self.rounds[1:]] + [(None, None)]
        return [
            dict(record)
            | {"loss": loss, "accuracy": accuracy, "accepted": len(record.accepted)}
            | {"excluded": sorted(reasons_in(record)), "reasons": reasons_in(record)}
            for record, (loss, accuracy) in zip(self.rounds, measured, strict=False)
        ]


def read_overview(ledger: Path) -> Overview:
    return _overview(ledger, version_of(ledger)) if ledger.is_file() else Overview(Integrity(0, None, None))


# A live page asks every few seconds.
@lru_cache(maxsize=1)
def _overview(ledger: Path, _version: object) -> Overview:
    with closing(BlockStore(ledger, writable=False)) as store:
        integrity, opening = check(store), None
        revoked: dict[str, bool] = {}
        latest: list[tuple[Head, str, str | None]] = []
        for content, outcome, measures in islice(store.outcomes(), integrity.sound):
            head = Head.from_bytes(content)
            if head.kind in ("Founding", "Membership", "Opening"):
                try:
                    entry = read_entry(head.kind, whole_block(store, head.number).entry)
                except Refused as error:
                    integrity = replace(integrity, damage=Damage(head.number, str(error)))
                    break
                if isinstance(entry, Founding):
                    revoked = {party.name: False for party in entry.sites}
                elif isinstance(entry, Membership):
                    revoked[entry.party.name] = entry.action == "revoke"
                elif isinstance(entry, Opening):
                    opening, latest = entry, []
            latest.append((head, outcome, measures))

    rounds, spent = [], dict[str, float]()
    for head, outcome, measures in latest:
        concluded = Outcome.from_bytes(outcome)
        spent |= concluded.spent or {}
        if concluded.summary and concluded.summary.round:
            rounds.append(record_of(head.training, concluded.summary, Measures.from_bytes(measures or "{}")))
    # A change of members may follow a training, and says nothing of how that ended.
    heads = [head for head, _, _ in latest]
    last = next((head for head in heads if head.kind == "Closing"), heads[-1] if heads else None)
    if last and last.followed and heads[-1].usable:  # a region has its model only after it has closed
        last = heads[-1].model_copy(update={"kind": "Closing"})
    return Overview(integrity, last, opening, rounds, _standings(revoked, rounds, spent))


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
        states |= dict.fromkeys(last.waiting, "held back for privacy")
        states |= dict.fromkeys(last.accepted, "accepted") | dict.fromkeys(reasons_in(last), "excluded")
    states |= {site: "revoked" for site in revoked if revoked[site]}
    standings = (
        SiteStanding(s, states[s], trust.get(s), accepted[s], excluded[s], reasons.get(s), spent.get(s))
        for s in revoked
    )
    return sorted(standings, key=lambda site: (site.state != "excluded", site.state == "accepted", site.name))


def reasons_in(record: RoundRecord) -> dict[str, str]:
    return {**record.refused, **record.excluded}
