"""A site's own conditions for taking part, which no coordinator can relax."""

from fedids.core.records import Record, require
from fedids.learning.settings import Training
from fedids.ledger.charter import Charter


class Policy(Record):
    """The least that a site accepts. The keepers that it trusts are those of the charter that it holds."""

    secure: bool = False
    defence: bool = False
    smallest_cohort: int = 1
    epsilon: float | None = None
    delta: float = 1e-5

    def check(self, charter: Charter, training: Training) -> None:
        rules, wants = charter.rules, "this site's policy requires"
        require(rules.secure or not self.secure, f"{wants} secure aggregation")
        require(rules.defence != "none" or not self.defence, f"{wants} a defence against poisoning")
        require(rules.cohort >= self.smallest_cohort, f"{wants} sums of {self.smallest_cohort} sites or more")
        if self.epsilon is not None:
            require(
                training.epsilon is not None
                and training.epsilon <= self.epsilon
                and training.delta <= self.delta,
                f"{wants} an epsilon of at most {self.epsilon} and a delta of at most {self.delta}",
            )
