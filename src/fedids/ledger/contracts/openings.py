"""The contracts that open a training, and that open each of a region's rounds from its parent's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from fedids.core.errors import FedidsError
from fedids.core.plugins import NotInstalled
from fedids.core.records import Refused, canonical, require
from fedids.learning.plan.planning import Plan, Schema, make_plan
from fedids.learning.rounds import start
from fedids.learning.settings import Training
from fedids.ledger import entries
from fedids.ledger.chain import Chain, Following, Snapshot, TrainingState, fingerprint
from fedids.ledger.charter import Rules, Terms
from fedids.ledger.contracts import cohorts, investigations, pooling, regions, rounds, weights
from fedids.ledger.contracts.restarts import next_seed
from fedids.ledger.contracts.rounds import Step
from fedids.ledger.entries import Offered, Outcome
from fedids.secagg.signed import Signed


def plan_of(rules: Rules, entry: entries.Opening, data: bytes) -> Plan:
    schemas = {signed.sender: signed.read(Offered).data for signed in entry.offers}
    if entry.parent:
        parent = regions.plan_in(data)
        if not schemas:
            return parent
        plan = regions.plan_under(parent, schemas, rules.cohort)
    else:
        earlier = entry.warm_start.model(data) if entry.warm_start else None
        plan = make_plan(entry.settings, schemas, rules.cohort, earlier)
    blind = rules.defender_of(entry.settings).blind
    return plan.model_copy(update={"size_limit": rules.screening.size_limit if blind else None})


def investigates(rules: Rules, settings: Training, sites: int) -> bool:
    """Tell whether the rules make every training among this many sites an investigation."""
    return rules.defender_of(settings).always_investigates and sites >= investigations.fewest_sites(rules)


def fewest_sites(chain: Chain, settings: Training, offers: Mapping[str, Schema]) -> int:
    """Return how many sites must train.

    A coordinator that could choose a few would learn what each has seen.
    """
    if not chain.rules.secure or settings.epsilon is not None:
        return chain.rules.cohort
    excused = {site for site, offer in offers.items() if not offer.rows}.union(chain.review.barred)
    return chain.rules.quorum_among(len(chain.members.sites.keys() - excused))


def open_training(chain: Chain, entry: entries.Opening, data: bytes) -> Step:
    require(chain.phase in ("idle", "closed"), "a training is under way")
    rules, number = chain.rules, chain.training + 1
    entry.schedule.check(rules, entry.settings)
    check_terms(chain, entry.terms, entry.approvals)
    offers = _read_offers(chain, entry)
    investigated_at = entry.investigation and investigations.check_approved(chain, entry.investigation)
    if chain.charter.parent or entry.parent:
        return _open_in_region(chain, entry, data, offers)
    earlier = entry.warm_start.model(data) if entry.warm_start else None
    is_latest = entry.warm_start and fingerprint(entry.warm_start, data) == chain.continuation
    require(
        not earlier or rules.outside_models or is_latest,
        "a training may go on only from this federation's latest model, unless outside_models is set",
    )
    require(
        not earlier or entry.settings.epsilon is None or (chain.private and is_latest),
        "epsilon would not cover what the earlier model has learned, unless this federation trained it "
        "privately too. Start from fresh weights.",
    )
    # A later training draws anew, or it would be the first one rerun with other sites.
    seed = next_seed(chain.seed, number) if number > 1 else chain.seed
    with _refusing():
        plan = pooling.with_pooled(chain, _checked_plan(chain, entry, data, offers))
        plan = plan.model_copy(update={"outside": bool(earlier) and not is_latest})
        if entry.investigation or investigates(rules, entry.settings, len(plan.sites)):
            plan = _investigating(rules, plan, seed, bool(earlier))
        state = start(plan, seed, earlier)
    buffer = entry.schedule.buffer or 0
    require(buffer <= len(plan.sites), f"a buffer of {buffer} cannot fill from {len(plan.sites)} sites")
    run = _first_run(chain, entry, offers, Snapshot(plan, state), seed, continued=bool(earlier))
    review = {"objections": 0, "investigated_at": investigated_at or chain.review.investigated_at}
    chain = replace(
        after_opening(chain, entry), continuation=None, review=chain.review.model_copy(update=review)
    )
    opened = rounds.open_round(chain, run)
    return opened, Outcome(seed=seed, weights=dict(run.usual), spent=dict(run.spent) or None)


def _investigating(rules: Rules, plan: Plan, seed: int, continued: bool) -> Plan:
    needed = investigations.fewest_sites(rules)
    require(plan.size_limit, "only a blind training can be an investigation")
    require(not continued, "an investigation starts from fresh weights")
    require(len(plan.sites) >= needed, f"an investigation needs {needed} sites, and has {len(plan.sites)}")
    return investigations.first_candidate(plan, seed)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotInstalled:
        raise
    except (FedidsError, ValueError) as error:
        raise Refused(str(error)) from None


def _checked_plan(chain: Chain, entry: entries.Opening, data: bytes, offers: Mapping[str, Offered]) -> Plan:
    rules = chain.rules
    rules.check_site_count(sum(offered.data.rows > 0 for offered in offers.values()))
    entry.settings.check_parts()
    plan = plan_of(rules, entry, data)
    rules.defender_of(entry.settings).check(plan)
    if rules.regions:
        regions.check_algorithm(plan)
    return plan.model_copy(update={"trainings_before": chain.training})


def _first_run(
    chain: Chain,
    entry: entries.Opening,
    offers: Mapping[str, Offered],
    snapshot: Snapshot,
    seed: int,
    continued: bool,
) -> TrainingState:
    rules, plan = chain.rules, snapshot.plan
    cohort = chain.cohort if continued and cohorts.apply_to(rules, plan) else None
    fixed = {site: weight for group in (cohort.groups if cohort else ()) for site, weight in group.items()}
    usual = weights.usual_weights(rules, entry.schedule, plan)
    fewest = fewest_sites(chain, entry.settings, {site: offered.data for site, offered in offers.items()})
    # A region's cohort is its parent's to end, so there only the offers count.
    training = sum(map(len, cohorts.intact(cohort, plan))) if cohort and not entry.parent else len(plan.sites)
    require(
        training >= fewest,
        f"{training} of the {len(chain.members.sites)} sites would train, and a training needs {fewest}",
    )
    return TrainingState(
        schedule=entry.schedule,
        seed=seed,
        snapshot=snapshot,
        usual={site: fixed.get(site, weight) for site, weight in usual.items()},
        cohort=cohort,
        compared_with=(1,) if continued else (),
        spent=rounds.declared(plan, {site: offered.spent for site, offered in offers.items()}),
        initial=snapshot.state.weights.tobytes(),
        round=0 if plan.statistics_blocks and not plan.sums else 1,
        barred=frozenset(chain.review.barred),
        fewest=rules.quorum_among(len(plan.sites) - len(plan.left_out)) if plan.left_out else fewest,
    )


def _open_in_region(chain: Chain, entry: entries.Opening, data: bytes, offers: Mapping[str, Offered]) -> Step:
    """Open a region's part in its parent's training.

    A region that has missed the training opens it without any site's schema, only to hand the model out.
    """
    require(entry.parent and not entry.warm_start, "a region trains only on its parent's weights")
    entry.schedule.check_in_region()
    proof, head, parent, state = regions.read_parent(chain, entry.parent or "", data)
    require(
        not chain.followed or head.training > chain.followed.training,
        "the region has had its part in this training of the parent's",
    )
    require(canonical(entry.settings) == canonical(parent.training), "the settings are not the parent's")
    seed = next_seed(chain.seed, chain.training + 1)
    opened = replace(after_opening(chain, entry), followed=regions.followed(proof, head))
    if head.phase != "open":
        require(head.usable and not offers, "the parent has no round open")
        run = TrainingState(entry.schedule, seed, Snapshot(parent, state), {}, {}, b"", head.round)
        run = replace(run, stop=head.stop, following=Following(proof, head, parent, state))
        return replace(opened, phase="closed", latest=run), Outcome()
    pooling.check_region(chain, head.round)
    with _refusing():
        plan = _checked_plan(chain, entry, data, offers)
    own = regions.first_state(plan, state)
    # The cohort lasts as long as the parent's weights do.
    continued = parent.continued and not parent.restarts
    run = _first_run(chain, entry, offers, Snapshot(plan, own), seed, continued)
    run = regions.take_over(run, own, proof, head, parent, state)
    outcome = Outcome(seed=seed, weights=dict(run.usual), spent=dict(run.spent) or None)
    return rounds.open_round(replace(opened, continuation=None), run), outcome


def relay(chain: Chain, entry: entries.Relay, data: bytes) -> Step:
    """Follow the parent's next block, which opens a round, offers the final model or hands it out."""
    before = chain.following
    proof, head, parent, state = regions.read_parent(chain, entry.parent, data, before.plan)
    require(head.training == before.head.training, "the parent has gone on to another training")
    require(
        chain.phase == ("closed" if head.usable else "waiting") and not before.head.usable,
        "the region is not ready for the parent's block",
    )
    run, own = regions.with_parent_plan(chain, parent, head, state)
    if head.phase == "open":
        # Two sums from one model could be subtracted, whatever the parent did with the first.
        again = head.round <= chain.round or state.round < own.round
        require(not (again if head.round else before.last_sum), "the region has answered this model already")
    run = regions.take_over(run, own, proof, head, parent, state)
    chain = replace(chain, followed=regions.followed(proof, head))
    if head.phase == "open":
        return rounds.open_round(chain, run), Outcome()
    return replace(chain, phase=head.phase, latest=run), Outcome()


