"""Federated network intrusion detection. The functions of `fedids.api` can be imported from here."""

from typing import TYPE_CHECKING, Any

from fedids.core.errors import FedidsError

if TYPE_CHECKING:
    from fedids.api import compare, evaluate, load, reproduce, score, study, train

__all__ = ["FedidsError", "compare", "evaluate", "load", "reproduce", "score", "study", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without NumPy and Polars.
    if name in __all__:
        from fedids import api

        return getattr(api, name)
    raise AttributeError(f"module 'fedids' has no attribute {name!r}")
