"""Registers the built-in defences under the names that the setting `defence` takes."""

from fedids.core.plugins import Registry
from fedids.defence.blind import BlindDefence
from fedids.defence.interface import Defence
from fedids.defence.robust import RULES, RobustRule
from fedids.defence.screening import SketchDefence


class RobustAggregation(Defence):
    def __init__(self, rule: RobustRule) -> None:
        self.robust_rule = rule


DEFENCES: Registry[Defence] = Registry(
    "defence",
    {
        "blind": BlindDefence(),
        "ensemble": BlindDefence(always_investigates=True),
        "sketch": SketchDefence(adversarial_training=True),
        "sketch-only": SketchDefence(adversarial_training=False),
        "none": Defence(),
        **{name: RobustAggregation(rule) for name, rule in RULES.items()},
    },
)
