"""The contracts of one round: its commitments, then its verdicts, then its aggregation.

A round can be declared void until it has verdicts. After that it can only be completed.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from fedids.core.records import digest, require
from fedids.defence.interface import Screened, SketchedRound, Verdict
from fedids.learning.algorithm import algorithm_of
from fedids.learning.plan.planning import Plan
from fedids.learning.rounds import Contribution, Diverged, advance
from fedids.ledger.chain import Chain, Progress, RegionSum, Snapshot, Start, TrainingState
from fedids.ledger.contracts import cohorts, investigations, regions, restarts, weights
from fedids.ledger.entries import (
    Aggregation,
    Assignment,
    Commitments,
    Outcome,
    RoundSummary,
    Upload,
    Verdicts,
    Void,
)
from fedids.secagg import ring, sizes
from fedids.secagg.signed import Signed
from fedids.secagg.sketches import ROWS

Step = tuple[Chain, Outcome]

_NEEDS_RESTART = Verdict(accepted=False, reason="it has lost a site, and needs fresh weights")
_TOO_LARGE = "its update is larger than the bound"


def open_round(chain: Chain, run: TrainingState) -> Chain:
    rules = chain.rules
    oldest = max(1, run.round - (rules.staleness_limit if run.schedule.buffer else 0))
    starts = {number: start for number, start in run.starts.items() if number >= oldest}
    starts[run.round] = Start(run.snapshot, _sample(replace(chain, latest=run)))
    return replace(chain, phase="open", latest=replace(run, starts=starts))


def _sample(chain: Chain) -> frozenset[str]:
    run = chain.run
    sites = run.plan.rows.keys() & chain.members.sites.keys()
    sites -= set(run.plan.left_out if run.round else ())
    units = [[site] for site in sites]
    joining = set()
    if chain.grouped:
        sites -= run.barred | run.dropped
        if run.cohort:
            joining = {site for site in sites if not run.following and restarts.may_join(run, site)}
            sites &= run.in_cohort
            counted = run.counted[0] if run.counted else frozenset()
            whole = [list(group) for group in run.groups if counted.isdisjoint(group)]
            units = [*([site] for site in counted), *whole]
    if not run.round or chain.founding:
        return frozenset(sites | joining)
    size = weights.sample_size(chain.rules, run.schedule, len(sites))
    return weights.sample(units, size, run.seed, run.round) & sites | joining


def declared(plan: Plan, spent: Mapping[str, float | None]) -> dict[str, float]:
    """Return the epsilons that sites declared, or none if this training is not differentially private."""
    private = plan.training.epsilon is not None
    return {site: epsilon for site, epsilon in spent.items() if private and epsilon is not None}


def check_spent(chain: Chain, site: str, spent: float | None) -> None:
    run, budget = chain.run, chain.run.plan.training.epsilon
    if budget is not None:
        require(spent is not None, f"{site} did not say how much privacy it has spent")
        require(
            (spent or 0) <= budget * (1 + chain.rules.epsilon_slack),
            f"{site} has spent more than epsilon {budget}",
        )
        require((spent or 0) >= run.spent.get(site, 0), f"{site} reports less privacy spent than before")


def check_upload(chain: Chain, signed: Signed) -> Upload:
    """Read an upload, and refuse it unless the open round may take it. The caller checks the signature."""
    run, site, upload = chain.run, signed.sender, signed.read(Upload)
    chain.members.keys_of(site)
    require(upload.training == chain.training, f"{site}'s update is from another training")
    require(signed.round in run.starts, f"{site}'s update is from round {signed.round}, which has closed")
    start = run.starts[signed.round]
    require(site in start.sample, f"{site} was not sampled in round {signed.round}")
    require(upload.model == start.snapshot.digest, f"{site} trained on a model that was not cosigned")
    require(
        signed.round > run.committed_in.get(site, -1),
        f"{site} already has an update from round {signed.round} or later on the ledger",
    )
    # Or asynchronous rounds could sum two answers to one model, or two changes to one value.
    require(
        signed.round > run.summed_in.get(site, -1), f"{site} trained this before its last update was summed"
    )
    require(len(upload.seeds) == len(chain.charter.seed_holders), f"{site} used the wrong number of masks")
    check_spent(chain, site, upload.spent)
    return upload


def commit(chain: Chain, entry: Commitments, data: bytes) -> Step:
    require(chain.phase == "open", "no round is open")
    run, charter = chain.run, chain.charter
    sites = [signed.sender for signed in entry.uploads]
    require(sites == sorted(set(sites)), "each site may have one update in a round, in the order of names")
    require(len(sites) >= chain.needed, f"{len(sites)} updates are too few; the round needs {chain.needed}")
    require(
        entry.waited <= (run.schedule.deadline or entry.waited), "the round stayed open past its deadline"
    )
    require(
        len(entry.commitments) >= charter.quorum
        and entry.commitments.keys() <= charter.keepers_by_name.keys(),
        "the projection needs the commitments of a quorum of keepers",
    )
    uploads = {}
    for signed in entry.uploads:
        signed.verify(chain.members.keys_of(signed.sender), charter.id)
        uploads[signed.sender] = check_upload(chain, signed)
    trained_in = {signed.sender: signed.round for signed in entry.uploads}
    spent = declared(run.plan, {site: upload.spent for site, upload in uploads.items()})
    run = replace(
        run,
        progress=Progress(entry, uploads, trained_in),
        # Statistics are not sketched, so after a void round 0 the same uploads may be offered again.
        committed_in={**run.committed_in, **trained_in} if run.round else {},
        spent={**run.spent, **spent},
        clock=run.clock + entry.waited,
    )
    return replace(chain, phase="committed", latest=run), Outcome(spent=spent or None)


def check_reveals(chain: Chain, reveals: Mapping[str, bytes]) -> None:
    revealed = {keeper: digest(reveal) for keeper, reveal in reveals.items()}
    require(
        revealed == chain.progress.entry.commitments,
        "the reveals are not the ones that the keepers committed to",
    )


def give_verdicts(chain: Chain, entry: Verdicts, data: bytes) -> Step:
    """Accept or exclude each committed upload. The round is void if too few are left to sum."""
    require(chain.phase == "committed", "no round awaits verdicts")
    check_reveals(chain, entry.reveals)
    run, progress = chain.run, chain.progress
    screened = _check_sizes(chain, data) if run.layout.blind else _screen(chain, data)
    for region in chain.asking_to_restart:
        screened = replace(screened, verdicts={**screened.verdicts, region: _NEEDS_RESTART})
    verdicts = {site: screened.verdicts[site] for site in progress.uploads}
    run = replace(
        run,
        reputations=screened.reputations,
        barred=screened.barred | run.barred if chain.grouped else screened.barred,
        progress=replace(progress, verdicts=verdicts),
    )
    outcome = Outcome(verdicts=verdicts, reputations=screened.reputations)
    accepted = [site for site, verdict in verdicts.items() if verdict.accepted]
    enough = len(accepted) >= chain.needed
    blocked = enough and run.cohort and len(run.summable(set(accepted))) < chain.rules.cohort

    def give_up(run: TrainingState, reason: str, **more: Any) -> Step:
        after, summary = _end_round(chain, run, reason, **more)
        return after, outcome.model_copy(update={"summary": summary})

    if chain.grouped:
        run = restarts.with_absences(run, chain.sample, accepted)
        if blocked:
            run = restarts.with_blockers(run, chain.sample, accepted)
        if run.following:
            restarted, then = regions.without_leavers(chain, run), "the region goes on without a site"
        else:
            restarted, then = restarts.restart(chain, run, accepted), "the training begins again"
        if restarted:
            run, reason = restarted
            return give_up(run, f"{then}: {reason}", restart=reason)
    if blocked:
        lacking = ", ".join(sorted((run.in_cohort & chain.sample.keys()) - set(accepted)))
        return give_up(run, f"only whole groups are summed, and they lack {lacking[:500]}")
    if not enough:
        excluded = "; ".join(f"{site}: {v.reason}" for site, v in verdicts.items() if not v.accepted)
        reason = f"too few sites to exclude any: {len(accepted)} of the {chain.needed} needed would remain"
        return give_up(run, f"{reason} ({excluded[:500]})")
    judged = replace(chain, phase="judged", latest=_with_weights(chain, run, accepted))
    return judged, outcome.model_copy(update={"weights": judged.progress.weights})


def _with_weights(chain: Chain, run: TrainingState, accepted: Collection[str]) -> TrainingState:
    """Decide which of the accepted updates the round sums, and with what weights."""
    progress, by_quality = run.progress, run.schedule.weights == "quality"
    assert progress
    wanted = weights.round_weights(
        chain.rules,
        run.usual,
        {site: progress.uploads[site].quality if by_quality else 1.0 for site in accepted},
        {site: run.round - progress.trained_in[site] for site in accepted},
    )
    chosen = cohorts.Selection(wanted)
    if chain.grouped:
        usual = {site: run.usual[site] for site in accepted}
        cohort = run.cohort or cohorts.found(run.plan, usual, chain.rules.cohort)
        chosen = cohorts.select(chain.rules, run.plan, cohort, run.counted, wanted)
        run = replace(run, cohort=cohort, counted=chosen.counted)
    return replace(run, progress=replace(progress, weights=chosen.weights, withheld=chosen.withheld))


def _check_sizes(chain: Chain, data: bytes) -> Screened:
    """Exclude the uploads that are larger than their bounds.

    Honest sites keep within the bound, so one failure bars a site, if the rest can train without it.
    """
    run, sites = chain.run, list(chain.progress.uploads)
    width = sizes.OPENED_WORDS + sizes.SQUARE_WORDS
    require(len(data) == len(sites) * width * ring.WORD_BYTES, "the check of sizes has the wrong length")
    opened, squared = np.split(ring.unpack(data), [len(sites) * sizes.OPENED_WORDS])
    within = sizes.within(opened.reshape(len(sites), -1), squared.reshape(len(sites), -1), chain.bounds)
    verdicts, barred = {}, run.barred
    for site, passed in zip(sites, within, strict=True):
        if passed and site not in run.barred:
            verdicts[site] = Verdict(accepted=True)
            continue
        reason = f"it was barred because {_TOO_LARGE}" if site in run.barred else _TOO_LARGE
        verdicts[site] = Verdict(accepted=False, reason=reason, trust=0.0)
        if len(run.plan.rows.keys() - barred) > chain.rules.cohort:
            barred |= {site}
    return Screened(verdicts, run.reputations, barred)


def _screen(chain: Chain, data: bytes) -> Screened:
    run, progress, rules = chain.run, chain.progress, chain.rules
    shape = (len(progress.uploads), run.layout.sketch_length(chain.probes))
    require(len(data) == np.prod(shape) * ring.WORD_BYTES, "the sketches have the wrong size")
    verdicts, sketches, bases = {}, {}, {}
    for site, rows in zip(progress.uploads, ring.signed(ring.unpack(data)).reshape(shape), strict=True):
        if site in chain.asking_to_restart:
            continue
        if in_range(rows[:ROWS]):
            verdicts[site] = Verdict(accepted=True)
            bases[site] = run.starts[progress.trained_in[site]].snapshot.state
            sketches[site] = run.layout.read_sketch(rows)
        else:
            verdicts[site] = Verdict(accepted=False, reason="its update is out of range", trust=0.0)
    if not run.round or not sketches:
        return Screened(verdicts, run.reputations, run.barred)
    options = {**chain.defender.options, **rules.defence_options}
    screened = chain.defender.screen(
        SketchedRound(
            run.plan,
            run.snapshot.state,
            sketches,
            bases,
            chain.probes,
            run.usual,
            {site: (last.summed_into, last.credit) for site, last in run.assignments.items()},
            run.reputations,
            rules.screening,
            options,
        )
    )
    return replace(
        screened, verdicts=verdicts | {s: v for s, v in screened.verdicts.items() if s in sketches}
    )


def in_range(rows: ring.Integers) -> bool:
    """Tell whether an update is too small for any sum with it to wrap the modulus.

    Every defence checks this.
    """
    return bool((np.abs(rows) <= ring.SKETCH_LIMIT).all())


def aggregate(chain: Chain, entry: Aggregation, data: bytes) -> Step:
    require(chain.phase == "judged", "no round awaits its sum")
    run = chain.run
    require(len(data) == run.layout.sum_length * ring.WORD_BYTES, "the sum has the wrong size")
    total = ring.unpack(data)
    if run.round:
        run, counts = _evaluate(chain, _learn(chain, total), total)
    elif run.following:
        counts = {}
    else:
        plan = run.plan.fitted(run.layout.sums(total))
        snapshot = Snapshot(plan, run.snapshot.state)
        run, counts = replace(run, snapshot=snapshot), {}
    after, summary = _end_round(chain, _with_sum(chain, run, data), **counts)
    return after, Outcome(summary=summary)


def _with_sum(chain: Chain, run: TrainingState, total: bytes) -> TrainingState:
    """In a region, keep the round's sum, which is the answer to the parent."""
    if not run.following or run.stop:
        return run
    progress, algorithm = chain.progress, algorithm_of(run.plan)
    uploads = [progress.uploads[site] for site in progress.weights]
    before, after = (algorithm.correction(run.plan, each.own) for each in (chain.following, run.following))
    summed = RegionSum(
        run.following.head,
        total,
        progress.weights,
        progress.withheld,
        quality=median_low(upload.quality for upload in uploads),
        steady=2 * sum(upload.steady for upload in uploads) > len(uploads),
        reset=bool(before and after and before.since != after.since),
    )
    return replace(run, following=replace(run.following, last_sum=summed))


