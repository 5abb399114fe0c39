"""The state that a ledger's blocks add up to. A contract reads one `Chain` and returns the next."""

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
    CandidateVotes,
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
    """The sites that are members now, with their public keys."""

    sites: Mapping[str, PublicKeys] = field(default_factory=dict)
    revoked: frozenset[bytes] = frozenset()
    """These keys can never be enrolled again, so no approval can be used twice."""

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
    """A plan and its weights at one moment, with their hashes."""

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
    """The model that a round opened with, and the sites that it asked."""

    snapshot: Snapshot
    sample: frozenset[str]


@dataclass(frozen=True)
class Progress:
    """A round whose uploads have been committed. `uploads` is sorted by site."""

    entry: Commitments
    uploads: Mapping[str, Upload]
    trained_in: Mapping[str, int]
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    weights: Mapping[str, int] = field(default_factory=dict)
    withheld: frozenset[int] = frozenset()
    """These segments of the sum stay masked, because too few sites hold them."""


@dataclass(frozen=True, eq=False)
class RegionSum:
    """A region's sum for one round of its parent, and what its sites reported with it."""

    head: Head
    """The sum answers this block of the parent."""
    total: bytes
    weights: Mapping[str, int]
    withheld: frozenset[int]
    quality: float
    steady: bool
    reset: bool
    """This is true if the round reset the sites' running totals."""


@dataclass(frozen=True, eq=False)
class Following:
    """Where a region stands in its parent's training. `own` is the state with the region's running totals."""

    proof: HeadProof
    head: Head
    plan: Plan
    own: State
    last_sum: RegionSum | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """One model of an investigation. It is `whole` if each of its `sites` had an update in every round."""

    weights: Floats
    sites: frozenset[str]
    left_out: tuple[str, ...]
    whole: bool


@dataclass(frozen=True, eq=False)
class TrainingState:
    """All that the contracts know of one training."""

    schedule: Schedule
    seed: int
    snapshot: Snapshot
    usual: Mapping[str, int]
    """This is each site's weight in a sum, before its quality and staleness count."""
    spent: Mapping[str, float]
    """This is the epsilon that each site has spent."""
    initial: bytes
    """These are the weights that the training started from."""
    round: int
    starts: Mapping[int, Start] = field(default_factory=dict)
    """These rounds are within the staleness limit, so an update may still come from them."""
    progress: Progress | None = None
    committed_in: Mapping[str, int] = field(default_factory=dict)
    """This is the round that each site's last committed update was trained in."""
    summed_in: Mapping[str, int] = field(default_factory=dict)
    """This is the round that last summed each site's update. A restart clears it."""
    began: int = 0
    """The last restart happened in this round."""
    cohort: Cohort | None = None
    counted: tuple[frozenset[str], ...] = ()
    """For each segment, these are the sites in its running total."""
    missed: Mapping[str, int] = field(default_factory=dict)
    """Each site has missed this many of its turns in a row."""
    blocked: Mapping[str, int] = field(default_factory=dict)
    """This many rounds were void because the site was missing from its group."""
    dropped: frozenset[str] = frozenset()
    """A restart has left these sites out."""
    joined_late: frozenset[str] = frozenset()
    """These sites caused a restart by joining."""
    best: tuple[float, int] | None = None
    """This is the highest accuracy so far, and the round that began with that model."""
    compared_with: tuple[int, ...] = ()
    """This holds round 1 if the training had a warm start, since the result must not be worse than that."""
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    reputations: Reputations = field(default_factory=dict)
    barred: frozenset[str] = frozenset()
    evaluated: tuple[str, float] | None = None
    """This is the hash of the last model whose loss is known, and that loss."""
    fall: float = 0.0
    """By the summed counts, that model's accuracy is this far below the best."""
    voids: int = 0
    """This many rounds in a row have been void."""
    clock: float = 0.0
    stop: Stop | None = None
    message: str = ""
    following: Following | None = None
    fewest: int = 0
    """Absences may not shrink the cohort below this many sites."""
    incomplete: bool = False
    """This is true if any round since the last restart lacked an update."""
    best_snapshot: Snapshot | None = None
    """The `best` round's model is kept for as long as it may be offered in place of the last."""
    fell_back: bool = False
    """This is true if the best round's model is the one on offer."""
    candidates: Mapping[int, Candidate] = field(default_factory=dict)
    """An investigation has finished these candidates."""
    # The remaining fields are set when the training closes.
    judged: Judged | None = None
    judgements: Mapping[str, Spent] = field(default_factory=dict)
    votes: Mapping[int, CandidateVotes] = field(default_factory=dict)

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
        """Return those of `sites` whose updates one sum could take, if all of them were accepted."""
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
    """The state of a federation after some blocks.

    `latest` is None before the first training, and after blocks whose contracts were not run.
    """

    charter: Charter
    size: int = 0
    upgrade: tuple[int, Upgrade] | None = None
    """This is the last upgrade, with its block's number."""
    handovers: tuple[tuple[int, Handover], ...] = ()
    """These are all handovers, with their blocks' numbers. `charter` already has the latest keepers."""
    seed: int = 0
    members: Members = field(default_factory=Members)
    phase: Phase = "idle"
    training: int = 0
    continuation: str | None = None
    """The next training may start from the model with this fingerprint."""
    latest: TrainingState | None = None
    cohort: Cohort | None = None
    """This is the cohort of the last training that closed."""
    pooled: Pooled | None = None
    private: bool = False
    """This is true if only differentially private trainings have shaped the latest model."""
    spent: Mapping[str, float] = field(default_factory=dict)
    """This is the epsilon that each site had spent when the last training closed."""

    changed_terms: tuple[int, str] | None = None
    """If the settings were ever changed, this is the first training with the present ones, and their hash."""
    followed: Followed | None = None
    review: Review = field(default_factory=Review)

    def charter_at(self, block: int) -> Charter:
        """Return the charter with the keepers that cosign this block."""
        earlier = [handover.keepers for number, handover in self.handovers if number < block]
        if len(earlier) == len(self.handovers):
            return self.charter
        return self.charter.with_keepers(earlier[-1]) if earlier else self.charter.as_founded

    def proposal(self, terms: Terms) -> Proposal | None:
        """Return what the keepers' operators must approve before a training on these terms, if anything."""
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
        """The rows that the defence adds to this round's sketches."""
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
        """The largest size that each committed upload may have in a blind training."""
        run = self.run
        return [
            run.plan.bound(site, run.starts[number].snapshot.state.round)
            for site, number in self.progress.trained_in.items()
        ]

    @property
    def asking_to_restart(self) -> list[str]:
        """The regions that sent a request for fresh weights in place of an update."""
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
        """Whether the open round must sum whole groups, as `contracts.cohorts` describes."""
        return bool(self.round) and cohorts.apply_to(self.rules, self.run.plan)

    @property
    def founding(self) -> bool:
        """Whether the open round forms the cohort. A site that misses it may be out of the later rounds."""
        return self.grouped and not self.run.summed

    @property
    def buffer(self) -> int | None:
        """The number of updates that close the open round, if it is asynchronous."""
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
    """Return the hash by which the ledger knows a model that a training may start from."""
    return digest(earlier.to_bytes() + weights)
