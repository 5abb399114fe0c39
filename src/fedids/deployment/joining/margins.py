"""Telling an operator how many failures a federation of a given size can stand."""

from fedids.core.text import counted
from fedids.ledger.charter import Rules, quorum_of


def describe_keepers(count: int) -> str:
    spare = count - quorum_of(count)
    if not spare:
        return (
            f"With {count} keepers, training stops while any one is down or lies, and one that is lost "
            "cannot be replaced. A fourth would solve both. Any two in league can read every update."
        )
    return (
        f"With {count} keepers, training goes on while {spare} {'is' if spare == 1 else 'are'} down, or one "
        "lies, and the rest can replace it. Any two in league can read every update."
    )


def describe_sites(count: int, rules: Rules) -> str:
    sites, spare = counted(count, "site"), count - rules.cohort
    if spare < 0:
        return f"With {sites}, no training can open: a sum needs {rules.cohort}. Enrol more."
    if not spare:
        needed = (
            f"With {sites}, every round needs all of them: one that is down or barred stops the training."
        )
        return f"{needed} Nor can they investigate a bad model." if rules.defender.blind else needed
    a_round = count - rules.quorum_among(count)
    return f"With {sites} that have labels, a round can do without {a_round}, and a training can bar {spare}."