def check_terms(chain: Chain, terms: Terms, approvals: tuple[Signed, ...]) -> None:
    if proposal := chain.proposal(terms):
        entries.check_approvals(chain.charter, proposal.model_copy(update={"approvals": approvals}))


def after_opening(chain: Chain, entry: entries.Opening) -> Chain:
    """Record on the chain what an opening leaves for later trainings."""
    if chain.proposal(entry.terms):
        chain = replace(chain, changed_terms=(chain.training + 1, entry.terms.digest))
    private = entry.settings.epsilon is not None and (chain.private or not entry.warm_start)
    return replace(chain, training=chain.training + 1, private=private)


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
    wanted = (chain.training + 1, settings.digest)
    require((offered.training, offered.settings) == wanted, f"{site} agreed to another training")
    require(not offered.data.rows or site not in chain.review.barred, f"{site} is barred from this training")
    # Regions' sums are on their ledgers, and taking them from a sum could leave one site's update.
    require(
        bool(offered.data.region) == chain.rules.regions,
        f"{site} is a region, and this federation's members are sites"
        if offered.data.region
        else f"{site} is a site, and this federation's members are regions",
    )
    if settings.epsilon is not None and offered.data.rows:
        require(
            (offered.spent or 0) * (1 + chain.rules.epsilon_slack) >= chain.spent.get(site, 0),
            f"{site} has forgotten privacy that it spent. Restore its latest site.state.",
        )
