"""The default defence: only an update's size is checked, and the sites judge the result."""

from dataclasses import dataclass

from fedids.defence.interface import Defence
from fedids.defence.screening import check_weights_are_sent
from fedids.learning.plan.planning import Plan


@dataclass(frozen=True)
class BlindDefence(Defence):
    """The ledger's contracts do this defence's work.

    See `secagg.sizes`, and `judgements` and `investigations` in `ledger.contracts`.
    """

    always_investigates: bool = False
    blind = True
    adversarial_training = True

    def check(self, plan: Plan) -> None:
        check_weights_are_sent(plan)