def _learn(chain: Chain, total: ring.Words) -> TrainingState:
    progress = chain.progress
    run = replace(
        chain.run, summed_in={**chain.run.summed_in, **dict.fromkeys(progress.weights, chain.round)}
    )
    contributions = [
        Contribution(site, weight, run.starts[progress.trained_in[site]].snapshot.state)
        for site, weight in progress.weights.items()
    ]
    members = {
        site: usual
        for site, usual in run.usual.items()
        if chain.grouped
        or site in progress.weights
        or (site in chain.members.sites and site not in run.barred)
    }
    mean = run.layout.mean(total, progress.weights)
    before = run.following.own if run.following else run.snapshot.state
    try:
        state = advance(run.plan, before, mean, contributions, members, progress.withheld, chain.grouped)
    except Diverged as error:
        return replace(run, stop="diverged", message=str(error))
    assignments = {
        site: Assignment(
            site=site,
            trained_in=progress.trained_in[site],
            credit=weight / run.usual[site],
            summed_into=state.round,
        )
        for site, weight in progress.weights.items()
    }
    run = replace(run, assignments={**run.assignments, **assignments})
    if run.following:  # the next weights are the parent's to give
        return replace(run, following=replace(run.following, own=state))
    return replace(run, snapshot=Snapshot(run.plan, state))


