"""What the blocks so far have established. Contracts read one of these and return the next."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedids.core.records import Refused, digest
from fedids.defence.interface import Defence, Reputations, Verdict
from fedids.features.inputs import Floats
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger.charter import Charter, Rules, Schedule, Terms
from fedids.ledger.contracts import cohorts
from fedids.ledger.entries import (
    Assignment,
    Cohort,
    Commitments,
    Followed,
    Group,
    Handover,
    Head,
    Judged,
    Membership,
    Phase,
    Pooled,
    Proposal,
    Review,
    Spent,
    Stop,
    Tally,
    Upgrade,
    Upload,
    WarmStart,
)
from fedids.ledger.merkle import Tree
from fedids.ledger.proofs import HeadProof
from fedids.secagg.identity import PublicKeys
from fedids.secagg.layout import Layout, Probes


@dataclass(frozen=True, eq=False)
class Members:
    sites: Mapping[str, PublicKeys] = field(default_factory=dict)
    revoked: frozenset[bytes] = frozenset()  # these keys never return, so no approval can be used twice

    @cached_property
    def tree(self) -> Tree:
        return Tree(party.to_bytes() for party in self.sites.values())

    @cached_property
    def places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(self.sites)}

    def after(self, change: Membership) -> "Members":
        site = change.party
        if change.action == "enrol":
            return Members({**self.sites, site.name: site}, self.revoked)
        staying = {name: other for name, other in self.sites.items() if name != site.name}
        return Members(staying, self.revoked | {site.signing})

    def keys_of(self, site: str) -> PublicKeys:
        if site not in self.sites:
            raise Refused(f"{site} is not a member")
        return self.sites[site]


@dataclass(frozen=True, eq=False)
class Snapshot:
    plan: Plan
    state: State

    @cached_property
    def content(self) -> bytes:
        return self.state.to_bytes()

    @cached_property
    def digest(self) -> str:
        return digest(self.content)

    @cached_property
    def model_hash(self) -> str:
        return self.plan.model_hash(self.state.all_weights)


@dataclass(frozen=True)
class Start:
    """What a round opened with."""

    snapshot: Snapshot
    sample: frozenset[str]


@dataclass(frozen=True)
class Progress:
    """A round from its commitments on. `uploads` is sorted by site."""

    entry: Commitments
    uploads: Mapping[str, Upload]
    trained_in: Mapping[str, int]
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    weights: Mapping[str, int] = field(default_factory=dict)
    withheld: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class RegionSum:
    """A region's accepted sum, which answers the parent's `head`, and what its sites said with it."""

    head: Head
    total: bytes
    weights: Mapping[str, int]
    withheld: frozenset[int]
    quality: float
    steady: bool
    reset: bool  # whether it made the sites' running totals start afresh


@dataclass(frozen=True, eq=False)
class Following:
    """A region's place in its parent's training. `own` is the state with the region's own running totals."""

    proof: HeadProof
    head: Head
    plan: Plan
    own: State
    last_sum: RegionSum | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """One of an investigation's models. It is `whole` if no round lacked an update of one of its `sites`."""

    weights: Floats
    sites: frozenset[str]
    left_out: tuple[str, ...]
    whole: bool


@dataclass(frozen=True, eq=False)
class TrainingState:
    """One training."""

    schedule: Schedule
    seed: int
    snapshot: Snapshot
    usual: Mapping[str, int]
    spent: Mapping[str, float]
    initial: bytes  # the starting weights
    round: int
    starts: Mapping[int, Start] = field(default_factory=dict)  # of the rounds within the staleness limit
    progress: Progress | None = None
    committed_in: Mapping[str, int] = field(default_factory=dict)
    summed_in: Mapping[str, int] = field(default_factory=dict)  # since the weights were last fresh
    began: int = 0  # the round that ended in the last restart
    cohort: Cohort | None = None
    counted: tuple[frozenset[str], ...] = ()  # for each segment, the sites in its running total
    missed: Mapping[str, int] = field(default_factory=dict)  # turns in a row
    blocked: Mapping[str, int] = field(default_factory=dict)  # rounds that were void for want of the site
    dropped: frozenset[str] = frozenset()  # sites that a restart has left out
    let_in: frozenset[str] = frozenset()  # and those that one was made for
    best: tuple[float, int] | None = None  # the highest accuracy so far, and the round that began with it
    compared_with: tuple[int, ...] = ()  # the first round, if it began with an earlier model
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    reputations: Reputations = field(default_factory=dict)
    barred: frozenset[str] = frozenset()
    evaluated: tuple[str, float] | None = None  # the last model whose loss is known, and that loss
    fall: float = 0.0  # how far its accuracy is below the best, by the summed counts
    voids: int = 0
    clock: float = 0.0
    stop: Stop | None = None
    message: str = ""
    following: Following | None = None
    fewest: int = 0  # sites, below which absences may not shrink the cohort
    incomplete: bool = False  # whether a round since the weights were fresh has lacked an update
    best_snapshot: Snapshot | None = None  # of the `best` round, while it may still be offered
    fell_back: bool = False  # whether the model on offer is that one
    candidates: Mapping[int, Candidate] = field(default_factory=dict)  # that an investigation has finished
    # Once it has closed:
    judged: Judged | None = None
    judgements: Mapping[str, Spent] = field(default_factory=dict)
    tallies: Mapping[int, Tally] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.snapshot.plan

    @property
    def layout(self) -> Layout:
        if self.progress and self.progress.withheld:
            return replace(self.plan.layout, withheld=self.progress.withheld)
        return self.plan.layout if self.round else self.plan.statistics_layout

    @cached_property
    def groups(self) -> list[Group]:
        return cohorts.intact(self.cohort, self.plan) if self.cohort else []

    @cached_property
    def in_cohort(self) -> frozenset[str]:
        return frozenset().union(*self.groups)

    def summable(self, sites: Set[str]) -> Set[str]:
        """Those of these sites' updates that one sum could take, were they all accepted."""
        if not self.cohort or not self.round:
            return sites
        counted = self.counted[0] if self.counted else frozenset()
        return counted.intersection(sites).union(*(group for group in self.groups if group.keys() <= sites))

    @property
    def stranded(self) -> bool:
        """Whether no group of the cohort is whole, so that nothing can be summed before fresh weights."""
        return bool(self.cohort) and not self.groups

    @property
    def summed(self) -> bool:
        return bool(self.summed_in)

    @property
    def epsilon(self) -> float | None:
        return max(self.spent.values(), default=None)


