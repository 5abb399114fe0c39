"""The contracts: pure functions that keepers run before they cosign, and auditors run again.

Each takes the chain so far, an entry and its data, and returns the next chain or raises `Refused`.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, digest, require
from fedids.learning.plan import make_plan
from fedids.learning.rounds import start
from fedids.learning.settings import Training
from fedids.ledger import entries, round_contracts, weights
from fedids.ledger.chain import Chain, Members, Snapshot, TrainingState, fingerprint
from fedids.ledger.charter import check_distinct, digest_of
from fedids.ledger.entries import Approval, Block, Entry, Head, Offered, Outcome, Spent, WarmStart
from fedids.ledger.round_contracts import Step
from fedids.secagg.layout import Layout
from fedids.secagg.sketches import joint_key


def found(chain: Chain, entry: entries.Founding, data: bytes) -> Step:
    charter = chain.charter
    require(entry.charter.id == charter.id, "the first block pins another charter")
    require(digest_of(entry.sites) == charter.founders, "the first sites are not the charter's")
    check_distinct([charter.coordinator, *charter.keepers, *entry.sites])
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
    charter, party, parties = chain.charter, entry.party, dict(chain.members.sites)
    wanted = Approval(action=entry.action, subject=party.fingerprint)
    for approval in entry.approvals:
        require(approval.sender in charter.keepers_by_name, f"{approval.sender} is not a keeper")
        approval.verify(charter.keepers_by_name[approval.sender], charter.id)
        require(approval.read(Approval) == wanted, f"{approval.sender} approved something else")
    approvers = len({approval.sender for approval in entry.approvals})
    require(
        approvers >= charter.quorum,
        f"to {entry.action} {party.name} takes the approval of {charter.quorum} keepers, and has {approvers}",
    )
    revoked = chain.members.revoked
    if entry.action == "enrol":
        require(
            party.signing not in revoked, f"these keys of {party.name} were revoked; it must make new ones"
        )
        require(party.name not in parties, f"{party.name} is a member already")
        check_distinct([charter.coordinator, *charter.keepers, *parties.values(), party])
        parties[party.name] = party
    else:
        require(parties.pop(party.name, None) == party, f"{party.name} is not a member with these keys")
        revoked |= {party.signing}
    return replace(chain, members=Members(parties, revoked)), Outcome()


def open_training(chain: Chain, entry: entries.Opening, data: bytes) -> Step:
    require(chain.phase in ("idle", "closed"), "a training is under way")
    rules, number = chain.charter.rules, chain.training + 1
    entry.schedule.check(rules, entry.settings)
    offers = _read_offers(chain, entry)
    earlier = entry.earlier.model(data) if entry.earlier else None
    require(
        not entry.earlier or rules.outside_models or fingerprint(entry.earlier, data) == chain.continuation,
        "a training may go on only from this federation's latest model, unless outside_models is set",
    )
    # A later training draws anew, or it would be the first one rerun with other sites.
    seed = chain.seed
    if number > 1:
        seed = int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:6])
    try:
        rules.check_site_count(sum(offered.offer.rows > 0 for offered in offers.values()))
        plan = make_plan(entry.settings, {s: o.offer for s, o in offers.items()}, rules.cohort, earlier)
        state = start(plan, seed, earlier)
    except FedidsError as error:
        raise Refused(str(error)) from None
    buffer = entry.schedule.buffer or 0
    require(buffer <= len(plan.sites), f"a buffer of {buffer} cannot fill from {len(plan.sites)} sites")
    spent = round_contracts.declared(plan, {site: offered.spent for site, offered in offers.items()})
    run = TrainingState(
        schedule=entry.schedule,
        seed=seed,
        layout=Layout(plan, statistics=bool(plan.statistics_blocks)),
        snapshot=Snapshot(plan, state),
        usual=weights.usual_weights(rules, entry.schedule, plan.rows),
        spent=spent,
        initial=state.weights.tobytes(),
        round=0 if plan.statistics_blocks else 1,
    )
    opened = round_contracts.open_round(replace(chain, training=number, continuation=None), run)
    return opened, Outcome(seed=seed, weights=dict(run.usual), spent=spent or None)


def _read_offers(chain: Chain, entry: entries.Opening) -> dict[str, Offered]:
    offers = {}
    for signed in entry.offers:
        site = signed.sender
        signed.verify(chain.members.keys_of(site), chain.charter.id)
        require(site not in offers, f"{site} has two offers")
        offers[site] = signed.read(Offered)
        check_offer(chain, entry.settings, site, offers[site])
    return offers


def check_offer(chain: Chain, settings: Training, site: str, offered: Offered) -> None:
    wanted = (chain.training + 1, digest(settings.model_dump_json().encode()))
    require((offered.training, offered.settings) == wanted, f"{site} agreed to another training")


def close_training(chain: Chain, entry: entries.Closing, data: bytes) -> Step:
    run = chain.run
    if chain.phase != "stopped":
        private = run.plan.training.epsilon is not None
        require(chain.phase == "open" and private, "the training has not stopped")
        run = replace(run, stop="budget", message="too few sites have privacy budget left")
    spent = dict(run.spent)
    for signed in entry.spent:
        signed.verify(chain.members.keys_of(signed.sender), chain.charter.id)
        account = signed.read(Spent)
        require(account.training == chain.training, f"{signed.sender}'s account is of another training")
        for site, epsilon in round_contracts.declared(run.plan, {signed.sender: account.spent}).items():
            spent[site] = max(epsilon, spent.get(site, 0))
    run = replace(run, spent=spent, starts={})
    learned = run.snapshot.state.weights
    # Sites have answered from these weights already. Going on from them would rerun that round, for a sum
    # without one site, or for ever more sketches of the same updates.
    stuck = run.stop == "diverged" or (run.committed_in and learned.tobytes() == run.initial)
    continuation = None if stuck else fingerprint(*WarmStart.of(run.plan.model(learned)))
    return replace(chain, phase="closed", latest=run, continuation=continuation), Outcome(spent=spent or None)


_CONTRACTS: dict[type[Entry], Callable[[Chain, Any, bytes], Step]] = {
    entries.Founding: found,
    entries.Membership: change_members,
    entries.Opening: open_training,
    entries.Commitments: round_contracts.commit,
    entries.Verdicts: round_contracts.judge,
    entries.Aggregation: round_contracts.aggregate,
    entries.Void: round_contracts.void,
    entries.Closing: close_training,
}
_KINDS = {kind.__name__: kind for kind in _CONTRACTS}


def read_entry(kind: str, content: bytes | str) -> Entry:
    require(kind in _KINDS, f"there is no kind of block called {kind!r}")
    return _KINDS[kind].from_bytes(content)


def extend(chain: Chain, entry: Entry, data: bytes, content: bytes = b"") -> tuple[Chain, Block]:
    """Run an entry's contract, and make the block that records it."""
    require(
        isinstance(entry, entries.Founding) == (chain.size == 0), "only the first block founds a federation"
    )
    after, outcome = _CONTRACTS[type(entry)](chain, entry, data)
    after = replace(after, size=chain.size + 1)
    content, concluded = content or entry.to_bytes(), outcome.model_dump_json(exclude_defaults=True).encode()
    head = Head(
        number=chain.size,
        kind=type(entry).__name__,
        entry=digest(content),
        data=digest(data),
        outcome=digest(concluded),
        members=after.members.tree.root().hex(),
        phase=after.phase,
        training=after.training,
        continuation=after.continuation,
        **_describe_run(after),
    )
    return after, Block(head.to_bytes(), content, data, concluded)


def _describe_run(chain: Chain) -> dict[str, Any]:
    run = chain.latest
    if run is None:
        return {}
    return {
        "round": run.round,
        "plan": run.plan.digest,
        "state": run.snapshot.digest,
        "model": run.snapshot.model_hash,
        "roster": chain.roster.root().hex() if chain.phase == "open" else None,
        "weighs_quality": run.schedule.weights == "quality",
        "barred": tuple(sorted(run.barred)),
        "stop": run.stop,
        "usable": chain.phase == "closed" and run.summed and run.stop not in ("diverged", "void"),
    }


def replay(chain: Chain, block: Block) -> Chain:
    """The chain after a block that another party made, which must be just what the contracts give."""
    head = Head.from_bytes(block.head)
    require(head.number == chain.size, f"it is numbered {head.number}, so it is out of place")
    for part in ("entry", "data", "outcome"):
        require(digest(getattr(block, part)) == getattr(head, part), f"its {part} has been changed")
    after, made = extend(chain, read_entry(head.kind, block.entry), block.data, block.entry)
    require(made.head == block.head, "it does not follow from the blocks before it")
    return after
