"""Running each entry's contract, and the contracts for members, upgrades and closing a training.

A contract takes the chain so far, an entry and its data. It returns the next chain and an outcome, or raises
`Refused`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from fedids.core.records import Refused, digest, require
from fedids.core.settings import first_difference
from fedids.ledger import entries
from fedids.ledger.chain import Chain, Members, fingerprint
from fedids.ledger.charter import DEFAULT_DEFENCE, SCREENING_DEFENCE, VERSION, check_distinct, digest_of
from fedids.ledger.contracts import investigations, judgements, openings, pooling, rounds
from fedids.ledger.contracts.rounds import Step
from fedids.ledger.entries import Block, Entry, Head, Outcome, WarmStart
from fedids.secagg.signed import Signed
from fedids.secagg.sketches import joint_key


def found(chain: Chain, entry: entries.Founding, data: bytes) -> Step:
    charter = chain.charter
    require(entry.charter.id == charter.id, "the first block pins another charter")
    require(digest_of(entry.sites) == charter.founders, "the first sites are not the charter's")
    check_distinct([charter.coordinator, *charter.keepers, *entry.sites])
    if charter.parent_charter:
        charter.rules.check_parent(charter.parent_charter.rules)
    seed = charter.seed
    if seed is None:
        committed = {(party.name, party.commitment) for party in charter.keepers}
        revealed = {(keeper, digest(reveal)) for keeper, reveal in entry.reveals.items()}
        require(
            revealed <= committed and len(revealed) >= charter.quorum,
            "the seed needs a quorum's committed reveals",
        )
        seed = int.from_bytes(joint_key(charter.id.encode(), entry.reveals)[:6])
    members = Members({party.name: party for party in entry.sites})
    return replace(chain, seed=seed, members=members), Outcome(seed=seed)


def change_members(chain: Chain, entry: entries.Membership, data: bytes) -> Step:
    require(chain.phase not in ("committed", "judged"), "members change only between rounds")
    entries.check_approvals(chain.charter, entry)
    charter, site, members = chain.charter, entry.party, chain.members
    if entry.action == "enrol":
        require(
            site.signing not in members.revoked,
            f"these keys of {site.name} were revoked; it must make new ones",
        )
        require(site.name not in members.sites, f"{site.name} is a member already")
        check_distinct([charter.coordinator, *charter.keepers, *members.sites.values(), site])
    else:
        require(members.sites.get(site.name) == site, f"{site.name} is not a member with these keys")
        chain = replace(chain, continuation=None)  # whatever it put into the model goes with it
    return replace(chain, members=members.after(entry)), Outcome()


def hand_over(chain: Chain, entry: entries.Handover, data: bytes) -> Step:
    require(chain.phase in ("idle", "closed"), "keepers change only between trainings")
    before, members = chain.charter, chain.members
    check_distinct([before.coordinator, *entry.keepers, *members.sites.values()])
    for party in entry.keepers:
        require(party.signing not in members.revoked, f"these keys of {party.name} were revoked")
        require(before.keepers_by_name.get(party.name, party) == party, f"{party.name} is a keeper already")
    retired = {party.signing for party in before.keepers if party not in entry.keepers}
    return replace(
        chain,
        charter=entry.applied_to(before),
        handovers=(*chain.handovers, (chain.size, entry)),
        members=Members(members.sites, members.revoked | retired),
    ), Outcome()


def upgrade(chain: Chain, entry: entries.Upgrade, data: bytes) -> Step:
    """Move to newer contracts.

    A training that is under way is given up, since the new ones cannot finish it.
    """
    require(chain.version < entry.version, f"the ledger follows version {chain.version} already")
    require(entry.version == VERSION, f"this fedids upgrades to version {VERSION}, not {entry.version}")
    moves = (chain.rules.defence, entry.rules.defence) == (SCREENING_DEFENCE, DEFAULT_DEFENCE)
    kept = entry.rules.model_copy(update={"defence": chain.rules.defence}) if moves else entry.rules
    changed = first_difference(chain.rules, kept)
    require(not changed, f"an upgrade may not change the rule {changed}")
    entries.check_approvals(chain.charter, entry)
    return replace(chain, upgrade=(chain.size, entry), phase="idle", latest=None), Outcome()


def close_training(chain: Chain, entry: entries.Closing, data: bytes) -> Step:
    run = chain.run
    if chain.phase == "waiting":
        run = replace(run, stop="void", message="the parent has gone on without this region")
    elif chain.phase != "stopped":
        private = run.plan.training.epsilon is not None
        require(chain.phase == "open" and private, "the training has not stopped")
        run = replace(run, stop="budget", message="too few sites have privacy budget left")
    accounts, spent = judgements.read_accounts(chain, entry.spent), dict(run.spent)
    declared = rounds.declared(run.plan, {site: said.spent for site, said in accounts.items()})
    spent |= {site: max(epsilon, spent.get(site, 0)) for site, epsilon in declared.items()}
    said, judged = judgements.judgements_in(chain, accounts), judgements.count(chain, accounts)
    run = replace(run, spent=spent, starts={}, judgements=said)
    run, barred = judgements.after(run, judged), tuple[str, ...]()
    if run.candidates and run.stop == "rounds":
        judged = judged.model_copy(update={"suspect": investigations.suspect(run)})
        barred = (judged.suspect,) if judged.suspect and investigations.can_bar(chain) else ()
        run = replace(run, votes=investigations.count_votes(run), barred=run.barred.union(barred))
    objections = len(judged.objecting) if run.plan.size_limit and not run.plan.candidate else 0
    review = chain.review.model_copy(update={"objections": objections, "barred": barred})
    learned = run.snapshot.state.weights
    # Sites have answered from these weights already. Going on from them would rerun that round, for a sum
    # without one site, or for ever more sketches of the same updates.
    stuck = run.fell_back or (bool(run.committed_in) and learned.tobytes() == run.initial)
    # Nor is there any going on from what may hold poison.
    stuck = stuck or run.stop in ("diverged", "worse", "unjudged") or bool(run.plan.candidate)
    # Weights from outside that no site would train on must not pass for this federation's own.
    stuck = stuck or (run.plan.outside and not run.summed)
    if run.following:  # the parent is to start afresh only if a site has left its mark and gone
        stuck = bool(run.dropped or run.barred)
    revoked = run.plan.rows.keys() - chain.members.sites.keys()
    continuation = None if stuck or revoked else fingerprint(*WarmStart.of(run.plan.model(learned)))
    outcome = Outcome(
        spent=spent or None,
        cohort=run.cohort,
        judged=judged if judged.sites else None,
        pooled=pooling.newly_pooled(chain),
    )
    closed = replace(
        _closed(chain, outcome), phase="closed", latest=replace(run, judged=outcome.judged), review=review
    )
    return replace(closed, continuation=continuation), outcome


def reject(chain: Chain, entry: entries.Rejection, data: bytes) -> Step:
    run, judged = chain.run, judgements.count(chain, judgements.read_accounts(chain, entry.spent))
    require(
        judged.sites and judgements.after(run, judged).stop == "worse", "the sites do not reject the model"
    )
    if run.best_snapshot is None or run.best is None:
        raise Refused("no earlier round's model can be offered")
    message = f"the sites rejected the last round's model, and were offered that of round {run.best[1] - 1}"
    run = replace(
        run, snapshot=run.best_snapshot, best_snapshot=None, fell_back=True, fall=0.0, message=message
    )
    return replace(chain, latest=run), Outcome(judged=judged)


def _closed(chain: Chain, outcome: Outcome) -> Chain:
    """Record on the chain what a closed training leaves for later ones."""
    spent = {**chain.spent, **(outcome.spent or {})}
    return replace(chain, cohort=outcome.cohort, spent=spent, pooled=chain.pooled or outcome.pooled)


_CONTRACTS: dict[type[Entry], Callable[[Chain, Any, bytes], Step]] = {
    entries.Founding: found,
    entries.Membership: change_members,
    entries.Upgrade: upgrade,
    entries.Handover: hand_over,
    entries.Opening: openings.open_training,
    entries.Relay: openings.relay,
    entries.Commitments: rounds.commit,
    entries.Verdicts: rounds.give_verdicts,
    entries.Aggregation: rounds.aggregate,
    entries.Void: rounds.void,
    entries.Rejection: reject,
    entries.Closing: close_training,
}
_KINDS = {kind.__name__: kind for kind in _CONTRACTS}


def read_entry(kind: str, content: bytes | str) -> Entry:
    require(kind in _KINDS, f"there is no kind of block called {kind!r}")
    return _KINDS[kind].from_bytes(content)


def extend(chain: Chain, entry: Entry, data: bytes, content: bytes = b"") -> tuple[Chain, Block]:
    """Run an entry's contract, and make the block that records it. `content` is the entry as it came."""
    require(
        chain.version == VERSION or isinstance(entry, entries.Founding | entries.Upgrade),
        f"the ledger follows version {chain.version} of the contracts, and must be upgraded to {VERSION}",
    )
    require(
        isinstance(entry, entries.Founding) == (chain.size == 0), "only the first block founds a federation"
    )
    after, outcome = _CONTRACTS[type(entry)](chain, entry, data)
    after = replace(after, size=chain.size + 1)
    content, concluded = content or entry.to_bytes(), outcome.model_dump_json(exclude_defaults=True).encode()
    head = Head(
        number=chain.size,
        kind=type(entry).__name__,
        version=after.version,
        rules=after.upgrade[0] if after.upgrade else 0,
        entry=digest(content),
        data=digest(data),
        outcome=digest(concluded),
        members=after.members.tree.root().hex(),
        keepers=after.handovers[-1][1].digest if after.handovers else None,
        phase=after.phase,
        training=after.training,
        continuation=after.continuation,
        followed=after.followed,
        defence=after.rules.defence if after.rules.defence != after.charter.rules.defence else None,
        review=after.review,
        **_describe_run(after),
    )
    return after, Block(head.to_bytes(), content, data, concluded)