def _evaluate(chain: Chain, run: TrainingState, total: ring.Words) -> tuple[TrainingState, dict[str, Any]]:
    rows, summed_loss, correct = run.layout.counts(total)
    if rows < 1 or summed_loss < 0 or not 0 <= correct <= rows:
        return run, {}
    loss, model = summed_loss / rows, chain.run.snapshot.model_hash
    # A round that only gathers control variates leaves the weights as they were, which is not convergence.
    moved = run.evaluated is not None and run.evaluated[0] != model
    # Nobody screens the counts, so they decide nothing that most sites do not confirm.
    uploads = [chain.progress.uploads[site] for site in chain.progress.weights]
    if (
        run.evaluated
        and moved
        and 2 * sum(upload.steady for upload in uploads) > len(uploads)
        and not run.stop
        and abs(loss - run.evaluated[1]) < (run.schedule.tolerance or 0)
    ):
        run = replace(
            run, stop="tolerance", message=f"the loss changed by less than {run.schedule.tolerance}"
        )
    counts = {"rows": round(rows), "loss": loss, "accuracy": correct / rows}
    best = max(run.best or (0.0, 0), (correct / rows, run.round))
    # Without control variates a model swings from round to round. With them, a fall is a sign of poison.
    swings = not (run.plan.training.algorithm.running_totals or run.following or chain.rules.regions)
    if swings and best != run.best and chain.run.summed and not run.plan.candidate:
        run = replace(run, best_snapshot=chain.run.snapshot)
    return replace(run, evaluated=(model, loss), best=best, fall=best[0] - correct / rows), counts