@dataclass(frozen=True, eq=False)
class Chain:
    """`latest` is None before the first training, and after blocks whose contracts were not run."""

    charter: Charter
    size: int = 0
    upgrade: tuple[int, Upgrade] | None = None  # the last one, with its block's number
    handovers: tuple[tuple[int, Handover], ...] = ()  # likewise. `charter` has the latest keepers.
    seed: int = 0
    members: Members = field(default_factory=Members)
    phase: Phase = "idle"
    training: int = 0
    continuation: str | None = None
    latest: TrainingState | None = None
    cohort: Cohort | None = None  # of the last training that closed
    pooled: Pooled | None = None
    private: bool = False  # whether only private trainings have shaped the latest model
    spent: Mapping[str, float] = field(default_factory=dict)  # each site's epsilon, as trainings closed
    # The training that first had the pinned settings, and their hash.
    changed_terms: tuple[int, str] | None = None
    followed: Followed | None = None
    review: Review = field(default_factory=Review)

    def charter_at(self, block: int) -> Charter:
        """With the keepers that cosign this block."""
        earlier = [handover.keepers for number, handover in self.handovers if number < block]
        if len(earlier) == len(self.handovers):
            return self.charter
        return self.charter.with_keepers(earlier[-1]) if earlier else self.charter.as_founded

    def proposal(self, terms: Terms) -> Proposal | None:
        """What the keepers' operators must approve before a training on these terms, if anything."""
        since, pinned = self.changed_terms or (0, self.charter.terms and self.charter.terms.digest)
        return None if terms.digest == pinned else Proposal(replaces=since, terms=terms)

    @property
    def version(self) -> int:
        return self.upgrade[1].version if self.upgrade else self.charter.version

    @property
    def rules(self) -> Rules:
        return self.upgrade[1].rules if self.upgrade else self.charter.rules

    @property
    def defender(self) -> Defence:
        return self.rules.defender_of(self.run.plan.training)

    @cached_property
    def probes(self) -> Probes:
        """The chosen rows of this round's sketches."""
        run = self.run
        if not run.round:
            return np.zeros((0, 0), np.int8)
        return self.defender.probes(run.plan, run.snapshot.state, run.seed)

    @property
    def run(self) -> TrainingState:
        if self.latest is None:
            raise Refused("no training has begun")
        return self.latest

    @property
    def progress(self) -> Progress:
        if self.run.progress is None:
            raise Refused("no round has commitments")
        return self.run.progress

    @cached_property
    def bounds(self) -> list[float]:
        """On the sizes of the committed uploads, in a blind training."""
        run = self.run
        return [
            run.plan.bound(site, run.starts[number].snapshot.state.round)
            for site, number in self.progress.trained_in.items()
        ]

    @property
    def asking_afresh(self) -> list[str]:
        return [
            name for name, upload in self.progress.uploads.items() if upload.afresh and self.rules.regions
        ]

    @property
    def following(self) -> Following:
        if self.run.following is None:
            raise Refused("this federation has no parent")
        return self.run.following

    @property
    def parent_proof(self) -> HeadProof | None:
        return self.latest.following.proof if self.latest and self.latest.following else None

    @property
    def round(self) -> int:
        return self.latest.round if self.latest else 0

    @cached_property
    def sample(self) -> dict[str, int]:
        """The sites asked in the open round, each with its place in the roster."""
        sites = sorted(self.run.starts[self.round].sample & self.members.sites.keys())
        return {site: place for place, site in enumerate(sites)}

    def assignment(self, site: str) -> Assignment:
        return self.run.assignments.get(site) or Assignment(site=site)

    @cached_property
    def roster(self) -> Tree:
        return Tree(self.assignment(site).to_bytes() for site in self.sample)

    @property
    def grouped(self) -> bool:
        """Whether the open round is bound by `cohorts`."""
        return bool(self.round) and cohorts.apply_to(self.rules, self.run.plan)

    @property
    def founding(self) -> bool:
        """Whether the open round is one that no site should miss, since it may be out of the later ones."""
        return self.grouped and not self.run.summed

    @property
    def buffer(self) -> int | None:
        return self.run.schedule.buffer if self.round and not self.founding else None

    @cached_property
    def needed(self) -> int:
        """The fewest updates that the open round may sum."""
        rules = self.rules
        if self.buffer:
            return rules.cohort
        asked = self.sample.keys() - self.run.barred
        eligible = len(asked & self.run.in_cohort if self.run.cohort and self.round else asked)
        return max(rules.quorum_among(eligible), min(eligible, self.run.fewest) if self.founding else 0)


def fingerprint(earlier: WarmStart, weights: bytes) -> str:
    return digest(earlier.to_bytes() + weights)
