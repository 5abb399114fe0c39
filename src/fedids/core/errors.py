"""The errors that are a user's to fix. Anything else that escapes is a fault in fedids."""

import importlib
from types import ModuleType


class FedidsError(Exception):
    """A user's mistake. Its message names the file or setting, the cause, and what to do.

    The command line prints the message and exits with status 2.
    """


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FedidsError(
            f"this needs the '{extra}' extra ({error.name} is not installed). "
            f"In the fedids checkout, run: pip install '.[{extra}]'"
        ) from error
