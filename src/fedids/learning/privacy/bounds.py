"""Limits the settings to those under which an update stays hidden. Keepers and each site check them.

A sum of a few rows' gradients gives those rows away: a layer's weight change over its bias change is its
input. If the model barely moves, a site answers the same question again and again. A tiny clip or rate
defeats the checks on sizes.
"""

from fedids.core.records import require
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training

FEWEST_ROWS = 32  # A site needs this many rows to train, unless differential privacy hides them.
_FEWEST_DRAWN = 128  # A round's batches must have this many rows in all.
_WIDEST_LAYER = 1024
_LARGEST_DECAY = 0.5  # At 1, each step would undo those before it, and leave only the last batch.
_RANGES = {
    "batch_size": (16, 16_384),
    "local_steps": (1, 100_000),
    "local_epochs": (0, 100),
    "rounds": (1, 2000),
    "learning_rate": (1e-4, 10),
    "server_rate": (0.01, 10),
    "gradient_clip": (0.1, 100),
    "row_clip": (0.01, 100),
    "absence_limit": (1, 50),
}
_WHY = "to keep a site's rows hidden"


def check_settings(training: Training) -> None:
    for name, (least, most) in _RANGES.items():
        value = getattr(training, name)
        require(
            value is None or least <= value <= most,
            f"{name} must be from {least:g} to {most:g} {_WHY}, and is {value}",
        )
    require(
        max(training.hidden) <= _WIDEST_LAYER, f"a hidden layer may have up to {_WIDEST_LAYER} units {_WHY}"
    )
    require(
        training.learning_rate * (training.proximal + training.weight_decay) <= _LARGEST_DECAY,
        f"learning_rate * (proximal + weight_decay) must be at most {_LARGEST_DECAY} {_WHY}",
    )
    if training.local_epochs is None:
        _check_drawn(training, training.local_steps or training.fewest_steps, _FEWEST_DRAWN)


def check_round(plan: Plan, site: str) -> None:
    """Refuse a round that draws only a handful of rows.

    If it is set in epochs, the settings alone do not tell.
    """
    if site in plan.rows:
        _check_drawn(plan.training, plan.steps_at(site), min(_FEWEST_DRAWN, plan.rows[site]))


def _check_drawn(training: Training, steps: int, fewest: int) -> None:
    require(
        steps * training.batch_size >= fewest,
        f"a round must draw {fewest} rows or more {_WHY}, and {steps} x {training.batch_size} is fewer; "
        "raise batch_size or lengthen the round",
    )
