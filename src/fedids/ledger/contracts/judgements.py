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

CLEARLY = 0.03
"""A model is clearly worse if its accuracy is lower by this much."""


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
    """Return the sites that must judge the model. There are none if judging would cost privacy budget."""
    run = chain.run
    if chain.phase != "stopped" or run.stop not in ("rounds", "tolerance") or run.plan.training.epsilon:
        return frozenset()
    trained = run.plan.rows.keys() - run.dropped if run.plan.candidate else run.summed_in.keys()
    return (trained & chain.members.sites.keys()) - run.barred


def judgements_in(chain: Chain, accounts: Mapping[str, Spent]) -> dict[str, Spent]:
    """Return those of the judges' accounts that are about the model on offer."""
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
    """Tell whether this many objections keep the model from every site.

    One is never enough, or one member could stop any training. Where updates were screened, it takes most
    sites, or two sites and a clear fall in the summed accuracy.
    """
    if run.plan.size_limit:
        return against >= max(2, a_tenth(sites))
    return 2 * against > sites or (against >= 2 and run.fall > CLEARLY)


def a_tenth(sites: int) -> int:
    return math.ceil(sites / 10)


def after(run: TrainingState, judged: Judged) -> TrainingState:
    """Return the training, with another reason for stopping if the judgements withhold its model.

    No objection withholds an investigation's result, since each site admits only the candidates that it finds
    sound. But most sites must have judged it.
    """
    against, silent = len(judged.objecting), len(judged.silent)
    most_have_judged = not silent or 2 * silent < judged.sites
    stands = most_have_judged if run.plan.candidate else not withholds(run, against + silent, judged.sites)
    if stands:
        return run
    if not run.plan.candidate and withholds(run, against, judged.sites):
        votes = f"{against} of {judged.sites} sites"
        return replace(run, stop="worse", message=f"{votes} find the model clearly worse than one they have")
    missing = ", ".join(judged.silent)[:500]
    return replace(run, stop="unjudged", message=f"too few sites have judged the model; it lacks {missing}")


def of_region(run: TrainingState) -> Judgement:
    """Combine the judgements of a region's sites into its own.

    In a blind training, a tenth of its sites can make the region object.
    """
    said = list(run.judgements.values())
    least = max(1, a_tenth(len(said)))
    objects = run.stop in ("worse", "unjudged") or (
        run.plan.size_limit and sum(one.worse for one in said) >= least
    )
    numbers = sorted(run.snapshot.state.candidates)
    able = [one.refused for one in said if one.refused is not None]
    return Judgement(
        "its sites object" if objects else "",
        tuple(n for n in numbers if sum(n in one.objected_to for one in said) >= least),
        tuple(n for n in numbers if 2 * sum(n in refused for refused in able) > len(able)) if able else None,
    )