def _describe_run(chain: Chain) -> dict[str, Any]:
    run = chain.latest
    if run is None:
        return {}
    described = {
        "round": run.round,
        "plan": run.plan.digest,
        "state": run.snapshot.digest,
        "model": run.snapshot.model_hash,
        "roster": chain.roster.root().hex() if chain.phase == "open" else None,
        "weighs_quality": run.schedule.weights == "quality",
        "barred": tuple(sorted(run.barred)),
        "tolerance": run.schedule.tolerance,
        "compared_with": (*run.compared_with, *(run.best[1:] if run.best else ())),
        "stop": run.stop,
        "usable": chain.phase == "closed" and run.summed and run.stop in ("rounds", "tolerance", "budget"),
        "candidates": run.votes,
    }
    if run.following:
        parent = run.following.head
        described |= {
            name: getattr(parent, name) for name in ("tolerance", "compared_with", "usable", "candidates")
        }
    return described


def replay(chain: Chain, block: Block) -> Chain:
    """Run the contract of a block that another party made, and refuse the block if the result differs.

    This release has no contracts for an earlier version's blocks, so it only follows those.
    """
    head = _checked_head(chain, block)
    if head.version < VERSION:
        return follow(chain, block)
    after, made = extend(chain, read_entry(head.kind, block.entry), block.data, block.entry)
    # Values are compared, since another release may spell the same ones otherwise.
    same = made.head == block.head or (
        Head.from_bytes(made.head).model_copy(update={"outcome": head.outcome}) == head
        and Outcome.from_bytes(made.outcome) == Outcome.from_bytes(block.outcome)
    )
    require(same, "it does not follow from the blocks before it")
    return after


