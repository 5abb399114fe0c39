"""A site's own conditions for taking part, which no coordinator can relax."""

from pydantic import Field

from fedids.core.records import Record, require
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.privacy import bounds
from fedids.learning.settings import Training
from fedids.ledger.charter import Charter, Rules
from fedids.ledger.entries import Head


class Policy(Record):
    """The least protection that a site accepts. It trusts the keepers of the charter that it holds."""

    secure: bool = False
    defence: bool = False
    smallest_cohort: int = 1
    epsilon: float | None = None
    delta: float = 1e-5
    fewest_rows: int = Field(default=bounds.FEWEST_ROWS, ge=bounds.FEWEST_ROWS)
    trainings_per_day: int | None = None
    investigations: bool = True
    """The site takes part in investigations if this is true."""
    accepted_defence: str | None = None
    """An upgrade may put this defence in place of the charter's."""
    outside_models: bool = True
    """The site trains on weights that the ledger did not make if this is true."""
    region: bool = False
    """This is true if the site is a whole region."""

    def limited(self, rules: Rules, training: Training, schema: Schema) -> Schema:
        """Return the schema to send.

        It claims no rows if the site has so few that an update would show them.
        """
        exposed = rules.secure and training.epsilon is None and schema.rows < self.fewest_rows
        return schema.model_copy(update={"rows": 0, "labels": ()}) if exposed else schema

    def investigates(self, charter: Charter) -> bool:
        """Tell whether the site takes part in investigations.

        A site that joined a federation which investigates every training has consented by joining.
        """
        return self.investigations or charter.rules.defender.always_investigates

    def check_consent(self, charter: Charter, head: Head, investigation: bool) -> None:
        require(
            head.defence in (None, self.accepted_defence),
            f"the federation has moved to the defence {head.defence}, which this site has not accepted. "
            f'To accept it, its operator writes accepted_defence = "{head.defence}" under [privacy]',
        )
        require(
            not investigation or self.investigates(charter),
            "this site's policy allows no investigation. To allow them, its operator writes "
            "investigations = true under [privacy]",
        )

    def check_plan(self, charter: Charter, plan: Plan, site: str) -> None:
        self.check(charter, plan.training)
        require(
            self.outside_models or not (plan.parent_plan or plan).outside,
            "this site does not train on weights from outside the ledger, which could expose its rows",
        )
        if charter.rules.secure:
            bounds.check_round(plan, site)

    def check(self, charter: Charter, training: Training) -> None:
        rules, wants = charter.rules, "this site's policy requires"
        require(self.region or not rules.regions, "this federation's members are regions; join one of those")
        require(rules.secure or not self.secure, f"{wants} secure aggregation")
        require(rules.defence != "none" or not self.defence, f"{wants} a defence against poisoning")
        require(rules.cohort >= self.smallest_cohort, f"{wants} sums of {self.smallest_cohort} sites or more")
        if rules.secure or training.epsilon is not None:
            bounds.check_settings(training)
        if self.epsilon is not None:
            require(
                training.epsilon is not None
                and training.epsilon <= self.epsilon
                and training.delta <= self.delta,
                f"{wants} an epsilon of at most {self.epsilon} and a delta of at most {self.delta}",
            )
