"""Which compiled loop trains a network, and on what.

Both loops release the interpreter's lock: sites in different threads train side by side, on a core each or
all at once on a GPU. They are imported late, since JAX takes a second and the default run has no use for it.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fedids.core.machine import cores
from fedids.features.inputs import Floats
from fedids.models.networks import Architecture

if TYPE_CHECKING:
    from fedids.learning.local.trainer import Trainer

# These networks need megabytes, and JAX would otherwise reserve most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_GROUP = 16
_compiling = threading.Lock()


@cache
def on_accelerator() -> bool:
    if not find_spec("jax_plugins"):  # where JAX's GPU backends install themselves
        return False
    import jax

    return jax.default_backend() != "cpu"


def side_by_side() -> int:
    """How many sites to train at once."""
    return _GROUP if on_accelerator() else cores()


def loop_for(trainer: "Trainer") -> Callable[..., Floats]:
    """The sparse loop where it applies: to an MLP on a CPU, with the plain gradient."""
    network, plain = trainer.network, trainer.rule is None and trainer.row_clip is None
    if network.kind == "mlp" and plain and not on_accelerator():
        with _compiling:
            return _sparse_loop(network, trainer.optimiser, trainer.batch_size)
    from fedids.learning.local.xla import XlaLoop

    group = _GROUP if on_accelerator() else None
    return XlaLoop(network, trainer.optimiser, trainer.rule, group, trainer.step_of_input)


@cache
def _sparse_loop(network: Architecture, optimiser: str, rows: int) -> Callable[..., Floats]:
    from fedids.learning.local.sparse_loop import SparseLoop

    return SparseLoop(network, optimiser, rows)