def follow(chain: Chain, block: Block) -> Chain:
    """Return the chain after a cosigned block, checking its hashes and signatures but running no contract."""
    head = _checked_head(chain, block)
    match read_entry(head.kind, block.entry):
        case entries.Founding(sites=sites):
            require(digest_of(sites) == chain.charter.founders, "the first sites are not the charter's")
            members = Members({site.name: site for site in sites})
            chain = replace(chain, members=members, seed=Outcome.from_bytes(block.outcome).seed or 0)
        case entries.Membership() as change:
            entries.check_approvals(chain.charter, change)
            chain = replace(chain, members=chain.members.after(change))
        case entries.Handover() as handover:
            chain, _ = hand_over(chain, handover, b"")
        case entries.Upgrade() as upgraded:
            entries.check_approvals(chain.charter, upgraded)
            chain = replace(chain, upgrade=(head.number, upgraded))
        case entries.Opening() as opening:
            _verify_sites(chain, opening.offers)
            chain = openings.after_opening(chain, opening)
        case entries.Commitments(uploads=uploads):
            _verify_sites(chain, uploads)
        case entries.Rejection(spent=accounts):
            _verify_sites(chain, accounts)
        case entries.Closing(spent=accounts):
            _verify_sites(chain, accounts)
            chain = _closed(chain, Outcome.from_bytes(block.outcome))
    require(
        head.version == chain.version, f"it follows version {head.version}, and the ledger {chain.version}"
    )
    require(head.members == chain.members.tree.root().hex(), "its members are not the ledger's")
    return at_head(chain, head)


def _verify_sites(chain: Chain, quoted: tuple[Signed, ...]) -> None:
    for signed in quoted:
        signed.verify(chain.members.keys_of(signed.sender), chain.charter.id)


def skim(chain: Chain, heads: Iterable[Head], block_at: Callable[[int], Block]) -> Chain:
    """Return the chain after these agreed blocks. It skips those of rounds, which leave nothing lasting."""
    for head in heads:
        in_round = head.kind in ("Relay", "Commitments", "Verdicts", "Aggregation", "Void", "Rejection")
        chain = at_head(chain, head) if in_round else follow(chain, block_at(head.number))
    return chain


def at_head(chain: Chain, head: Head) -> Chain:
    facts: dict[str, Any] = {
        name: getattr(head, name) for name in ("phase", "training", "continuation", "followed", "review")
    }
    return replace(chain, size=head.number + 1, latest=None, **facts)


def _checked_head(chain: Chain, block: Block) -> Head:
    head = block.checked_head()
    require(head.number == chain.size, f"it is numbered {head.number}, so it is out of place")
    return head
