"""What the sites' signed judgements of a finished training add up to.

A site that has not answered counts as one that objects, so the coordinator gains nothing by dropping one.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from fedids.core.records import require
from fedids.learning.learner import Judgement
from fedids.ledger.chain import Chain, TrainingState
from fedids.ledger.entries import Judged, Spent
from fedids.secagg.signed import Signed

CLEARLY = 0.03  # of accuracy


def read_accounts(chain: Chain, quoted: tuple[Signed, ...]) -> dict[str, Spent]:
    accounts = {}
    for signed in quoted:
        signed.verify(chain.members.keys_of(signed.sender), chain.charter.id)
        require(signed.sender not in accounts, f"{signed.sender} has two accounts")
        accounts[signed.sender] = signed.read(Spent)
        require(
            accounts[signed.sender].training == chain.training,
            f"{signed.sender}'s account is of another training",
        )
    return accounts


def judges_of(chain: Chain) -> Set[str]:
    """The sites whose judgement is needed. Private training has none, since it would cost privacy."""
    run = chain.run
    if chain.phase != "stopped" or run.stop not in ("rounds", "tolerance") or run.plan.training.epsilon:
        return frozenset()
    trained = run.plan.rows.keys() - run.dropped if run.plan.candidate else run.summed_in.keys()
    return (trained & chain.members.sites.keys()) - run.barred


def judgements_in(chain: Chain, accounts: Mapping[str, Spent]) -> dict[str, Spent]:
    """The judges' accounts that are about the model on offer."""
    judges, model = judges_of(chain), chain.run.snapshot.digest
    return {site: said for site, said in accounts.items() if site in judges and said.model == model}


def count(chain: Chain, accounts: Mapping[str, Spent]) -> Judged:
    judges, said = judges_of(chain), judgements_in(chain, accounts)
    return Judged(
        sites=len(judges),
        objecting=tuple(sorted(site for site in said if said[site].worse)),
        silent=tuple(sorted(judges - said.keys())),
    )


def withholds(run: TrainingState, against: int, sites: int) -> bool:
    """Whether so many objections keep the model from every site.

    One is never enough, or one member could stop any training. Where updates were screened, it takes most
    sites, or two that the fall in the summed counts bears out.
    """
    if run.plan.size_limit:
        return against >= max(2, a_tenth(sites))
    return 2 * against > sites or (against >= 2 and run.fall > CLEARLY)


def a_tenth(sites: int) -> int:
    return math.ceil(sites / 10)


def after(run: TrainingState, judged: Judged) -> TrainingState:
    """The training, stopped for another reason if the judgements withhold its model.

    No objection withholds an investigation's result, of which each site admits what it finds sound. But
    most sites must have judged it.
    """
    against, silent = len(judged.objecting), len(judged.silent)
    most_have_judged = not silent or 2 * silent < judged.sites
    if most_have_judged if run.plan.candidate else not withholds(run, against + silent, judged.sites):
        return run
    if not run.plan.candidate and withholds(run, against, judged.sites):
        votes = f"{against} of {judged.sites} sites"
        return replace(run, stop="worse", message=f"{votes} find the model clearly worse than one they have")
    missing = ", ".join(judged.silent)[:500]
    return replace(run, stop="unjudged", message=f"too few sites have judged the model; it lacks {missing}")


def of_region(run: TrainingState) -> Judgement:
    """What a region says to its parent. In a blind training one site of ten can make it object."""
    said = list(run.judgements.values())
    least = max(1, a_tenth(len(said)))
    objects = run.stop in ("worse", "unjudged") or (
        run.plan.size_limit and sum(one.worse for one in said) >= least
    )
    numbers, able = (
        sorted(run.snapshot.state.candidates),
        [one.refused for one in said if one.refused is not None],
    )
    return Judgement(
        "its sites object" if objects else "",
        tuple(n for n in numbers if sum(n in one.objected_to for one in said) >= least),
        tuple(n for n in numbers if 2 * sum(n in refused for refused in able) > len(able)) if able else None,
    )