def void(chain: Chain, entry: Void, data: bytes) -> Step:
    require(chain.phase != "judged", "a round with verdicts can only be completed")
    require(chain.phase in ("open", "committed"), "no round is open")
    run = replace(chain.run, clock=chain.run.clock + entry.waited)
    after, summary = _end_round(chain, run, void=entry.reason, refused=entry.refused)
    return after, Outcome(summary=summary)


def _end_round(
    chain: Chain, run: TrainingState, void: str | None = None, **more: Any
) -> tuple[Chain, RoundSummary]:
    verdicts = run.progress.verdicts if run.progress else {}
    summary = RoundSummary(
        round=run.round,
        accepted=() if void is not None else tuple(chain.progress.weights),
        excluded={site: verdict.reason for site, verdict in verdicts.items() if not verdict.accepted},
        trust={site: verdict.trust for site, verdict in verdicts.items()},
        void=void,
        waiting=tuple(
            site
            for site, v in verdicts.items()
            if void is None and v.accepted and site not in chain.progress.weights
        ),
        clock=run.clock,
        epsilon=run.epsilon,
        candidate=run.plan.candidate,
        **(more | ({"refused": run.progress.entry.refused} if run.progress else {})),
    )
    run = replace(run, progress=None, voids=0 if void is None or summary.restart else run.voids + 1)
    if not summary.restart and (void is not None or chain.sample.keys() - verdicts.keys()):
        run = replace(run, incomplete=True)
    if run.voids >= chain.rules.void_limit:
        run = replace(run, stop="void", message=f"{run.voids} rounds in a row were void; the last: {void}")
    elif not run.stop and not run.following and run.round - run.began >= run.plan.training.rounds:
        run = replace(run, stop="rounds", message="the round limit was reached")
        if not run.summed:
            run = replace(run, stop="void", message=f"every round was void; the last: {void}")
    if run.stop and run.round and run.plan.candidate and not run.following:
        run = investigations.after_candidate(chain, run)
    if run.stop:
        return replace(chain, phase="stopped", latest=run), summary
    if run.following:
        return replace(chain, phase="waiting", latest=run), summary
    repeat = void is not None and not run.round
    return open_round(chain, replace(run, round=run.round if repeat else run.round + 1)), summary
