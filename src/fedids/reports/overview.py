"""Reading how the latest training went, and how each site fared, from a ledger's sound blocks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from fedids.core.databases import Version, version_of
from fedids.core.records import Refused
from fedids.federation.history import Measures, RoundRecord, record_of
from fedids.ledger.contracts.dispatch import read_entry
from fedids.ledger.entries import Founding, Head, Membership, Offered, Opening, Outcome
from fedids.ledger.integrity import Damage, Integrity, check, whole_block
from fedids.ledger.store import open_to_read
from fedids.ledger.tiers import region_ledgers


@dataclass(frozen=True)
class SiteStanding:
    """How a site fared. `state` is what became of it in the last round, and `reason` why it was last left
    out.

    If the site is barred, `bar` says since when, and what that means for the model.
    """

    name: str
    state: str
    trust: float | None
    accepted: int
    excluded: int
    reason: str | None
    spent: float | None
    bar: str | None = None


@dataclass(frozen=True)
class Overview:
    """A ledger's latest training, as far as the first damaged block. `head` is that training's latest.

    A simulated run also holds the ledgers of its `regions`.
    """

    integrity: Integrity = field(default_factory=lambda: Integrity(0, None, None))
    head: Head | None = None
    opening: Opening | None = None
    rounds: Sequence[RoundRecord] = ()
    sites: Sequence[SiteStanding] = ()
    regions: Mapping[str, "Overview"] = field(default_factory=dict)

    @property
    def damage(self) -> str | None:
        """Where this ledger or a region's is first damaged, in words."""
        named = {"the ledger": self} | {f"the ledger of {name}": one for name, one in self.regions.items()}
        for name, one in named.items():
            if damage := one.integrity.damage:
                return f"{name} is damaged at block {damage.block}: {damage.reason}"
        return None

    @property
    def barred(self) -> list[SiteStanding]:
        return [site for one in (self, *self.regions.values()) for site in one.sites if site.bar]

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


def read_overview(ledger: Path, federation: str | None = None) -> Overview:
    """Check the whole ledger and read it, unless no file has changed since the last call."""
    return _with_regions(ledger, federation, versions_of(ledger))


def versions_of(ledger: Path) -> tuple[tuple[Path, Version], ...]:
    """List the ledger's file and its regions', each with a value that changes when the file does."""
    return tuple((path, version_of(path)) for path in (ledger, *region_ledgers(ledger.parent)))


@lru_cache(maxsize=1)
def _with_regions(
    ledger: Path, federation: str | None, versions: tuple[tuple[Path, Version], ...]
) -> Overview:
    if not ledger.is_file():
        return Overview()
    return replace(
        _overview(ledger, federation), regions={path.parent.name: _overview(path) for path, _ in versions[1:]}
    )


def _overview(ledger: Path, federation: str | None = None) -> Overview:
    with open_to_read(ledger) as store:
        integrity, opening = check(store).of_federation(federation), None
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
    sites = _standings(revoked, rounds, spent)
    if opening:
        bars, watching = _bars(opening, heads, rounds), set()
        if any(site.state == "absent" for site in sites):
            watching = {one.sender for one in opening.offers if not one.read(Offered).data.rows}
        states = dict.fromkeys(watching, "only receives the model") | dict.fromkeys(bars, "barred")
        sites = [
            replace(one, state=states.get(one.name, one.state), bar=bars.get(one.name))
            if one.state != "revoked"
            else one
            for one in sites
        ]
    # The sites that need a look come first.
    sites.sort(key=lambda one: (not one.bar, one.state != "excluded", one.state == "accepted", one.name))
    return Overview(integrity, last, opening, rounds, sites)


def _bars(opening: Opening, heads: Sequence[Head], rounds: Sequence[RoundRecord]) -> dict[str, str]:
    """Say, for each barred site, since when it is barred and how much of its work the model holds."""
    # A restart, and each of an investigation's candidates, begins from fresh weights.
    summed: dict[int, Counter[str]] = {}
    for record in rounds:
        summed.setdefault(record.candidate, Counter()).update(record.accepted)
        if record.restart and not opening.parent:  # in a region, that is for the parent to decide
            summed[record.candidate].clear()
    kept = sum(summed.values(), Counter())
    is_fresh = not opening.warm_start or any(record.restart for record in rounds)
    bars = {}
    for site in heads[-1].barred:
        first = next(head for head in heads if site in head.barred)
        if first.kind == "Opening":
            since = "Barred from this training, by an investigation of the one before"
        elif first.kind == "Closing":
            since = "Barred from the next training, since only the candidate without it was good"
        else:
            since = f"Barred after round {first.round}" if first.round else "Barred before the first round"
        if kept[site]:
            holder = "candidates" if len(summed) > 1 else "model"
            bars[site] = f"{since}; {kept[site]:,} of its updates went into the {holder}"
        else:
            bars[site] = (
                f"{since}; none of its updates {'' if is_fresh else 'in this training '}is in the model"
            )
    return bars


def _standings(
    revoked: Mapping[str, bool], rounds: Sequence[RoundRecord], spent: Mapping[str, float]
) -> list[SiteStanding]:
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
    return [
        SiteStanding(s, states[s], trust.get(s), accepted[s], excluded[s], reasons.get(s), spent.get(s))
        for s in revoked
    ]


def reasons_in(record: RoundRecord) -> dict[str, str]:
    return {**record.refused, **record.excluded}
